"""Tensors that are cut into one stripe for each rank, as under ZeRO-3.

From a thousand ranks a stripe may be a few hundred bytes, and a million of them cannot be moved one by one. But the
stripes of neighbouring tensors on neighbouring ranks make a matrix, which is read by rows and taken apart by columns.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from shardwright.tensors import Source
from shardwright.transfer.budget import memory_budget

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader

#: Bytes up to which a stripe costs more to ask for than to copy once more.
THIN = 16 << 10
#: Ranks from which it pays to take their stripes together.
MANY = 8

_FEW_STRIPES = 8192  # so many are moved one by one sooner than numpy is imported
_GAP = 4 << 10
_WASTE = 3  # how many times the wanted bytes a band may take in


class Stripes(NamedTuple):
    """Wanted: from `start` on, the `stripe` bytes at `offset` of each part in turn."""

    offset: int
    stripe: int
    start: int
    out: memoryview

    @property
    def rows(self) -> tuple[int, int]:
        return self.start // self.stripe, -(-(self.start + len(self.out)) // self.stripe)

    def read_each(self, parts: Sequence[Source], reader: Reader) -> None:
        out, (index, start) = self.out, divmod(self.start, self.stripe)
        while out:
            count = self.stripe - start
            parts[index].fill(self.offset + start, out[:count], reader)
            out, start, index = out[count:], 0, index + 1


@dataclass
class _Band:
    """Columns `left` to `right` of parts `top` to `bottom`, which hold all of `wanted`."""

    wanted: list[Stripes]
    top: int
    bottom: int
    left: int
    right: int
    used: int


def read_together(parts: Sequence[Source], wanted: list[Stripes], reader: Reader) -> None:
    """Ask `reader` for all of `wanted`, with one read of each part for each run of neighbours."""
    for band in _bands(sorted(wanted, key=lambda each: each.offset)):
        if len(band.wanted) == 1:
            band.wanted[0].read_each(parts, reader)
            continue
        width = band.right - band.left
        data = reader.scratch((band.bottom - band.top) * width)
        for row in range(band.bottom - band.top):
            parts[band.top + row].fill(band.left, data[row * width : (row + 1) * width], reader)
        reader.then(partial(_take_apart, band, data))


def _bands(wanted: list[Stripes]) -> Iterator[_Band]:
    band = None
    for each in wanted:
        (top, bottom), right = each.rows, each.offset + each.stripe
        used = (bottom - top) * each.stripe
        if band and each.offset <= band.right + _GAP:
            wider = min(top, band.top), max(bottom, band.bottom), max(right, band.right)
            if (wider[1] - wider[0]) * (wider[2] - band.left) <= _WASTE * (band.used + used):
                band.top, band.bottom, band.right = wider
                band.used += used
                band.wanted.append(each)
                continue
        if band:
            yield band
        band = _Band([each], top, bottom, each.offset, right, used)
    if band:
        yield band


def _take_apart(band: _Band, data: memoryview) -> None:
    import numpy as np

    matrix = np.frombuffer(data, np.uint8).reshape(band.bottom - band.top, -1)
    for each in band.wanted:
        (top, bottom), left = each.rows, each.offset - band.left
        block = matrix[top - band.top : bottom - band.top, left : left + each.stripe]
        if block.size == len(each.out):
            np.frombuffer(each.out, np.uint8).reshape(block.shape)[:] = block
        else:
            skip = each.start % each.stripe
            each.out[:] = memoryview(block.tobytes())[skip : skip + len(each.out)]


class Cut(NamedTuple):
    """Sources that are each cut among `ranks`. A rank's stripe of `names[i]` lies at element `starts[i]` of its own."""

    sources: Mapping[str, Source]
    names: Sequence[str]
    starts: Sequence[int]
    itemsize: int
    ranks: int

    @property
    def row(self) -> int:
        """The bytes of one rank."""
        return self.starts[-1] * self.itemsize


