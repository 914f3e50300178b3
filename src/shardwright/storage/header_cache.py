"""Small reads of distant files. A file's headers are tiny reads near each other, and each would cost a round trip."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Hashable
from operator import itemgetter

_BLOCK = 16 << 10  # what is fetched for a small read
#: Reads of up to so many bytes are kept.
SMALL = _BLOCK // 2
_LEAST_KEPT = 512  # from a zip member's header on, this takes in a step count
_END = 4 << 10  # of a file, where a zip has its directory
_MAX_KEPT = 24 << 20

_Stretch = tuple[int, bytes]


def identity(path: str, size: int, version: Hashable) -> Hashable:
    """What stands for a file's contents. A small file, such as `latest`, can change twice within a tick of the clock
    that versions come from, so each look at one stands alone."""
    return (path, size, version) if version and size > _BLOCK else object()


class _Recent(threading.local):
    def __init__(self) -> None:
        self.blocks: deque[tuple[Hashable, _Stretch]] = deque(maxlen=2)


class HeaderCache:
    """Shared by the paths that come from one address, because a command opens each file several times.

    Each thread keeps its last blocks, and of those, the stretches that were asked for are kept for all.
    """

    def __init__(self) -> None:
        self._recent, self._lock = _Recent(), threading.Lock()
        self._kept: dict[Hashable, list[_Stretch]] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[type[HeaderCache], tuple[()]]:
        return HeaderCache, ()

    def read_into(
        self, file: Hashable, size: int, offset: int, out: memoryview, fetch: Callable[[int, memoryview], None]
    ) -> None:
        """Fill `out` from a file of `size` bytes. `file` is its `identity`."""
        if len(out) > SMALL:
            fetch(offset, out)
            if offset + len(out) == size:
                self._keep(file, size - _END, bytes(out[-_END:]))
            return
        kept = self._kept.get(file, [])
        before = bisect_right(kept, offset, key=itemgetter(0))
        if any(_copy(stretch, offset, out) for stretch in kept[max(before - 4, 0) : before]):
            return
        blocks = self._recent.blocks
        block = next((stretch for owner, stretch in blocks if owner == file and _copy(stretch, offset, out)), None)
        if block is None:
            start = max(0, min(offset, size - _BLOCK))  # a zip is read from its end backwards
            buffer = bytearray(min(_BLOCK, size))
            fetch(start, memoryview(buffer))
            blocks.append((file, block := (start, bytes(buffer))))
            _copy(block, offset, out)
        self._keep(file, offset, block[1][offset - block[0] :][: max(len(out), _LEAST_KEPT)])

    def _keep(self, file: Hashable, start: int, data: bytes) -> None:
        with self._lock:
            if self._bytes > _MAX_KEPT:
                self._kept, self._bytes = {}, 0
            insort(self._kept.setdefault(file, []), (start, data), key=itemgetter(0))
            self._bytes += len(data) + 200


def _copy(stretch: _Stretch, offset: int, out: memoryview) -> bool:
    """Fill `out`, if the stretch holds all of it."""
    start, data = stretch
    if found := start <= offset <= start + len(data) - len(out):
        out[:] = data[offset - start : offset - start + len(out)]
    return found
