"""A tensor that fails to be read if it holds a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from shardwright.tensors import DType, Source, Tensor

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader

#: The bits of infinity. As integers, those of a NaN are larger.
INFINITY = {"float64": 0x7FF0 << 48, "float32": 0x7F80 << 16, "bfloat16": 0x7F80, "float16": 0x7C00}
_SMALL = 64 << 10  # bytes that are looked through sooner than numpy is imported


def may_be_infinite(dtype: DType) -> bool:
    return dtype.name in INFINITY


def finite(tensor: Tensor, error: Callable[[], Exception], *, masks: bool = False) -> Tensor:
    """The same tensor. With `masks`, minus infinity passes: attention masks hold it."""
    if not may_be_infinite(tensor.dtype):
        return tensor
    return replace(tensor, source=Finite(tensor.source, tensor.dtype, error, masks))


class Finite(Source):
    """Another source's numbers, each window of which is looked through once it is read."""

    __slots__ = ("dtype", "error", "masks", "source")

    def __init__(self, source: Source, dtype: DType, error: Callable[[], Exception], masks: bool) -> None:
        self.source, self.dtype, self.error, self.masks, self.size = source, dtype, error, masks, source.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        def look() -> None:
            if not all_finite(out, self.dtype, masks=self.masks):
                raise self.error()

        self.source.fill(start, out, reader)
        reader.then(look)


def all_small(data: memoryview, dtype: DType) -> bool:
    """Whether all lie between -2 and 2, as most weights and moments do. Then none has its top exponent bit set."""
    import numpy as np

    return not int(np.bitwise_or.reduce(np.frombuffer(data, f"<u{dtype.itemsize}"))) & 1 << (8 * dtype.itemsize - 2)


def all_finite(data: memoryview, dtype: DType, *, masks: bool = False) -> bool:
    width, infinity = dtype.itemsize, INFINITY[dtype.name]
    if len(data) <= _SMALL:
        least = infinity >> 8 * (width - 1)  # for the highest byte of any number that is not finite
        highest = bytes(data)[width - 1 :: width]
        if not any(byte | sign in highest for byte in range(least, 0x80) for sign in (0, 0x80)):
            return True
    if all_small(data, dtype):
        return True
    import numpy as np

    unsigned = np.frombuffer(data, f"<u{width}")
    negative = (1 << 8 * width - 1) + infinity + masks
    return int(unsigned.view(f"<i{width}").max()) < infinity and int(unsigned.max()) < negative