class Partition(Source):
    """A rank's stripe of each source in turn, padded with zeros. All ranks share the lists, so making one is free."""

    __slots__ = ("cut", "rank")

    def __init__(self, cut: Cut, rank: int) -> None:
        self.cut, self.rank, self.size = cut, rank, cut.row

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        if reader.tiles and (row := reader.tiles.row(self.cut, self.rank)):
            out[:] = row[start : start + len(out)]
            return
        sources, names, starts, itemsize, _ = self.cut
        index = bisect_right(starts, start // itemsize) - 1
        start -= starts[index] * itemsize
        while out:
            size = (starts[index + 1] - starts[index]) * itemsize
            count = min(size - start, len(out))
            _fill_padded(sources[names[index]], self.rank * size + start, out[:count], reader)
            out, start, index = out[count:], 0, index + 1


def _fill_padded(source: Source, start: int, out: memoryview, reader: Reader) -> None:
    real = max(min(len(out), source.size - start), 0)
    if real:
        source.fill(start, out[:real], reader)
    if real < len(out):
        out[real:] = bytes(len(out) - real)


class _Partitions(Source):
    """Those of several ranks, end to end. It is only filled whole."""

    __slots__ = ("cut", "ranks")

    def __init__(self, cut: Cut, ranks: range) -> None:
        self.cut, self.ranks, self.size = cut, ranks, len(ranks) * cut.row

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np

        def put_together() -> None:
            flat, matrix = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8).reshape(count, -1)
            for left, right in columns:
                matrix[:, left:right] = flat[count * left : count * right].reshape(count, right - left)

        cut, count, data = self.cut, len(self.ranks), reader.scratch(self.size)
        columns = [(a * cut.itemsize, b * cut.itemsize) for a, b in zip(cut.starts, cut.starts[1:], strict=False)]
        for name, (left, right) in zip(cut.names, columns, strict=True):
            _fill_padded(cut.sources[name], self.ranks[0] * (right - left), data[count * left : count * right], reader)
        reader.then(put_together)


@dataclass
class _Tile:
    cut: Cut  # kept, so that the ids which stand for it stay its own
    highest: int  # of the ranks that have been asked for
    asked: int = 0
    held: tuple[range, memoryview] = (range(0), memoryview(b""))


class Tiles:
    """For a transfer that writes one rank after another: the partitions of the next few ranks, made together.

    A rank of a job, which reads its own alone, gets none.
    """

    def __init__(self, new_reader: Callable[[], Reader]) -> None:
        self._new_reader = new_reader
        self._reader: Reader | None = None
        self._tiles: dict[tuple[int, int], _Tile] = {}
        self._rows = self._held = 0  # bytes: of one rank of every cut, and in all tiles
        self._room = memory_budget(distant=False) // 3
        self._lock = threading.Lock()

    @property
    def memory(self) -> int:
        return self._held + (self._reader.memory if self._reader else 0)

    def row(self, cut: Cut, rank: int) -> memoryview | None:
        """None where the stripes are better read one by one."""
        count = len(cut.names)
        if not 0 < cut.row <= THIN * count or count < MANY or count * cut.ranks <= _FEW_STRIPES:
            return None
        key = id(cut.sources), id(cut.starts)
        tile = self._tiles.get(key)
        ranks, data = tile.held if tile else _Tile.held
        if rank not in ranks:
            with self._lock:
                if key not in self._tiles:
                    self._tiles[key] = _Tile(cut, rank)
                    self._rows += cut.row
                ranks, data = self._advance(self._tiles[key], rank)
        return data[(rank - ranks.start) * cut.row :][: cut.row] if rank in ranks else None

    def _advance(self, tile: _Tile, rank: int) -> tuple[range, memoryview]:
        if rank <= tile.highest:
            return tile.held
        step, tile.highest, tile.asked = rank - tile.highest, rank, tile.asked + 1
        others = self._held - len(tile.held[1])
        count = min(self._room // self._rows, (self._room - others) // tile.cut.row, tile.cut.ranks - rank)
        if tile.asked > 1 and count >= max(MANY // 2, 2 * step):  # by then all of a rank's cuts have been seen
            partitions = _Partitions(tile.cut, range(rank, rank + count))
            tile.held, tile.highest = _Tile.held, rank + count - 1
            self._reader = self._reader or self._new_reader()
            tile.held = partitions.ranks, self._reader.read_whole(partitions)
            self._held = others + partitions.size
        return tile.held
