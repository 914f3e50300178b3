"""A matrix whose rows or columns are scaled to given lengths, as DoRA defines a layer's weight."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.casts import cast

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from shardwright.transfer.reader import Reader

_BLOCK = 512 << 10  # elements at a time


def with_lengths(matrix: Tensor, lengths: Tensor, *, columns: bool) -> Tensor:
    """`matrix`, in fp32, with each row scaled to its element of `lengths`, or else each column. A row is all of the
    elements at one index of the first axis."""
    rows = matrix.shape[0]
    if lengths.numel != (matrix.numel // rows if columns else rows):
        raise ValueError(f"{lengths.numel} lengths do not fit a matrix of {list(matrix.shape)}")
    kind = _ScaledColumns if columns else _ScaledRows
    return Tensor(FP32, matrix.shape, kind(cast(matrix, FP32).source, matrix.numel // rows, cast(lengths, FP32).source))


class _ScaledRows(Source):
    __slots__ = ("lengths", "source", "width")

    def __init__(self, source: Source, width: int, lengths: Source) -> None:
        self.source, self.width, self.lengths, self.size = source, width, lengths, source.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np

        result, low = np.frombuffer(out, np.float32), start // 4
        first, stop = low // self.width, -(-(low + len(result)) // self.width)
        rows = _read(self.source, first * self.width, (stop - first) * self.width, reader).reshape(-1, self.width)
        with np.errstate(all="ignore"):
            self._scale(rows, first, reader)
        result[:] = rows.reshape(-1)[low - first * self.width :][: len(result)]

    def _scale(self, rows: NDArray[np.float32], first: int, reader: Reader) -> None:
        import numpy as np

        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        rows *= (_read(self.lengths, first, len(rows), reader) / norms).astype(np.float32)[:, None]


class _ScaledColumns(_ScaledRows):
    """A column's length takes the whole matrix, so the first window to come reads all of it."""

    __slots__ = ("factors", "lock")

    def __init__(self, source: Source, width: int, lengths: Source) -> None:
        super().__init__(source, width, lengths)
        self.lock = threading.Lock()
        self.factors: NDArray[np.float32] | None = None

    def _scale(self, rows: NDArray[np.float32], first: int, reader: Reader) -> None:
        import numpy as np

        with self.lock:
            if self.factors is None:
                squares, step = np.zeros(self.width), max(_BLOCK // self.width, 1) * self.width
                for at in range(0, self.size // 4, step):
                    block = _read(self.source, at, min(step, self.size // 4 - at), reader).reshape(-1, self.width)
                    squares += np.einsum("ij,ij->j", block, block, dtype=np.float64)
                self.factors = (_read(self.lengths, 0, self.width, reader) / np.sqrt(squares)).astype(np.float32)
        rows *= self.factors


def _read(source: Source, first: int, count: int, reader: Reader) -> NDArray[np.float32]:
    import numpy as np

    block = np.empty(count, np.float32)
    reader.fill(source, first * 4, block.data.cast("B"))
    return block
