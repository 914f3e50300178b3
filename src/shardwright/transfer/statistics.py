"""Norms and extremes of tensors, added up while the executor reads them."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.tensors import BF16, DType

_BLOCK = 64 << 10  # elements at a time: they stay in the processor's cache, and fp32 can add up so many
_TINY = 1e-25  # below this, a sum in fp32 may have lost squares that underflowed


def is_numeric(dtype: DType) -> bool:
    """numpy has no fp8."""
    return dtype.numpy is not None or dtype == BF16


def blocks(data: memoryview, dtype: DType, size: int = _BLOCK) -> Iterator[NDArray[Any]]:
    """A window's elements as numbers, `size` at a time. bf16 comes as fp32."""
    stored = np.frombuffer(data, dtype.numpy or "<u2")
    for start in range(0, len(stored), size):
        block = stored[start : start + size]
        yield np.left_shift(block, 16, dtype=np.uint32).view(np.float32) if dtype == BF16 else block


def sum_of_squares(block: NDArray[Any]) -> tuple[float, int]:
    """Of the values that are finite, and the number of those that are not."""
    with np.errstate(all="ignore"):
        if block.dtype == np.float32 and _TINY < (quick := float(np.dot(block, block))) < math.inf:
            return quick, 0
        if not block.any():
            return 0.0, 0
        wide = block[np.isfinite(block)].astype(np.result_type(block, np.float64))
        return float(np.vdot(wide, wide).real), len(block) - len(wide)


def norm(squares: float) -> float:
    """Always finite, as JSON needs it."""
    return math.sqrt(min(squares, np.finfo(np.float64).max))


class Movement:
    """A tensor beside an earlier version of it, if there is one. Values that are not finite add to no sum.

    Attributes:
        squares: The sum of its squares, `earlier` that of the earlier version's, and `change` that of the difference's.
        masks: Minus infinity is not counted, since it may be an attention mask.
    """

    def __init__(self, dtypes: list[DType], *, masks: bool = False) -> None:
        self.dtypes, self.masks = dtypes, masks
        self.squares = self.earlier = self.change = 0.0
        self.non_finite = 0
        self._lock = threading.Lock()

    def look(self, *windows: memoryview) -> None:
        for now, *before in zip(*map(blocks, windows, self.dtypes), strict=True):
            (squares, odd), earlier, change = sum_of_squares(now), 0.0, 0.0
            odd -= int(np.count_nonzero(np.isneginf(now))) if odd and self.masks else 0
            for then in before:
                with np.errstate(all="ignore"):
                    difference = np.subtract(now, then, dtype=np.result_type(now, then, np.float32))
                earlier, change = sum_of_squares(then)[0], sum_of_squares(difference)[0]
            with self._lock:
                self.squares += squares
                self.earlier += earlier
                self.change += change
                self.non_finite += odd


class Extreme:
    """A tensor's largest finite value, and the number of those that are not finite."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.largest, self.non_finite = dtype, -math.inf, 0
        self._lock = threading.Lock()

    def look(self, window: memoryview) -> None:
        for block in blocks(window, self.dtype):
            largest, odd = float(block.max()), 0
            if not (math.isfinite(largest) and math.isfinite(block.min())):
                finite = block[np.isfinite(block)]
                largest, odd = float(finite.max(initial=-math.inf)), len(block) - len(finite)
            with self._lock:
                self.largest = max(self.largest, largest)
                self.non_finite += odd
