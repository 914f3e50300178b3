"""Progress on stderr: a bar on a terminal, and whole lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from shardwright.text import format_size
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.executor import Progress

_FIRST_LINE, _BETWEEN_LINES = 2.0, 10.0  # seconds


@contextlib.contextmanager
def showing_progress(label: str) -> Iterator[Progress]:
    comm = COMMUNICATOR.get()
    label += f" (rank 0 of {comm.size})" if comm.size > 1 else ""
    if comm.rank:
        yield lambda done, total: None
        return
    with _bar(label) if sys.stderr.isatty() else contextlib.nullcontext(_Lines(label)) as progress:
        yield progress


@contextlib.contextmanager
def passing_progress(label: str) -> Iterator[tuple[Progress, Callable[[], None]]]:
    """For work that comes in spells: a bar that starts with each and ends with it, and a function that clears it."""
    with contextlib.ExitStack() as stack:
        shown: list[Progress] = []

        def progress(done: int, total: int) -> None:
            if done >= total:
                stack.close()
                return
            if not shown:
                shown.append(stack.enter_context(showing_progress(label)))
                stack.callback(shown.clear)
            shown[0](done, total)

        yield progress, stack.close


@contextlib.contextmanager
def _bar(label: str) -> Iterator[Progress]:
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    display = progress.Progress(
        label, *columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True), transient=True
    )
    with display:
        task = display.add_task(label, total=None)

        def update(done: int, total: int) -> None:
            if done < display.tasks[0].completed:  # the next checkpoint
                display.reset(task)
            display.update(task, completed=done, total=total)

        yield update


class _Lines:
    def __init__(self, label: str) -> None:
        self._label = label
        self._start = time.monotonic()
        self._due = self._start + _FIRST_LINE
        self._done, self._last = 0, self._start

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done < self._done:  # the next checkpoint
            self._start = self._last
        self._done, self._last = done, now
        if now >= self._due and done and now > self._start:
            self._due = now + _BETWEEN_LINES
            rate = done / (now - self._start)
            left = timedelta(seconds=round((total - done) / rate))
            line = f"{self._label}: {format_size(done)} of {format_size(total)}, {format_size(rate)}/s, {left} left"
            with contextlib.suppress(OSError):  # a closed log is no reason to stop
                print(line, file=sys.stderr, flush=True)
