"""A matrix plus the product of two thin ones, as LoRA defines a layer's weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.casts import cast

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from shardwright.transfer.reader import Reader

    Floats = NDArray[np.float32]

_BLOCK = 256 << 10  # elements of the right factor that are held at a time; of the rest, a quarter as many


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

        if not out:
            return
        for offset in range(0, len(out), _BLOCK):  # a cast takes scratch memory as large as what is asked of it
            reader.fill(self.base, start + offset, out[offset : offset + _BLOCK])
        result, columns, low = np.frombuffer(out, np.float32), self.columns, start // 4
        last = -(-(low + len(result)) // columns)
        ranks, rows = max(_BLOCK // columns, 1), max(_BLOCK // 4 // self.rank, 1)
        for row in range(low // columns, last, rows):
            left = _rows(self.left, self.rank, row, min(row + rows, last), reader)
            for rank in range(0, self.rank, ranks):
                right = _rows(self.right, columns, rank, min(rank + ranks, self.rank), reader)
                self._add(left[:, rank : rank + ranks], right, result, row * columns - low)
                del right

    def _add(self, left: Floats, right: Floats, result: Floats, at: int) -> None:
        """The product starts at element `at` of `result`, and may pass either end of it."""
        import numpy as np

        rows = max(_BLOCK // 4 // self.columns, 1)
        with np.errstate(all="ignore"):
            for row in range(0, len(left), rows):
                delta = (left[row : row + rows] @ right).reshape(-1)
                delta *= self.scale
                result[max(at, 0) : at + len(delta)] += delta[max(-at, 0) : len(result) - at]
                at += len(delta)


def _rows(source: Source, width: int, first: int, stop: int, reader: Reader) -> Floats:
    import numpy as np

    block = np.empty((stop - first, width), np.float32)
    reader.fill(source, first * width * 4, block.data.cast("B"))
    return block
