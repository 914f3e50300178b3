"""Transposed, stepped and expanded views of a source."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwright.tensors import DType, Shape, Source, Tensor, row_major_strides
from shardwright.transfer.sources import Slice, Zeros

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shardwright.transfer.reader import Reader

_MAX_SPAN = 2 << 20  # bytes of the source held at a time
_MAX_WASTE = 32 << 10  # bytes worth reading for nothing, to save a read


def view(source: Source, dtype: DType, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """The tensor that torch's `as_strided` would give. Offset and strides count elements, and none is negative."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return Tensor(dtype, shape, Zeros(0))
    span = Slice(source, offset * dtype.itemsize, _extent(shape, strides) * dtype.itemsize)
    dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major_strides(shape), strict=True))
    return Tensor(dtype, shape, span if dense else Strided(span, dtype.itemsize, shape, strides))


class Strided(Source):
    """Elements gathered from another source by strides, in bounded memory."""

    __slots__ = ("itemsize", "shape", "source", "strides")

    def __init__(self, source: Source, itemsize: int, shape: Shape, strides: Shape) -> None:
        self.source, self.itemsize, self.shape, self.strides = source, itemsize, shape, strides
        self.size = math.prod(shape) * itemsize

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np

        target = np.frombuffer(out, f"<u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}")
        first = start // self.itemsize
        span = reader.scratch(min(self.source.size, _MAX_SPAN))
        for offset, shape in _boxes(first, first + len(target), self.shape, self.strides):
            count = math.prod(shape)
            self._gather(offset, target[:count].reshape(shape), self.strides[-len(shape) :], span, reader)
            target = target[count:]

    def _gather(self, offset: int, box: NDArray, strides: Shape, span: memoryview, reader: Reader) -> None:  # type: ignore[type-arg]
        """Read what the box spans and pick from it, after halving the box until that is little enough."""
        import numpy as np

        size = _extent(box.shape, strides) * self.itemsize
        axis = max(range(box.ndim), key=lambda i: (box.shape[i] - 1) * strides[i])
        if size > len(span) or size - box.nbytes > _MAX_WASTE * box.shape[axis]:
            half = box.shape[axis] // 2
            low, high = np.split(box, [half], axis)
            self._gather(offset, low, strides, span, reader)
            self._gather(offset + half * strides[axis], high, strides, span, reader)
        else:
            reader.fill(self.source, offset * self.itemsize, span[:size])
            steps = [stride * self.itemsize * (n > 1) for n, stride in zip(box.shape, strides, strict=True)]
            box[...] = np.ndarray(box.shape, box.dtype, span[:size], strides=steps)


def _extent(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _boxes(start: int, stop: int, shape: Shape, strides: Shape, offset: int = 0) -> Iterator[tuple[int, Shape]]:
    """Elements `start` to `stop` as a few whole boxes: (offset in the source, shape over the last axes)."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield offset + index * strides[0], (rows, *shape[1:])
            start += rows * row
        else:
            count = min(row - within, stop - start)
            yield from _boxes(within, within + count, shape[1:], strides[1:], offset + index * strides[0])
            start += count
