"""The thread that writes this rank's heartbeat file and, on rank 0, the progress lines."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from shardwright.distributed.job import log
from shardwright.monitor.activity import Activity
from shardwright.runs.heartbeats import Heartbeat, format_duration, format_progress, write_heartbeat
from shardwright.text import printable


def say(text: str, level: int = logging.INFO) -> None:
    """Whole lines. A bar leaves its line open, and pdsh would join ours to it."""
    if getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", None) and log.isEnabledFor(level):
        with contextlib.suppress(OSError, ValueError):
            print(file=sys.stderr)
    for line in text.splitlines():
        log.log(level, "%s", printable(line))


class HeartbeatWriter:
    """Apart from the watchdog's thread, so that neither a frozen log disk nor a frozen store stops the other."""

    def __init__(self, activity: Activity) -> None:
        self.logs: Path | None = None
        self.on_tick: Callable[[], None] | None = None
        self._activity = activity
        self._terminal = os.isatty(2)
        self._stop, self._stopped = threading.Event(), threading.Event()
        self._wake = threading.Event()
        self._filed: tuple[object, float] = (None, 0.0)
        self._said: tuple[int | None, float] = (None, time.monotonic())
        self._failing = False
        threading.Thread(target=self._run, name="shardwright-pulse", daemon=True).start()

    def beat_in(self, logs: Path) -> None:
        """Starting now, so that a rank which dies at once has left a heartbeat."""
        self.logs = logs
        self._wake.set()

    def close(self) -> None:
        self._stop.set()
        self._wake.set()
        self._stopped.wait(5)

    def _run(self) -> None:
        try:
            while True:
                self._wake.clear()
                last = self._stop.is_set()
                try:
                    self._tick(last)
                except Exception as error:
                    self._activity.stumbled(error)
                if last:
                    return
                self._wake.wait(self._activity.tick)
        finally:
            self._stopped.set()

    def _tick(self, last: bool) -> None:
        beat = self._activity.sample().beat
        self._file(beat)
        if beat.rank == 0:
            self._progress(beat, last)
        if self.on_tick and not last:
            self.on_tick()

    def _file(self, beat: Heartbeat) -> None:
        news, now = (self.logs, beat.state, beat.phase, beat.stalled, beat.report, beat.job), time.monotonic()
        if self.logs is None or (news == self._filed[0] and now - self._filed[1] < beat.interval):
            return
        self._filed = news, now
        try:
            write_heartbeat(self.logs, beat)
            self._failing = False
        except OSError as error:
            if not self._failing:
                cause = f"rank {beat.rank}: no heartbeat can be written in {self.logs}: {error.strerror}"
                say(f"WARNING: {cause}. Training goes on, but `shardwright status` will be wrong.", logging.WARNING)
            self._failing = True

    def _progress(self, beat: Heartbeat, last: bool) -> None:
        """On a terminal the framework's bar shows the steps, but nothing shows a long save."""
        (step, said), now = self._said, time.monotonic()
        busy = beat.phase in ("saving", "loading", "gathering")
        if self._terminal and not busy:
            self._said = step, now
            return
        if last and (step is None or step == beat.step or beat.state != "finished"):
            return
        quiet = beat.time - beat.advanced
        pace = 2 * beat.interval * (6 if beat.stalled or beat.phase in ("starting", "idle") else 1)
        if not last and (now - said < pace or (beat.phase == "idle" and not beat.detail and step == beat.step)):
            return
        self._said = beat.step, now
        parts = [format_progress(beat.step, beat.total_steps, beat.seconds_per_step)]
        if busy or beat.detail:
            parts.append(f"{beat.phase} {beat.detail}".strip())
        elif step == beat.step and beat.phase != "idle":
            parts.append(f"{format_duration(quiet)} at this point, now at {beat.place}")
        say("; ".join(parts))
