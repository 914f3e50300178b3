"""One thread's reads: collected for a whole window, then made file by file with neighbours joined."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter

from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.transfer.pieces import BLOCK, Blocks, Piece, joined, scatter
from shardwright.transfer.scheduler import Scheduler, StoppedError
from shardwright.transfer.stripes import Stripes, Tiles, read_together
from shardwright.transfer.verifier import ChecksumVerifier, Record

_SMALL = 128 << 10  # a longer read goes straight into its target
_GAP = 4 << 10  # reading through a gap this short beats another call
_JOINED = 1 << 20
_MAX_PENDING = 4096  # bounds memory when a window has a million tiny pieces
_CROWDED = 256  # reads in one window, from where the tiny ones go through shared blocks
_HUGE_PAGE = 2 << 20
_LONGEST_NAP = 0.01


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


class _Kept(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[str, memoryview] = {}


_kept = _Kept()


def kept_buffer(purpose: str, size: int) -> memoryview:
    """This thread's working memory for one purpose. It is kept, since fresh memory costs a fault for each page."""
    if len(_kept.buffers.get(purpose, b"")) < size:
        _kept.buffers[purpose] = huge_buffer(size + -size % _HUGE_PAGE)
    return _kept.buffers[purpose][:size] if size else memoryview(bytearray())


class Shared:
    """What the readers of one transfer have in common. Without `stop`, there is only one."""

    def __init__(self, verifier: ChecksumVerifier, stop: threading.Event | None = None) -> None:
        self.verifier, self.stop = verifier, stop
        self.blocks = Blocks()
        self.scheduler = Scheduler(verifier, self.blocks, stop)


class Reader:
    """What a Source talks to while it fills a window.

    Attributes:
        visits: How often it has gone to a file for the pieces that were pending.
    """

    def __init__(self, shared: Shared, tiles: Tiles | None = None) -> None:
        self._shared, self._verifier, self.tiles = shared, shared.verifier, tiles
        self._reads: dict[int, list[Piece]] = {}  # by the id of the file, which is quicker to hash than its path
        self._stripes: dict[int, tuple[Sequence[Source], list[Stripes]]] = {}
        self._steps: list[Callable[[], None]] = []
        self._pending = self.visits = 0
        self._joined = self._arena = memoryview(b"")
        self._used = self._most_used = 0
        self._kept = _kept.buffers
        self._nap = 0.0

    @property
    def memory(self) -> int:
        """What it holds, with its thread's working memory."""
        arena = self._most_used + -self._most_used % _HUGE_PAGE
        return arena + len(self._joined) + sum(map(len, list(self._kept.values())))

    def fill(self, source: Source, start: int, out: memoryview) -> None:
        """Make `out` hold the source's bytes from `start` on, now. Scratch memory taken meanwhile is given back."""
        used, self._nap = self._used, 0.0005
        source.fill(start, out, self)
        self.flush()
        self._used = used

    def read_whole(self, source: Source) -> memoryview:
        """All of a source, now, in memory of its own."""
        out = huge_buffer(source.size)
        self.fill(source, 0, out)
        return out

    def read(self, record: Record, offset: int, out: memoryview) -> None:
        """Ask for stored bytes."""
        if offset + len(out) > record.size:
            raise ValueError(f"a read passes the end of record {record.name} in {record.file}")
        if out:
            self._reads.setdefault(id(record.file), []).append((record.start + offset, record, out))
            self._pending += 1
            if self._pending >= _MAX_PENDING:
                self._read_pending()

    def read_stripes(self, parts: Sequence[Source], wanted: Stripes) -> None:
        """Ask for thin stripes. They are read together with their neighbours."""
        self._stripes.setdefault(id(parts), (parts, []))[1].append(wanted)

    def then(self, step: Callable[[], None]) -> None:
        """Run `step` after all that has been asked for so far. A step must ask for nothing more."""
        self._steps.append(step)

    def scratch(self, size: int) -> memoryview:
        """Memory that is good until the window is full."""
        start, stop = self._used, self._used + size
        if stop > len(self._arena):  # the old one lives for as long as its parts are in use
            self._arena = huge_buffer(max(stop + -stop % _HUGE_PAGE, 2 * len(self._arena)))
        self._used, self._most_used = stop + -stop % 64, max(stop, self._most_used)
        return self._arena[start:stop] if size else memoryview(bytearray())

    def wait_for_others(self) -> None:
        """Let threads that hold earlier windows get on."""
        if self._shared.stop is None:
            raise RuntimeError("a file with checksums in it must be produced from its start")
        if self._shared.stop.wait(self._nap):
            raise StoppedError
        self._nap = min(1.2 * self._nap, _LONGEST_NAP)

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        while self._stripes:  # the steps that they add go first, and the parts may be striped themselves
            stripes, self._stripes = self._stripes, {}
            for parts, wanted in stripes.values():
                read_together(parts, wanted, self)
            steps, self._steps = self._steps + steps, []
        self._read_pending()
        for step in steps:
            step()

    def _read_pending(self) -> None:
        reads, crowded, self._reads, self._pending = self._reads, self._pending >= _CROWDED, {}, 0
        self.visits += len(reads)
        distant, alone = [], self._shared.stop is None and len(reads) == 1
        for wanted in reads.values():
            if (file := wanted[0][1].file).distant and not (alone and len(wanted) == 1):
                distant.append(wanted)
            else:
                self._read_file(file, wanted, crowded)
        if distant:
            self._shared.scheduler.read(distant)

    def _read_file(self, file: StoragePath, wanted: list[Piece], crowded: bool) -> None:
        small = []
        for piece in wanted:
            if len(piece[2]) > _SMALL:
                self._read_alone(file, piece)
            else:
                small.append(piece)
        for run, end in joined(sorted(small, key=itemgetter(0)), _GAP, _JOINED):
            position, record, out = run[0]
            if len(run) > 1:
                self._joined = self._joined or new_buffer(_JOINED)
                file.read_into(position, self._joined[: end - position])
                scatter(run, self._joined, self._verifier)
            elif crowded and len(out) <= BLOCK // 2 and self._shared.stop:
                self._shared.blocks.read_into(record, position - record.start, out)
                self._verifier.add(record, position - record.start, out)
            else:
                self._read_alone(file, run[0])

    def _read_alone(self, file: StoragePath, piece: Piece) -> None:
        position, record, out = piece
        file.read_into(position, out)
        self._verifier.add(record, position - record.start, out)
