"""The one executor: threads that move windows of bytes from sources to sinks, checking them on the way."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from shardwright.storage.sinks import MemorySink, Sink
from shardwright.tensors import Source
from shardwright.transfer.reader import Blocks, Reader, huge_buffer, new_buffer
from shardwright.transfer.sources import Slice, Stored
from shardwright.transfer.verifier import ChecksumVerifier

#: Bytes that a thread holds at a time. Windows start at multiples of this, so none splits an element.
WINDOW = 2 << 20

# More threads than cores keep a slow disk busy; more than six break the memory bound in a cast from 1,024 ranks.
_MIN_THREADS, _MAX_THREADS = 4, 6
_BUSY = 0.5  # of each thread's time on a core, below which the threads are taken to be waiting for a disk

#: Called with the bytes done and the bytes in all, on the thread that started the work.
Progress = Callable[[int, int], None]


class CopyItem(NamedTuple):
    """One step of a plan: all of a source, into a sink."""

    source: Source
    sink: Sink


def run(
    plan: Iterable[CopyItem],
    *,
    verifier: ChecksumVerifier | None = None,
    partial: bool = False,
    progress: Progress | None = None,
    total: int | None = None,
    threads: int | None = None,
    window: int | None = None,
    lanes: int = 1,
    finish_checks: bool = True,
) -> ChecksumVerifier:
    """Carry out a plan, then read what is left of each record that it used, so that its checksum is checked.

    Args:
        plan: Taken one move at a time if `total` gives its size, so it can be a generator of any length.
        verifier: To share checks between calls.
        partial: The plan is a slice or a filter: leave unchecked the records that it mostly skips.
        window: A larger multiple of WINDOW, where each read has a high cost.
        lanes: How many moves take turns, window by window, where their sources are on different hosts.
        finish_checks: False leaves partly read records to the caller, for when other processes read the rest.
    """
    verifier = verifier or ChecksumVerifier()
    if total is None:
        plan = list(plan)
        total = sum(move.source.size for move in plan)
    _Transfer(plan, verifier, total, window or WINDOW, lanes).run(progress, threads)
    if not finish_checks:
        return verifier
    rest = [CopyItem(Slice(Stored(record), a, b - a), Sink()) for record, a, b in verifier.remainders(partial)]
    if rest:
        _Transfer(rest, verifier, sum(move.source.size for move in rest), WINDOW, 1).run(None, threads)
    return verifier


def read(source: Source, *, verifier: ChecksumVerifier | None = None, partial: bool = True) -> bytearray:
    """All of a source, in memory."""
    data = bytearray(source.size)
    run([CopyItem(source, MemorySink(memoryview(data)))], verifier=verifier, partial=partial)
    return data


def wide_window() -> int:
    """For work that the processor limits: with few threads, each can hold more, and so asks for the GIL less often."""
    return 2 * WINDOW if _cores() <= _MIN_THREADS else WINDOW


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_THREADS)


@dataclass(eq=False)
class _Open:
    """A move whose sink is open."""

    move: CopyItem
    windows_left: int
    written: int = 0


class _Transfer:
    def __init__(
        self, plan: Iterable[CopyItem], verifier: ChecksumVerifier, total: int, window: int, lanes: int
    ) -> None:
        self._window = window
        self._windows = self._cut(iter(plan), lanes)
        self._verifier, self._total, self._done = verifier, total, 0
        self._blocks = Blocks()
        self._open: set[_Open] = set()
        self._taking, self._counting = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._errors: list[BaseException] = []

    def run(self, progress: Progress | None, threads: int | None) -> None:
        try:
            if self._total <= self._window:
                self._work(Reader(self._verifier), new_buffer)
            else:
                self._run_threads(progress, threads or _cores(), threads or _MIN_THREADS)
        finally:
            for unfinished in self._open:
                unfinished.move.sink.abort()
        if progress:
            progress(self._done, self._total)

    def _run_threads(self, progress: Progress | None, count: int, when_waiting: int) -> None:
        """Threads that outnumber the cores only queue for the GIL, so those start once the others are seen to wait."""
        finished: list[threading.Event] = []  # Thread.join is not safe to interrupt and call again
        try:
            while True:
                while len(finished) < count:
                    finished.append(self._start_thread())
                running = next((event for event in finished if not event.is_set()), None)
                if running is None:
                    break
                clock, spent = time.monotonic(), time.process_time()
                if running.wait(0.05):
                    continue
                if time.process_time() - spent < _BUSY * count * (time.monotonic() - clock):
                    count = max(count, when_waiting)
                if progress:
                    progress(self._done, self._total)
        finally:
            self._stop.set()
            for event in finished:
                event.wait()
        if self._errors:
            raise self._errors[0]

    def _start_thread(self) -> threading.Event:
        finished = threading.Event()
        try:
            threading.Thread(target=self._thread, args=(finished,), name="shardwright-transfer").start()
        except RuntimeError:  # a limit on threads, or Python 3.12 on its way out
            self._thread(finished)
        return finished

    def _thread(self, finished: threading.Event) -> None:
        try:
            self._work(Reader(self._verifier, self._stop, self._blocks), huge_buffer)
        except BaseException as error:
            self._errors.append(error)
            self._stop.set()
        finally:
            finished.set()

    def _cut(self, plan: Iterator[CopyItem], lanes: int) -> Iterator[tuple[_Open, int]]:
        turns: deque[tuple[_Open, range]] = deque()
        while True:
            for move in islice(plan, lanes - len(turns)):
                starts = range(0, max(move.source.size, 1), self._window)
                opened = _Open(move, len(starts))
                self._open.add(opened)
                move.sink.open(move.source.size)
                turns.append((opened, starts))
            if not turns:
                return
            opened, starts = turns.popleft()
            if starts[1:]:
                turns.append((opened, starts[1:]))
            yield opened, starts[0]

    def _work(self, reader: Reader, allocate: Callable[[int], memoryview]) -> None:
        buffer = None
        while not self._stop.is_set():
            with self._taking:
                taken = next(self._windows, None)
            if taken is None:
                return
            opened, start = taken
            source, sink = opened.move
            size = min(self._window, source.size - start)
            if size:
                if not (window := sink.memory(start, size)):
                    buffer = buffer or allocate(self._window)
                    window = buffer[:size]
                reader.fill(source, start, window)
                while sink.ordered and opened.written < start:
                    reader.wait_for_others()
                sink.write(start, window)
            with self._counting:
                self._done += size
                opened.written += size
                opened.windows_left -= 1
                last = not opened.windows_left
            if last:
                sink.close()
                self._open.remove(opened)
