"""`diff`: how two sets of weights differ, tensor by tensor."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright import formats
from shardwright.checkpoint.conventions import OPTIMIZER_FILE
from shardwright.checkpoint.names import own_names
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.plan import plan_export
from shardwright.commands.export.source import ExportSource, open_source, read_some_weights
from shardwright.commands.export.weights import model_state, rounding
from shardwright.errors import MissingWeightsError, NotFoundError, UnsupportedError, UsageError
from shardwright.huggingface.folder import WRAPPER_FILE
from shardwright.runs.saves import format_of, holds_shards, save_in_file
from shardwright.runs.selection import names_a_save
from shardwright.serialization.safetensors import read_safetensors
from shardwright.serialization.weights import weight_files
from shardwright.storage.addresses import locate_once
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Tensor
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.executor import Progress, run
from shardwright.transfer.scanning import Watched, watching
from shardwright.transfer.statistics import blocks, is_numeric, norm, sum_of_squares


@dataclass(frozen=True)
class DiffResult:
    """How A and B differ.

    Attributes:
        a: What was read for A, which may be a folder inside the path given; `b` likewise.
        same: Both have the same names and shapes, and every value is within the tolerances.
        compared: The number of names on both sides.
        tied: Names on one side only that are tied there to a name on both. They are no difference.
        different: The tensors that are not within the tolerances, the largest `norm` first. Before them all come those
            that differ in shape or in what is finite.
        max_abs: The largest |a - b| among all finite values, within the tolerances or not.
        max_rel: The largest |a - b| / max(|a|, |b|), likewise.
        norm: The L2 norm of a - b over all compared tensors, tied ones once. `norm_a` and `norm_b` are those of each.
    """

    a: str
    b: str
    same: bool
    compared: int
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    tied: tuple[str, ...]
    different: tuple[Difference, ...]
    max_abs: float
    max_rel: float
    notes: tuple[str, ...]
    norm: float
    norm_a: float
    norm_b: float


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    optimizer: bool = False,
    progress: Progress | None = None,
) -> DiffResult:
    """Compare any two of: a checkpoint, a safetensors file, a model folder and a torch file.

    Values are compared as numbers, whatever their types. Two agree if |a - b| <= atol + rtol * max(|a|, |b|), and NaN
    agrees with NaN. `optimizer` adds the optimizer's state, under names such as exp_avg/NAME.
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not (math.isfinite(tolerance) and tolerance >= 0):
            raise UsageError(f"{tolerance} is not a value for {name}", advice="Give zero or a positive number.")
    notes: list[str] = []
    first, second = (_open(locate_once(path), optimizer, notes) for path in (a, b))
    left, right = _like(first, second) | first.state, _like(second, first) | second.state
    pairs = {name: (tensor, right[name]) for name, tensor in left.items() if name in right}
    differences, unchecked = compare(pairs, atol, rtol, progress)
    (only_a, tied_a), (only_b, tied_b) = _unmatched(left, right), _unmatched(right, left)
    different = [each for each in differences if each.differing]
    different.sort(key=lambda each: (each.norm is None, each.non_finite > 0, each.norm or 0), reverse=True)
    once = _untied(pairs, differences)
    if retyped := [name for name, (x, y) in pairs.items() if x.dtype != y.dtype]:
        x, y = pairs[retyped[0]]
        notes.append(f"The types differ in {pluralize(len(retyped), 'tensor')}, as {x.dtype.name} and {y.dtype.name}.")
    if shards := [file for file in unchecked if formats.is_shard(file.rpartition("/")[2])]:
        notes.append(f"Data from {pluralize(len(shards), 'shard')} is unchecked: {abbreviate(shards, 1)}.")
    return DiffResult(
        a=str(first.path),
        b=str(second.path),
        same=not (only_a or only_b or different),
        compared=len(pairs),
        only_in_a=only_a,
        only_in_b=only_b,
        tied=tied_a + tied_b,
        different=tuple(different),
        max_abs=max((each.max_abs or 0.0 for each in differences), default=0.0),
        max_rel=max((each.max_rel or 0.0 for each in differences), default=0.0),
        notes=tuple(notes),
        norm=_total(each.norm for each in once),
        norm_a=_total(each.norm_a for each in once),
        norm_b=_total(each.norm_b for each in once),
    )


