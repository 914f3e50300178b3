"""All that watches one process, from its first `attach` to its exit."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import TracebackType

from shardwright.distributed import job
from shardwright.distributed.attachment import Options
from shardwright.errors import ShardwrightError
from shardwright.monitor import exits
from shardwright.monitor.activity import Activity
from shardwright.monitor.barrier import MonitoredBarrier
from shardwright.monitor.heartbeat_writer import HeartbeatWriter, say
from shardwright.monitor.logs import Capture
from shardwright.monitor.watchdog import Watchdog

#: How gloo, NCCL and the store say that a peer has gone.
_BROKEN_LINK = re.compile(r"by peer|NCCL|gloo|Broken pipe|lost contact|Failed to recv|Connection was likely closed")


class Process:
    def __init__(self, options: Options, rank: int, world_size: int) -> None:
        self.activity = Activity(options, rank, world_size)
        self.gate: MonitoredBarrier | None = None
        self.pid = os.getpid()
        self._pulse = HeartbeatWriter(self.activity)
        self._job: job.Job | None = None
        self._watchdog: Watchdog | None = None
        self._capture: Capture | None = None
        self._error: BaseException | None = None
        self._closed = False
        self._excepthook, sys.excepthook = sys.excepthook, self._note_error
        exits.watch(self.note_exit)
        atexit.register(self.close)
        if multiprocessing.parent_process():  # a forked worker ends without running atexit
            multiprocessing.util.Finalize(None, self.close, exitpriority=-100)

    def configure(self, options: Options) -> None:
        """The first `log_dir` stands for the life of the process."""
        self.activity.options = options
        if options.log_dir is None or self._pulse.logs is not None:
            return
        folder = Path(options.log_dir).expanduser().absolute()
        self._pulse.beat_in(folder)
        rank = self.activity.rank
        host, _, node = job.node_name().rpartition("/")
        names = [f"node-{node}-{host}.log", *([f"rank-{rank}.log"] if options.log_each_rank else [])]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._capture = Capture(rank, [folder / re.sub(r"[^\w.-]", "_", name) for name in names])
        except (OSError, subprocess.SubprocessError) as error:
            cause = getattr(error, "strerror", None) or error
            say(f"WARNING: rank {rank} keeps no log in {folder}: {cause}. Training goes on.", logging.WARNING)

    def join(self, current: job.Job) -> None:
        """Start the watchdog, once for each process group that the script makes."""
        import torch.distributed as dist

        if self._job is current:
            return
        if self._watchdog:
            self._watchdog.close()
        self._job, activity = current, self.activity
        activity.rank, activity.world_size = current.rank, current.world_size
        store = current.keys("watch")
        activity.job = store.compare_set("job", "", os.urandom(8).hex()).decode()
        self._watchdog = Watchdog(current, activity, "nccl" in str(dist.get_backend()), self._abort)
        self._pulse.on_tick = self._watchdog.check_store
        self.gate = MonitoredBarrier(store, activity, self._watchdog)

    def close(self) -> None:
        if self._closed or os.getpid() != self.pid:
            return
        self._closed = True
        error = self._error or getattr(sys, "last_value", None)
        if isinstance(ending := sys.exc_info()[1], SystemExit):  # a worker of multiprocessing, which catches it itself
            self.note_exit(ending.code)
        if error:
            first = str(error).strip().partition("\n")[0][:300].rstrip(":")
            self.activity.error = first if isinstance(error, ShardwrightError) else f"{type(error).__name__}: {first}"
        self.activity.state = "failed" if self.activity.error else "finished"
        if self._watchdog:
            self._watchdog.close(broken_link=bool(error and _BROKEN_LINK.search(str(error))))
        self._pulse.close()
        if self._capture:
            self._capture.drain()

    def note_exit(self, code: object) -> None:
        """`code` is as `sys.exit` takes it. Anything but a number is a message, and stands for 1."""
        status = code & 0xFF if isinstance(code, int) else int(code is not None)
        if status and not self.activity.error:
            self.activity.error = f"exit status {status}"

    def _abort(self) -> None:
        threading.Timer(20, os._exit, (1,)).start()
        try:
            self.close()
            sys.stdout.flush()
        finally:
            os._exit(1)

    def _note_error(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._error = error
        if self._watchdog and _BROKEN_LINK.search(str(error)):
            self._watchdog.note_broken_link()
        self._excepthook(kind, error, trace)
