"""The one executor: threads that move windows of bytes from sources to sinks, checking them on the way."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import islice
from typing import NamedTuple

from shardwright.storage.parallel import REQUESTS, most_threads
from shardwright.storage.sinks import MemorySink, Sink
from shardwright.tensors import Source
from shardwright.transfer.budget import memory_budget
from shardwright.transfer.reader import Reader, Shared, huge_buffer, new_buffer
from shardwright.transfer.scheduler import StoppedError
from shardwright.transfer.sources import Slice, Stored
from shardwright.transfer.stripes import THIN, Tiles
from shardwright.transfer.verifier import ChecksumVerifier

#: Bytes that a thread holds at a time, to begin with. Windows start at multiples of this, so none splits an element.
WINDOW = 2 << 20

_MIN_THREADS = 4  # more threads than cores keep a slow disk busy
_ORDERED_LANES = 4
_LEAST_COST = 1 << 20  # of a thread that needs no buffer
_MANY_FILES = 64  # for one window, from where opening them is most of its work
_STREAK = 4  # of such windows. A norm's weight among large matrices makes one or two.
_LOOK = 0.05  # seconds between looks at the threads
_FIRST_LOOK = 0.005  # by when the first reads have shown whether storage is distant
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
        threads: Exactly so many, whatever the memory budget.
        window: A larger multiple of WINDOW, where each read has a high cost.
        lanes: How many moves take turns, window by window, where their sources are on different hosts.
        finish_checks: False leaves partly read records to the caller, for when other processes read the rest.
    """
    verifier = verifier or ChecksumVerifier()
    if total is None:
        plan = list(plan)
        total = sum(move.source.size for move in plan)
    _Transfer(plan, verifier, total, window or WINDOW, lanes, threads).run(progress)
    remainders = verifier.remainders(partial) if finish_checks else ()
    rest = [CopyItem(Slice(Stored(record), a, b - a), Sink()) for record, a, b in remainders]
    if rest:
        _Transfer(rest, verifier, sum(move.source.size for move in rest), WINDOW, 1, threads).run(None)
    verifier.require_unchanged()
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(eq=False)
class _Move:
    """A move that has been begun. The thread that has its first window opens its sink."""

    item: CopyItem
    unwritten: int
    opened: threading.Event = field(default_factory=threading.Event)
    taken: int = 0
    last: threading.Event | None = None  # set once the last window to be taken has been written, if the order matters


class _Window(NamedTuple):
    move: _Move
    start: int
    size: int
    after: threading.Event | None
    written: threading.Event | None


