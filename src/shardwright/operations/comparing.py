"""Compares pairs of tensors as they stream by."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.operations.scanning import Watched, watching
from shardwright.tensors import BF16, DType, Shape, Tensor
from shardwright.transfer.executor import Progress, run

_BLOCK = 32 << 10  # elements at a time, as several arrays of float64 must fit the processor's cache


@dataclass(frozen=True)
class Difference:
    """One name's two tensors.

    Attributes:
        differing: Elements outside the tolerances. All of them, if the shapes differ.
        non_finite: Those among them that are NaN or infinite on a side.
        max_abs: None if the values cannot be compared as numbers; `max_rel` likewise.
    """

    name: str
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    elements: int
    differing: int
    non_finite: int
    max_abs: float | None
    max_rel: float | None


def compare(
    pairs: Mapping[str, tuple[Tensor, Tensor]], atol: float, rtol: float, progress: Progress | None
) -> tuple[list[Difference], list[str]]:
    """A Difference for every pair, and the files that gave bytes which no checksum covers."""
    meters = {name: _Meter(a, b, atol, rtol) for name, (a, b) in pairs.items()}
    plan = watching(Watched(pairs[name], meter.look) for name, meter in meters.items() if meter.comparable)
    ledger = run(plan, progress=progress)
    return [meter.result(name) for name, meter in meters.items()], ledger.unproven_files()


class _Meter:
    def __init__(self, a: Tensor, b: Tensor, atol: float, rtol: float) -> None:
        self._a, self._b, self._atol, self._rtol = a, b, atol, rtol
        self._numeric = all(tensor.dtype.numpy or tensor.dtype == BF16 for tensor in (a, b))  # numpy has no fp8
        self.comparable = a.shape == b.shape and (self._numeric or a.dtype == b.dtype)
        self._differing = 0 if self.comparable else max(a.numel, b.numel, 1)
        self._non_finite, self._max_abs, self._max_rel = 0, 0.0, 0.0
        self._lock = threading.Lock()

    def result(self, name: str) -> Difference:
        a, b, measured = self._a, self._b, self.comparable and self._numeric
        return Difference(
            name=name,
            shapes=(a.shape, b.shape),
            dtypes=(a.dtype.name, b.dtype.name),
            elements=max(a.numel, b.numel),
            differing=self._differing,
            non_finite=self._non_finite,
            max_abs=min(self._max_abs, sys.float_info.max) if measured else None,
            max_rel=min(self._max_rel, 2.0) if measured else None,
        )

    def look(self, left: memoryview, right: memoryview) -> None:
        a, b = self._a.dtype, self._b.dtype
        if a == b:
            x, y = (np.frombuffer(data, f"<u{min(a.itemsize, 8)}") for data in (left, right))
            if np.array_equal(x, y):
                return
            if not self._numeric:
                self._add(int(np.count_nonzero(x != y)), 0, 0.0, 0.0)
                return
        for start in range(0, len(left) // a.itemsize, _BLOCK):
            with np.errstate(all="ignore"):
                self._measure(_numbers(left, a, start), _numbers(right, b, start))

    def _measure(self, x: NDArray[Any], y: NDArray[Any]) -> None:
        unequal = (x != y) & ~((x != x) & (y != y))
        x, y = x[unequal], y[unequal]
        finite = np.isfinite(x) & np.isfinite(y)
        non_finite = len(x) - int(np.count_nonzero(finite))
        if non_finite:
            x, y = x[finite], y[finite]
        wide = np.result_type(x, y, np.float64)
        distance = np.abs(x.astype(wide) - y.astype(wide))
        if x.dtype.kind in "iu" and y.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
            distance = np.maximum(distance, 1)
        size = np.maximum(np.abs(x.astype(wide)), np.abs(y.astype(wide)))
        outside = int(np.count_nonzero(distance > self._atol + self._rtol * size))
        self._add(outside + non_finite, non_finite, distance.max(initial=0), (distance / size).max(initial=0))

    def _add(self, differing: int, non_finite: int, max_abs: float, max_rel: float) -> None:
        with self._lock:
            self._differing += differing
            self._non_finite += non_finite
            self._max_abs, self._max_rel = max(self._max_abs, float(max_abs)), max(self._max_rel, float(max_rel))


def _numbers(data: memoryview, dtype: DType, start: int) -> NDArray[Any]:
    block = np.frombuffer(data, dtype.numpy or "<u2")[start : start + _BLOCK]
    return (block.astype(np.uint32) << 16).view(np.float32) if dtype == BF16 else block
