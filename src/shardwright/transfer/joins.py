"""Sources for a tensor that several ranks hold: in slices, or each in full."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from shardwright.tensors import Source, Tensor
from shardwright.transfer.sources import Chain, Slice

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader

_BLOCK = 512 << 10  # bytes of scratch memory at a time; a multiple of every element's size


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """As `torch.cat`."""
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any((p.dtype, p.shape[:axis], p.shape[axis + 1 :]) != (first.dtype, before, after) for p in parts):
        raise ValueError(f"slices of shapes {[part.shape for part in parts]} do not join along axis {axis}")
    sources = [part.source for part in parts if part.nbytes]
    rows = math.prod(before)
    source = Interleaved(sources, rows) if rows > 1 and len(sources) > 1 else Chain(sources)
    return Tensor(first.dtype, (*before, sum(part.shape[axis] for part in parts), *after), source)


class Interleaved(Source):
    """Sources side by side: each has `rows` rows, and a row of the whole is that row of each in turn."""

    __slots__ = ("parts", "widths")

    def __init__(self, parts: Sequence[Source], rows: int) -> None:
        self.parts, self.widths = parts, [part.size // rows for part in parts]
        self.size = sum(part.size for part in parts)

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        width = sum(self.widths)
        at_once = _BLOCK // max(self.widths)
        scratch = reader.scratch(min(len(out), _BLOCK))
        while out:
            row, column = divmod(start, width)
            rows = 0 if column else min(len(out) // width, at_once)
            count = rows * width if rows else min(width - column, len(out))
            if rows:
                self._fill_rows(row, rows, out[:count], scratch, reader)
            else:
                line = Chain(Slice(part, row * each, each) for part, each in zip(self.parts, self.widths, strict=True))
                line.fill(column, out[:count], reader)
            out, start = out[count:], start + count

    def _fill_rows(self, first: int, rows: int, out: memoryview, scratch: memoryview, reader: Reader) -> None:
        import numpy as np

        grid = np.frombuffer(out, np.uint8).reshape(rows, -1)
        for part, width, stop in zip(self.parts, self.widths, accumulate(self.widths), strict=True):
            block = scratch[: rows * width]
            reader.fill(part, first * width, block)
            grid[:, stop - width : stop] = np.frombuffer(block, np.uint8).reshape(rows, width)


class Agreed(Source):
    """Copies that must be equal. All are read, and `differs(index)` is raised for one that is not like the first."""

    __slots__ = ("copies", "differs")

    def __init__(self, copies: Sequence[Source], differs: Callable[[int], Exception]) -> None:
        self.copies, self.differs, self.size = copies, differs, copies[0].size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        scratch = reader.scratch(min(len(out), _BLOCK))
        for offset in range(0, len(out), _BLOCK):
            block = out[offset : offset + _BLOCK]
            reader.fill(self.copies[0], start + offset, block)
            expected, other = bytes(block), scratch[: len(block)]
            for index in range(1, len(self.copies)):
                reader.fill(self.copies[index], start + offset, other)
                if bytes(other) != expected:
                    raise self.differs(index)
