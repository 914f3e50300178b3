"""The reads that a transfer's threads make of distant storage, queued by file and sent many at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from queue import Empty, Queue
from typing import NamedTuple

from shardwright.storage.parallel import REQUESTS, most_threads
from shardwright.transfer.budget import memory_budget
from shardwright.transfer.pieces import BLOCK, Blocks, Piece, joined, scatter
from shardwright.transfer.verifier import ChecksumVerifier, Record

_GAP = 64 << 10  # reading through a gap this short beats another request
_LARGE_REQUESTS, _COSTLY_REQUESTS = 24, 9  # that are in flight when all are as large as they may be
_PATIENCE = 0.1  # seconds between looks at whether the transfer has stopped
_IDLE = 0.2  # seconds after which a thread without work ends


class StoppedError(Exception):
    """Another thread failed, so this one gives up."""


class _Batch:
    """The pieces that one caller waits for."""

    def __init__(self) -> None:
        self.left = 0
        self.done = threading.Event()


class _Request(NamedTuple):
    pieces: list[Piece]
    size: int

    @property
    def is_direct(self) -> bool:
        """Whether the reply goes straight into its target."""
        return len(self.pieces) == 1 and self.size > BLOCK // 2 and not self.pieces[0][1].file.buffers_replies


class Scheduler:
    """As a disk's elevator: while reads wait for a free connection, their neighbours from other windows join them.

    From 128 ranks a window has a few kilobytes of each file, and all the windows in flight have a megabyte.

    Attributes:
        memory: The part of the budget that replies take on their way in. It is 0 until something has been read.
        largest: The most bytes in one request.
    """

    def __init__(self, verifier: ChecksumVerifier, blocks: Blocks, stop: threading.Event | None) -> None:
        self._verifier, self._blocks, self._stop = verifier, blocks, stop
        self.memory = self.largest = 0
        self._lock = threading.Lock()
        self._waiting: dict[int, list[Piece]] = {}  # by the id of the file, the longest wait first
        self._batches: dict[int, _Batch] = {}  # by the id of the piece
        self._ready: deque[_Request] = deque()
        self._sent: Queue[_Request] = Queue()  # a SimpleQueue can miss its timeout, and then waits for ever
        self._droppable: dict[int, _Request] = {}  # by id: those in flight that have not touched their targets
        self._flying = self._flying_bytes = self._threads = self._most = 0
        self._error: BaseException | None = None

    def read(self, by_file: Sequence[list[Piece]]) -> None:
        """Returns, or raises, once nothing more will be written to these pieces' targets."""
        batch = _Batch()
        with self._lock:
            if not self.memory:
                self.memory, self._most = memory_budget(distant=True) * 2 // 5 + 1, most_threads(REQUESTS)
                requests = _COSTLY_REQUESTS if by_file[0][0][1].file.costly_requests else _LARGE_REQUESTS
                self.largest = max(self.memory // requests, 256 << 10)
            largest = self.largest
            for pieces in by_file:
                queue = self._waiting.setdefault(id(pieces[0][1].file), [])
                for position, record, out in pieces:
                    for start in range(0, len(out), largest):
                        queue.append((position + start, record, out[start : start + largest]))
                        self._batches[id(queue[-1])] = batch
                        batch.left += 1
        try:
            self._send()
            while not batch.done.wait(_PATIENCE):
                if self._error or (self._stop and self._stop.is_set()):
                    self._give_up()
        except BaseException:  # Ctrl-C in a small transfer. It may have kept a request's thread from starting.
            self._give_up()
            batch.done.wait(_IDLE)
            raise
        if self._error:
            raise self._error

    def _give_up(self) -> None:
        """A store that has fallen silent would hold Ctrl-C up for minutes."""
        with self._lock:
            self._error = self._error or StoppedError()
            while self._droppable:
                self._settle(self._droppable.popitem()[1])
        self._send()

    def _send(self) -> None:
        with self._lock:
            if self._stop and self._stop.is_set():
                self._error = self._error or StoppedError()
            while request := self._next():
                if self._error:
                    self._settle(request)
                else:
                    self._flying += 1
                    self._flying_bytes += request.size
                    if not request.is_direct:
                        self._droppable[id(request)] = request
                    self._sent.put(request)
            missing = max(self._flying - self._threads, 0)
            self._threads += missing
        for _ in range(missing):
            try:
                threading.Thread(target=self._serve, name="shardwright-request", daemon=True).start()
            except RuntimeError:  # a limit on threads, or Python 3.12 on its way out
                self._most = 1
                self._serve(idle=0)

    def _next(self) -> _Request | None:
        """A file's pieces are joined as late as possible."""
        if not self._error and self._flying >= self._most:
            return None
        if not self._ready and self._waiting:
            pieces = sorted(self._waiting.pop(next(iter(self._waiting))), key=itemgetter(0))
            self._ready.extend(_Request(run, end - run[0][0]) for run, end in joined(pieces, _GAP, self.largest))
        if not self._ready:
            return None
        full = self._flying and self._flying_bytes + self._ready[0].size > self.memory
        return None if full and not self._error else self._ready.popleft()

    def _settle(self, request: _Request) -> None:
        for piece in request.pieces:
            batch = self._batches.pop(id(piece))
            batch.left -= 1
            if not batch.left:
                batch.done.set()

    def _serve(self, idle: float = _IDLE) -> None:
        while True:
            try:
                self._carry_out(self._sent.get(timeout=idle))
            except Empty:
                with self._lock:
                    if self._sent.empty():
                        self._threads -= 1
                        return

    def _fetch(self, record: Record, offset: int, size: int) -> memoryview:
        """Norms and biases lie apart from the matrices, in a buffer of their own, and would double the requests."""
        if size > BLOCK // 2 or offset + size > record.size or self._stop is None:
            return record.file.view(record.start + offset, size)
        data = memoryview(bytearray(size))
        self._blocks.read_into(record, offset, data)
        return data

    def _carry_out(self, request: _Request) -> None:
        (position, record, out), ours = request.pieces[0], True
        try:
            if request.is_direct:
                record.file.read_into(position, out)
                self._verifier.add(record, position - record.start, out)
            else:
                try:
                    data = self._fetch(record, position - record.start, request.size)
                finally:
                    with self._lock:
                        ours = self._droppable.pop(id(request), None) is not None
                if ours:
                    scatter(request.pieces, data, self._verifier)
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self._flying -= 1
            self._flying_bytes -= request.size
            if ours:
                self._settle(request)
        self._send()
