"""A matrix plus the product of two thin ones, as LoRA defines a layer's weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.casts import cast

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader

_BLOCK = 256 << 10  # elements of any one operand that are held at a time


def add_product(base: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`base + scale * left @ right`, in fp32. `base` may have any shape whose elements make that matrix."""
    (rows, rank), (inner, columns) = left.shape, right.shape
    if rank != inner or rows * columns != base.numel:
        raise ValueError(f"{left.shape} times {right.shape} cannot be added to {base.shape}")
    sources = (cast(each, FP32).source for each in (base, left, right))
    return Tensor(FP32, base.shape, _LowRank(rank, columns, scale, *sources))


class _LowRank(Source):
    """The factors are read again for each window, so that no memory is held between windows."""

    __slots__ = ("base", "columns", "left", "rank", "right", "scale")

    def __init__(self, rank: int, columns: int, scale: float, base: Source, left: Source, right: Source) -> None:
        self.rank, self.columns, self.scale = rank, columns, scale
        self.base, self.left, self.right, self.size = base, left, right, base.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np
        from numpy.typing import NDArray

        def rows_of(source: Source, width: int, first: int, stop: int) -> NDArray[np.float32]:
            block = np.empty((stop - first, width), np.float32)
            reader.fill(source, first * width * 4, block.data.cast("B"))
            return block

        if not out:
            return
        reader.fill(self.base, start, out)
        result, columns = np.frombuffer(out, np.float32), self.columns
        low, high = start // 4, start // 4 + len(result)
        last = -(-high // columns)
        ranks, rows = max(_BLOCK // columns, 1), max(_BLOCK // max(columns, self.rank), 1)
        for rank in range(0, self.rank, ranks):
            right = rows_of(self.right, columns, rank, min(rank + ranks, self.rank))
            for row in range(low // columns, last, rows):
                left = rows_of(self.left, self.rank, row, min(row + rows, last))[:, rank : rank + ranks]
                with np.errstate(all="ignore"):
                    delta = (left @ right).reshape(-1)
                    delta *= self.scale
                    first, stop = max(row * columns, low), min(row * columns + len(delta), high)
                    result[first - low : stop - low] += delta[first - row * columns : stop - row * columns]
