"""CRC-32 of a run of bytes that arrives in pieces, in any order."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right

from zlib_ng.zlib_ng import crc32, crc32_combine

__all__ = ["PartialCrc", "crc32", "crc32_combine"]


class PartialCrc:
    """The CRC-32 of `size` bytes. Pieces may overlap and may come from several threads.

    CRC-32 is linear: the whole is the XOR of each piece's CRC, advanced past the bytes that follow the piece.
    """

    __slots__ = ("_edges", "_lock", "covered", "crc", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.covered = 0
        self.crc = 0
        self._edges: list[int] = []  # start, stop, start, stop... of what has been seen
        self._lock = threading.Lock()

    @property
    def complete(self) -> bool:
        return self.covered == self.size

    def add(self, offset: int, data: memoryview) -> None:
        """Count the bytes at `offset`, less those counted before."""
        stop = offset + len(data)
        if stop == offset or self.complete:
            return
        whole = crc32(data)  # the slow part stays outside the lock
        with self._lock:
            for begin, end in self.gaps(offset, stop):
                crc = whole if end - begin == len(data) else crc32(data[begin - offset : end - offset])
                self.crc ^= crc32_combine(crc, 0, self.size - end)
                self.covered += end - begin
            self._mark(offset, stop)

    def merge(self, edges: list[int], crc: int) -> None:
        """Add what another process has seen, as its `state` gives it. If the two overlap, nothing is added."""
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        if all(self.gaps(*span) == [span] for span in spans):
            self.crc ^= crc
            for start, stop in spans:
                self.covered += stop - start
                self._mark(start, stop)

    def state(self) -> tuple[list[int], int]:
        return self._edges, self.crc

    def _mark(self, start: int, stop: int) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, stop)
        self._edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The stretches between `start` and `stop` that have not been seen."""
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        edges = [start] * (low % 2 == 0) + self._edges[low:high] + [stop] * (high % 2 == 0)
        return list(zip(edges[::2], edges[1::2], strict=True))
