"""The weighted mean of several tensors, element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardwright.tensors import BF16, DTYPES, FP32, PRECISIONS, DType, Source, Tensor
from shardwright.transfer.casts import cast

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shardwright.transfer.reader import Reader

_BLOCK = 256 << 10  # elements at a time: with fewer, threads queue for the GIL between the passes
_PARTS = {"complex64": FP32, "complex128": DTYPES["float64"]}


def has_a_mean(dtype: DType) -> bool:
    """Integers have none, and 8-bit floats mean nothing without their scales."""
    return dtype == BF16 or (dtype.numpy is not None and (dtype.is_float or dtype.name in _PARTS))


def mean(tensors: Sequence[Tensor], coefficients: Sequence[float], *, to_be_narrowed: bool = False) -> Tensor:
    """The sum of each tensor times its coefficient, over the sum of those. 16-bit tensors give fp32.

    With `to_be_narrowed`, a cast of the result to 16 bits gives what rounding the mean itself would.
    """
    shift = -math.frexp(max(coefficients))[1] + 1  # a power of two keeps them exact, and their products finite
    terms = [
        (cast(each, FP32) if each.dtype in PRECISIONS.values() else each, math.ldexp(coefficient, shift))
        for each, coefficient in zip(tensors, coefficients, strict=True)
        if coefficient  # zero times infinity would be NaN
    ]
    dtype = max((each.dtype for each, _ in terms), key=lambda dtype: dtype.itemsize)
    return Tensor(dtype, tensors[0].shape, _Mean(terms, dtype, to_be_narrowed and dtype == FP32))


class _Mean(Source):
    """One block of one term is held at a time, so the number of terms takes no memory."""

    __slots__ = ("narrowed", "part", "terms")

    def __init__(self, terms: Sequence[tuple[Tensor, float]], dtype: DType, narrowed: bool) -> None:
        self.terms = [(each.source, _PARTS.get(each.dtype.name, each.dtype), factor) for each, factor in terms]
        self.part, self.narrowed = _PARTS.get(dtype.name, dtype), narrowed
        self.size = terms[0][0].numel * dtype.itemsize

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np

        result, first = np.frombuffer(out, self.part.numpy), start // self.part.itemsize
        wide = np.dtype(np.float64 if self.part == FP32 else np.longdouble)
        count = min(len(result), _BLOCK)
        totals, products = np.frombuffer(reader.scratch(2 * count * wide.itemsize), wide).reshape(2, count)
        for at in range(0, len(result), _BLOCK):
            block = result[at : at + _BLOCK]
            total, product = totals[: len(block)], products[: len(block)]
            for index, (source, part, factor) in enumerate(self.terms):
                data = out[at * self.part.itemsize :][: len(block) * part.itemsize]
                reader.fill(source, (first + at) * part.itemsize, data)
                values = np.frombuffer(data, part.numpy)
                with np.errstate(all="ignore"):
                    if index == 0:
                        np.multiply(values, factor, out=total, dtype=wide)
                    else:
                        total += values if factor == 1 else np.multiply(values, factor, out=product, dtype=wide)
            with np.errstate(all="ignore"):
                total /= math.fsum(factor for _, _, factor in self.terms)
                np.copyto(block, total, casting="same_kind")
                if self.narrowed:
                    _leave_false_ties(block, total)


def _leave_false_ties(rounded: NDArray[Any], exact: NDArray[Any]) -> None:
    """Rounding to fp32 may land halfway between two 16-bit numbers. One step back shows which of them is nearer."""
    import numpy as np

    suspects = np.flatnonzero(((rounded.view(np.uint32) & 0xFFF) == 0) & (rounded != exact))
    towards = np.where(exact[suspects] > rounded[suspects], np.inf, -np.inf).astype(np.float32)
    rounded[suspects] = np.nextafter(rounded[suspects], towards)