class _Transfer:
    """Threads start for as long as they fit in the memory budget, and end when they no longer do."""

    def __init__(
        self,
        plan: Iterable[CopyItem],
        verifier: ChecksumVerifier,
        total: int,
        window: int,
        lanes: int,
        threads: int | None,
    ) -> None:
        self._window, self._fixed = window, threads
        self._windows = self._cut(iter(plan), lanes)
        self._total, self._done = total, 0
        self._stop = threading.Event()
        self._shared = Shared(verifier, self._stop if total > window else None)
        self._open: set[_Move] = set()
        self._taking, self._counting = threading.Lock(), threading.Lock()
        self._errors: list[BaseException] = []
        self._budgets = {distant: memory_budget(distant=distant) for distant in (False, True)}
        self._readers: set[Reader] = set()  # one for each thread that has begun
        self._ended = threading.Condition()  # Thread.join is not safe to interrupt and call again
        self._tiles = Tiles(bind(Reader, self._shared))
        self._running, self._exhausted = 0, False
        self._scattered = self._opened_many = 0  # windows in a row
        self._has_waited = False
        self._widest, self._scratch, self._sink_memory, self._distant_sink = 0, 0, 0, False

    def run(self, progress: Progress | None) -> None:
        try:
            if self._total <= self._window:
                self._work(Reader(self._shared), new_buffer)
            else:
                self._run_threads(progress)
        finally:
            for unfinished in self._open:
                unfinished.item.sink.abort()
        if progress:
            progress(self._done, self._total)

    @property
    def _distant(self) -> bool:
        return self._distant_sink or bool(self._shared.scheduler.memory)

    @property
    def _is_over(self) -> bool:
        return self._exhausted or self._stop.is_set()

    def _room(self, growth: int = 1) -> int:
        """How many threads the budget holds, if each needs the most that any has needed."""
        self._scratch = max([self._scratch, *(reader.memory for reader in list(self._readers))])
        cost = max(growth * (self._widest + self._scratch) + self._sink_memory, _LEAST_COST)
        common = self._shared.scheduler.memory + self._shared.blocks.memory + self._tiles.memory
        return (self._budgets[self._distant] - common) // cost

    @property
    def _alone(self) -> bool:
        """Tiny reads from the page cache gain nothing from more threads, so one gets the memory of all."""
        return self._opened_many >= _STREAK and not self._has_waited and not self._distant

    def _allowed(self) -> int:
        return 1 if self._alone else max(self._room(), 1)

    def _run_threads(self, progress: Progress | None) -> None:
        """Threads that outnumber the cores only queue for the GIL, so those start once the others are seen to wait."""
        count, pause = _cores(), _FIRST_LOOK
        try:
            while True:
                self._fit_requests()
                wanted = most_threads(max(count, REQUESTS) if self._distant else count)
                while self._wants_a_thread(wanted):
                    self._start_thread()
                clock, spent = time.monotonic(), time.process_time()
                with self._ended:
                    if self._ended.wait_for(lambda: self._is_over and not self._running, pause):
                        break
                busy = (time.process_time() - spent) / (time.monotonic() - clock)  # in cores
                if pause == _LOOK and busy < _BUSY * count:
                    count = max(count, _MIN_THREADS)
                    self._has_waited |= self._alone and busy < _BUSY
                pause = _LOOK
                if progress:
                    progress(self._done, self._total)
        finally:
            self._stop.set()
            with self._ended:  # a thread that has yet to begin will take no window
                self._ended.wait_for(lambda: not self._readers)
        if self._errors:
            raise next((error for error in self._errors if not isinstance(error, StoppedError)), self._errors[0])

    def _fit_requests(self) -> None:
        """A window that is smaller than a request may be would multiply the requests."""
        with self._counting:
            while (
                not self._fixed and 2 * self._window <= self._shared.scheduler.largest and self._room(2) >= _MIN_THREADS
            ):
                self._window, self._widest, self._scratch = 2 * self._window, 2 * self._widest, 2 * self._scratch

    def _wants_a_thread(self, wanted: int) -> bool:
        if not self._done and not self._distant:  # nothing has shown yet what a thread costs
            wanted = min(wanted, _MIN_THREADS)
        with self._counting:
            if start := not self._is_over and self._running < (self._fixed or min(wanted, self._allowed())):
                self._running += 1
            return start

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._thread, name="shardwright-transfer").start()
        except RuntimeError:  # a limit on threads, or Python 3.12 on its way out
            self._thread()

    def _thread(self) -> None:
        reader = Reader(self._shared, self._tiles)
        self._readers.add(reader)
        try:
            self._work(reader, huge_buffer)
        except BaseException as error:
            self._errors.append(error)
            self._stop.set()
            self._leave()
        finally:
            with self._ended:
                self._readers.remove(reader)
                self._ended.notify()

    def _leave(self) -> None:
        with self._counting:
            self._running -= 1

    def _cut(self, plan: Iterator[CopyItem], lanes: int) -> Iterator[_Window]:
        turns: deque[_Move] = deque()
        while True:
            turns.extend(_Move(item, item.source.size) for item in islice(plan, lanes - len(turns)))
            if not turns:
                return
            move = turns.popleft()
            (source, sink), start, after = move.item, move.taken, move.last
            self._sink_memory = max(self._sink_memory, sink.overhead(source.size))
            move.taken = min(start + self._window, source.size)
            move.last = threading.Event() if sink.ordered else None
            if move.taken < source.size:
                turns.append(move)
                if sink.ordered:  # it takes one window at a time, so other files go beside it
                    lanes = max(lanes, _ORDERED_LANES)
            yield _Window(move, start, move.taken - start, after, move.last)

    def _take(self) -> _Window | None:
        """None for a thread that is to end."""
        with self._taking:
            with self._counting:
                if self._stop.is_set() or (not self._fixed and self._running > self._allowed()):
                    self._running -= 1
                    return None
            if (window := next(self._windows, None)) is None:
                self._exhausted = True
                self._leave()
            return window

    def _work(self, reader: Reader, allocate: Callable[[int], memoryview]) -> None:
        buffer = memoryview(b"")
        while window := self._take():
            move, start, size = window[:3]
            source, sink = move.item
            self._begin(window)
            if size:
                if not (target := sink.memory(start, size)):
                    if len(buffer) < size:
                        buffer = allocate(max(self._window, size))
                        self._widest = max(self._widest, len(buffer))
                    target = buffer[:size]
                visits = reader.visits
                reader.fill(source, start, target)
                self._widen(size, reader.visits - visits)
                self._await(window.after)
                sink.write(start, target)
            if window.written:
                window.written.set()
            with self._counting:
                self._done += size
                move.unwritten -= size
                last = not move.unwritten
            if last:
                sink.close()
                self._open.remove(move)

    def _begin(self, window: _Window) -> None:
        move, sink = window.move, window.move.item.sink
        if window.start:
            self._await(move.opened)
            return
        self._open.add(move)
        sink.open(move.item.source.size)
        self._distant_sink |= sink.distant
        move.opened.set()

    def _await(self, event: threading.Event | None) -> None:
        while event and not event.wait(0.05):
            if self._stop.is_set():
                raise StoppedError

    def _widen(self, size: int, visits: int) -> None:
        """Windows that take a few bytes from each of a thousand files spend their time on opening them."""
        with self._counting:
            thin = size < THIN * visits
            self._opened_many = self._opened_many + 1 if thin and visits >= _MANY_FILES else 0
            if self._fixed or size != self._window:
                return
            self._scattered = self._scattered + 1 if thin else 0
            fits = self._room(2) >= (1 if self._alone else 2)
            if self._scattered > 1 and fits and 8 * size <= self._budgets[self._distant]:
                self._window, self._scattered = 2 * size, 0
