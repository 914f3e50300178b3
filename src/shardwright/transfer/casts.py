"""Conversion between fp32, bf16 and fp16: equal to torch for every number, and NaN stays NaN.

numpy is imported on first use, because an export that converts nothing starts sooner without it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardwright.tensors import PRECISIONS, DType, Source, Tensor

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader


class Cast(Source):
    """Another source's elements in another precision.

    Attributes:
        overflowed: Some finite number was too large for fp16 and became infinite.
    """

    __slots__ = ("new", "old", "overflowed", "source")

    def __init__(self, source: Source, old: DType, new: DType) -> None:
        self.source, self.old, self.new = source, old, new
        self.size = source.size // old.itemsize * new.itemsize
        self.overflowed = False

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        from shardwright.transfer.rounding import convert

        def finish() -> None:
            if convert(stored, self.old, out, self.new):
                self.overflowed = True

        stored = reader.scratch(len(out) // self.new.itemsize * self.old.itemsize)
        self.source.fill(start // self.new.itemsize * self.old.itemsize, stored, reader)
        reader.then(finish)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """The tensor in `dtype` if it is fp32, bf16 or fp16. Integers, fp64 and the rest stay as they are."""
    if tensor.dtype == dtype or tensor.dtype not in PRECISIONS.values():
        return tensor
    return Tensor(dtype, tensor.shape, Cast(tensor.source, tensor.dtype, dtype))