def _untied(pairs: Mapping[str, tuple[Tensor, Tensor]], differences: Iterable[Difference]) -> list[Difference]:
    """The first name of each tensor. A name that either side ties to an earlier one is left out."""
    firsts = [{pair[side]: name for name, pair in reversed(list(pairs.items()))} for side in (0, 1)]
    return [each for each in differences if all(firsts[side][pairs[each.name][side]] == each.name for side in (0, 1))]


def _total(norms: Iterable[float | None]) -> float:
    return min(math.hypot(*filter(None, norms)), sys.float_info.max)


def _unmatched(here: Mapping[str, Tensor], there: Mapping[str, Tensor]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that `there` lacks: those whose values it lacks too, and those that it has under a tied name."""
    shared = {id(tensor) for name, tensor in here.items() if name in there}
    absent = [name for name in here if name not in there]
    return tuple(n for n in absent if id(here[n]) not in shared), tuple(n for n in absent if id(here[n]) in shared)


@dataclass(frozen=True)
class _Side:
    """What was read: the weights, and the optimizer's state if it was asked for. Only a checkpoint has a `source`."""

    path: StoragePath
    weights: dict[str, Tensor]
    state: dict[str, Tensor] = field(default_factory=dict)
    source: ExportSource | None = None


def _like(side: _Side, other: _Side) -> dict[str, Tensor]:
    """Against a model's or an adapter's folder, a checkpoint's weights as its own export would have them."""
    if side.source is None or other.source or not other.path.is_dir() or other.weights.keys() <= side.weights.keys():
        return side.weights
    options = ExportOptions(tied="copy", allow_missing=True, weights="masters", allow_nonfinite=True)
    with contextlib.suppress(UnsupportedError, MissingWeightsError, NotFoundError):  # then the names simply differ
        named = dict(plan_export(options, side.source, like=other.path).named)
        return max(side.weights, named, key=lambda each: len(each.keys() & other.weights.keys()))
    return side.weights


def _open(path: StoragePath, optimizer: bool, notes: list[str]) -> _Side:
    if not path.is_dir() and not path.is_file():
        raise path.not_found()
    if _is_checkpoint(path, optimizer):
        source = open_source(path)
        if source.state.folder not in source.files:
            return _open_checkpoint(source, optimizer, notes)
        path = source.state.folder
    tensors, state = read_some_weights(path), {}
    if path.is_dir() and (path / WRAPPER_FILE).is_file():
        tensors |= read_safetensors(path / WRAPPER_FILE)
    if optimizer and path.name != OPTIMIZER_FILE:
        file = (path if path.is_dir() else path.parent) / OPTIMIZER_FILE
        if not file.is_file():
            advice = "Export with --optimizer, or compare without it."
            raise MissingWeightsError(f"has no {OPTIMIZER_FILE} beside its weights", file=path, advice=advice)
        state = read_safetensors(file)
    return _Side(path, tensors, state)


def _is_checkpoint(path: StoragePath, optimizer: bool) -> bool:
    """Shards come before a model file beside them, but a run's final model comes before its checkpoints."""
    if not path.is_dir():
        return names_a_save(path.name) or (
            optimizer and save_in_file(path) is not None and not (path.parent / OPTIMIZER_FILE).is_file()
        )
    return not weight_files(path) or format_of(path) is not None or any(map(holds_shards, path.iterdir()))


def _open_checkpoint(source: ExportSource, optimizer: bool, notes: list[str]) -> _Side:
    contents, folder = model_state(source.state, source.record, "masters"), source.save.folder
    names = own_names(contents)
    tensors, state = {names[name]: tensor for name, tensor in contents.weights.tensors.items()}, {}
    if contents.weights.missing or contents.weights.frozen_saved is False:
        notes.append(f"Frozen weights were never saved in {folder}.")
    notes += rounding(contents)
    if optimizer:
        if problem := contents.optimizer.state_problem:
            cause = f"its optimizer state cannot be compared: {problem}"
            raise MissingWeightsError(cause, file=folder, advice="Compare without --optimizer.")
        state = {f"{key}/{names[n]}": t for n, each in contents.optimizer.state.items() for key, t in each.items()}
    return _Side(source.files[0] if source.files else folder, tensors, state, source)


_BLOCK = 32 << 10  # elements at a time, as several arrays of float64 must fit the processor's cache


@dataclass(frozen=True)
class Difference:
    """One name's two tensors.

    Attributes:
        differing: Elements outside the tolerances. All of them, if the shapes differ.
        non_finite: Those among them that are NaN or infinite on a side.
        max_abs: None if the values cannot be compared as numbers; `max_rel` and the norms likewise.
        norm: The L2 norm of a - b, and `norm_a` and `norm_b` those of each. Values that are not finite add nothing.
    """

    name: str
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    elements: int
    differing: int
    non_finite: int
    max_abs: float | None
    max_rel: float | None
    norm: float | None
    norm_a: float | None
    norm_b: float | None


def compare(
    pairs: Mapping[str, tuple[Tensor, Tensor]], atol: float, rtol: float, progress: Progress | None
) -> tuple[list[Difference], list[str]]:
    """A Difference for every pair, and the files that gave bytes which no checksum covers."""
    meters = {name: _Meter(a, b, atol, rtol) for name, (a, b) in pairs.items()}
    plan = watching(Watched(pairs[name], meter.look) for name, meter in meters.items() if meter.comparable)
    verifier = run(plan, progress=progress)
    return [meter.result(name) for name, meter in meters.items()], verifier.unchecked_files()


class _Meter:
    def __init__(self, a: Tensor, b: Tensor, atol: float, rtol: float) -> None:
        self._a, self._b, self._atol, self._rtol = a, b, atol, rtol
        self._numeric = is_numeric(a.dtype) and is_numeric(b.dtype)
        self.comparable = a.shape == b.shape and (self._numeric or a.dtype == b.dtype)
        self._differing = 0 if self.comparable else max(a.numel, b.numel, 1)
        self._non_finite, self._max_abs, self._max_rel = 0, 0.0, 0.0
        self._squares = self._squares_a = self._squares_b = 0.0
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
            norm=norm(self._squares) if measured else None,
            norm_a=norm(self._squares_a) if measured else None,
            norm_b=norm(self._squares_b) if measured else None,
        )

    def look(self, left: memoryview, right: memoryview) -> None:
        a, b = self._a.dtype, self._b.dtype
        unequal = 1
        if a == b:
            x, y = (np.frombuffer(data, f"<u{min(a.itemsize, 8)}") for data in (left, right))
            unequal = int(np.count_nonzero(x != y))
        if not self._numeric:
            self._add(unequal, 0, 0.0, 0.0, 0.0)
            return
        squares_a = sum(sum_of_squares(block)[0] for block in blocks(left, a))
        squares_b = sum(sum_of_squares(block)[0] for block in blocks(right, b)) if unequal else squares_a
        with self._lock:
            self._squares_a += squares_a
            self._squares_b += squares_b
        for pair in zip(blocks(left, a, _BLOCK), blocks(right, b, _BLOCK), strict=True) if unequal else ():
            with np.errstate(all="ignore"):
                self._measure(*pair)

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
        largest = distance.max(initial=0), (distance / size).max(initial=0)
        self._add(outside + non_finite, non_finite, *largest, sum_of_squares(distance)[0])

    def _add(self, differing: int, non_finite: int, max_abs: float, max_rel: float, squares: float) -> None:
        with self._lock:
            self._squares += squares
            self._differing += differing
            self._non_finite += non_finite
            self._max_abs, self._max_rel = max(self._max_abs, float(max_abs)), max(self._max_rel, float(max_rel))
