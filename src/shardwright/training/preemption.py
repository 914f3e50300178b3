"""Turns SIGTERM or SIGUSR1 on any rank into a save and an exit on all of them, at one step."""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data._utils import signal_handling

from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import require, wrap
from shardwright.errors import UsageError

_received = 0


def listen() -> None:
    """Take over both signals. Call it again after a framework has set its own handlers."""
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("save_on_signal needs the main thread", advice="Attach and train in the main thread.")
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _note)
    _spare_children()


def _note(number: int, frame: FrameType | None) -> None:
    global _received
    _received = number


@functools.cache
def _spare_children() -> None:
    """A forked worker must still end on SIGTERM, which is how its pool stops it."""

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is _note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)
    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        require(signal_handling, "torch", "_set_worker_signal_handlers")
        wrap(signal_handling, "_set_worker_signal_handlers", _outlive_the_signal)


def _outlive_the_signal(inner: Callable[[], None]) -> None:
    """In a data loader's worker, which ends on SIGTERM only if its rank sent that.

    Launchers and schedulers signal a rank's children too, and torch raises in the rank as soon as a worker dies.
    """

    def obey_the_rank() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_the_rank, name="shardwright-signal", daemon=True).start()
    inner()


class Preemption:
    """Adapters call `check` on every rank at a point between two steps."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._checked: int | None = None
        listen()

    @property
    def folder(self) -> Path | None:
        """Where the user asked for the save to go, if anywhere."""
        where = self._attachment.options.save_on_signal
        return None if isinstance(where, bool) else Path(where)

    def check(self, save: Callable[[], object]) -> None:
        """If any rank has had a signal, call `save` unless this step is saved already, and exit."""
        engine: Any = self._attachment.engine
        if engine is None or engine.global_steps == self._checked:
            return
        step = self._checked = engine.global_steps
        # A collective, because with a GPU's queue only that keeps the ranks' hosts at the same step.
        flag = torch.tensor([_received], dtype=torch.int32, device=engine.device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        if not (number := int(flag.item())):
            return
        this = job.current()
        this.say(f"Received {signal.Signals(number).name}: saving step {step}, then exiting.")
        used = self._attachment.last_used
        elsewhere = self.folder and not (used and used[0].absolute() == self.folder.absolute())
        if self._attachment.saved_step != step or elsewhere:
            save()
        this.channel().together(self._attachment.wait, "finishing the last save")
        raise SystemExit(0)
