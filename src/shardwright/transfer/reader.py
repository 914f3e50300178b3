"""One thread's reads: collected for a whole window, then made file by file with neighbours joined."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from operator import itemgetter

from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.transfer.verifier import ChecksumVerifier, Record

_SMALL = 128 << 10  # a longer read goes straight into its target
_GAP = 4 << 10  # reading through a gap this short beats another call
_JOINED = 1 << 20
_MAX_PENDING = 16_384  # bounds memory when a window has a million tiny pieces
_CROWDED = 256  # reads in one window, from where the tiny ones go through shared blocks
_ARENA = 16 << 20
_HUGE_PAGE = 2 << 20

_Read = tuple[int, Record, memoryview]  # position in the file, record, target


class StoppedError(Exception):
    """Another thread failed, so this one gives up."""


def new_buffer(size: int) -> memoryview:
    """Page-aligned memory that takes no room until it is touched."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def huge_buffer(size: int) -> memoryview:
    """Memory on huge pages, where the system has them. A direct write from it reaches the disk in one piece."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel that was built without them
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(memory)[start : start + size]


class Reader:
    """What a Source talks to while it fills a window."""

    def __init__(
        self, verifier: ChecksumVerifier, stop: threading.Event | None = None, blocks: Blocks | None = None
    ) -> None:
        self._verifier, self._stop, self._blocks = verifier, stop, blocks
        self._crowded = False
        self._reads: dict[int, list[_Read]] = {}  # by the id of the file, which is quicker to hash than its path
        self._pending = 0
        self._steps: list[Callable[[], None]] = []
        self._joined, self._arena, self._used = new_buffer(_JOINED), huge_buffer(_ARENA), 0

    def fill(self, source: Source, start: int, out: memoryview) -> None:
        """Make `out` hold the source's bytes from `start` on, now. Scratch memory taken meanwhile is given back."""
        used = self._used
        source.fill(start, out, self)
        self.flush()
        self._used = used

    def read(self, record: Record, offset: int, out: memoryview) -> None:
        """Ask for stored bytes."""
        if offset + len(out) > record.size:
            raise ValueError(f"a read passes the end of record {record.name} in {record.file}")
        if out:
            self._reads.setdefault(id(record.file), []).append((record.start + offset, record, out))
            self._pending += 1
            if self._pending >= _MAX_PENDING:
                self.flush()

    def then(self, step: Callable[[], None]) -> None:
        """Run `step` after all that has been asked for so far. A step must ask for nothing more."""
        self._steps.append(step)

    def scratch(self, size: int) -> memoryview:
        """Memory that is good until the window is full."""
        start, stop = self._used, self._used + size
        if stop > _ARENA:
            return new_buffer(size)
        self._used = stop + -stop % 64
        return self._arena[start:stop]

    def wait_for_others(self) -> None:
        """Let threads that hold earlier windows get on."""
        if self._stop is None:
            raise RuntimeError("a file with checksums in it must be produced from its start")
        if self._stop.wait(0.0005):
            raise StoppedError

    def flush(self) -> None:
        reads, steps, self._crowded = self._reads, self._steps, self._pending >= _CROWDED
        self._reads, self._steps, self._pending = {}, [], 0
        for wanted in reads.values():
            self._read_file(wanted[0][1].file, sorted(wanted, key=itemgetter(0)))
        for step in steps:
            step()

    def _read_file(self, file: StoragePath, wanted: list[_Read]) -> None:
        run: list[_Read] = []
        end = 0
        for read in wanted:
            position, record, out = read
            stop = position + len(out)
            if len(out) > _SMALL:
                file.read_into(position, out)
                self._verifier.add(record, position - record.start, out)
                continue
            if run and (position > end + _GAP or stop > run[0][0] + _JOINED):
                self._read_run(file, run, end)
                run = []
            end = max(end, stop) if run else stop
            run.append(read)
        if run:
            self._read_run(file, run, end)

    def _read_run(self, file: StoragePath, run: list[_Read], end: int) -> None:
        """One read for many small neighbours, and one entry in the ledger for each record among them."""
        base, record, out = run[0]
        if self._crowded and self._blocks and len(run) == 1 and len(out) <= BLOCK // 2:
            self._blocks.read_into(record, base - record.start, out)
            self._verifier.add(record, base - record.start, out)
            return
        data = self._joined[: end - base]
        file.read_into(base, data)
        spans: dict[Record, list[int]] = {}
        for position, record, out in run:
            start = position - base
            stop = start + len(out)
            out[:] = data[start:stop]
            span = spans.setdefault(record, [start, stop])
            if stop > span[1]:
                span[1] = stop
        for record, (start, stop) in spans.items():
            self._verifier.add(record, base + start - record.start, data[start:stop])


BLOCK = 8 << 10
_MAX_BLOCKS = 4096


class Blocks:
    """A bounded cache of small blocks, shared by a transfer's threads, for plans of very many tiny reads.

    Cut for a thousand ranks, a small tensor gives each a few bytes, and the next rank wants the bytes that follow.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[StoragePath, int, int], memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def read_into(self, record: Record, offset: int, out: memoryview) -> None:
        """Bytes of a record, which the caller has still to enter in the ledger."""
        while True:
            within = offset % BLOCK
            begin = offset - within
            key = record.file, record.start + begin, min(BLOCK, record.size - begin)
            data = (self._held.get(key) or self._load(key))[within : within + len(out)]
            out[: len(data)] = data
            if len(data) == len(out):
                return
            offset, out = begin + BLOCK, out[len(data) :]

    def _load(self, key: tuple[StoragePath, int, int]) -> memoryview:
        file, position, size = key
        data = memoryview(file.read(position, size))
        with self._lock:
            self._held[key] = data
            if len(self._held) > _MAX_BLOCKS:
                self._held.popitem(last=False)
        return data
