"""`diff`: how two sets of weights differ, tensor by tensor."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.opening import open_save
from shardwright.containers.safetensors import read_safetensors
from shardwright.containers.weights import read_weights, weight_files
from shardwright.errors import MissingWeightsError, UsageError
from shardwright.layouts.files import is_shard_name
from shardwright.operations.comparing import Difference, compare
from shardwright.runs.health.thinned import read_thinned
from shardwright.runs.known_files import OPTIMIZER_FILE
from shardwright.runs.saves import find_saves, holds_shards
from shardwright.storage.addresses import locate
from shardwright.storage.places import Place
from shardwright.tensors import Tensor
from shardwright.text import counted, some
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class DiffResult:
    """How A and B differ.

    Attributes:
        a: What was read for A, which may be a folder inside the path given; `b` likewise.
        same: Both have the same names and shapes, and every value is within the tolerances.
        compared: The number of names on both sides.
        tied: Names on one side only that are tied there to a name on both. They are no difference.
        different: The tensors that are not within the tolerances.
        max_abs: The largest |a - b| among all finite values, within the tolerances or not.
        max_rel: The largest |a - b| / max(|a|, |b|), likewise.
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


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    optimizer: bool = False,
    progress: Progress | None = None,
) -> DiffResult:
    """Compare any two of: a DeepSpeed checkpoint, a safetensors file, a model folder and a torch file.

    Values are compared as numbers, whatever their types. Two agree if |a - b| <= atol + rtol * max(|a|, |b|), and NaN
    agrees with NaN. `optimizer` adds the optimizer's state, under names such as exp_avg/NAME.
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not (math.isfinite(tolerance) and tolerance >= 0):
            raise UsageError(f"{tolerance} is not a value for {name}", advice="Give zero or a positive number.")
    notes: list[str] = []
    (where_a, left), (where_b, right) = (_open(locate(path), optimizer, notes) for path in (a, b))
    pairs = {name: (tensor, right[name]) for name, tensor in left.items() if name in right}
    differences, unchecked = compare(pairs, atol, rtol, progress)
    (only_a, tied_a), (only_b, tied_b) = _unmatched(left, right), _unmatched(right, left)
    different = tuple(each for each in differences if each.differing)
    if retyped := [name for name, (x, y) in pairs.items() if x.dtype != y.dtype]:
        x, y = pairs[retyped[0]]
        notes.append(f"The types differ in {counted(len(retyped), 'tensor')}, as {x.dtype.name} and {y.dtype.name}.")
    if shards := [file for file in unchecked if is_shard_name(file.rpartition("/")[2])]:
        notes.append(f"Data from {counted(len(shards), 'shard')} is unchecked: {some(shards, 1)}.")
    return DiffResult(
        a=str(where_a),
        b=str(where_b),
        same=not (only_a or only_b or different),
        compared=len(pairs),
        only_in_a=only_a,
        only_in_b=only_b,
        tied=tied_a + tied_b,
        different=different,
        max_abs=max((each.max_abs or 0.0 for each in differences), default=0.0),
        max_rel=max((each.max_rel or 0.0 for each in differences), default=0.0),
        notes=tuple(notes),
    )


def _unmatched(here: Mapping[str, Tensor], there: Mapping[str, Tensor]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that `there` lacks: those whose values it lacks too, and those that it has under a tied name."""
    shared = {id(tensor) for name, tensor in here.items() if name in there}
    absent = [name for name in here if name not in there]
    return tuple(n for n in absent if id(here[n]) not in shared), tuple(n for n in absent if id(here[n]) in shared)


def _open(place: Place, optimizer: bool, notes: list[str]) -> tuple[Place, dict[str, Tensor]]:
    if not place.is_dir() and not place.is_file():
        raise place.not_found()
    place = _thinned_weights(place) or place
    if _is_checkpoint(place):
        return _open_checkpoint(place, optimizer, notes)
    tensors = read_weights(place)
    if not tensors:
        advice = "Under ZeRO-3 the weights are in the checkpoint's shards. Name that folder."
        raise MissingWeightsError("holds no tensors", file=place, advice=advice)
    if optimizer and place.name != OPTIMIZER_FILE:
        file = (place if place.is_dir() else place.parent) / OPTIMIZER_FILE
        if not file.is_file():
            advice = "Export with --optimizer, or compare without it."
            raise MissingWeightsError(f"has no {OPTIMIZER_FILE} beside its weights", file=place, advice=advice)
        tensors |= read_safetensors(file)
    return place, tensors


def _thinned_weights(place: Place) -> Place | None:
    for save in find_saves(place) if place.is_dir() else ():
        if str(place) in (str(save.path), str(save.folder)) and (thinned := read_thinned(save)):
            resaved = any("optim_states" in entry.name for entry in save.folder.iterdir())
            return None if resaved else thinned.file(save)
    return None


def _is_checkpoint(place: Place) -> bool:
    """Shards come before a model file beside them, but a run's final model comes before its checkpoints."""
    if not place.is_dir():
        return is_shard_name(place.name) or place.name in ("latest", "latest_universal")
    return not weight_files(place) or holds_shards(place) or any(map(holds_shards, place.iterdir()))


def _open_checkpoint(place: Place, optimizer: bool, notes: list[str]) -> tuple[Place, dict[str, Tensor]]:
    opened = open_save(place)
    contents, folder = opened.contents, opened.save.folder
    names = own_names(contents)
    tensors = {names[name]: tensor for name, tensor in contents.weights.tensors.items()}
    if contents.weights.missing or contents.weights.frozen_saved is False:
        notes.append(f"Frozen weights were never saved in {folder}.")
    if optimizer:
        if problem := contents.trained.state_problem:
            cause = f"its optimizer state cannot be compared: {problem}"
            raise MissingWeightsError(cause, file=folder, advice="Compare without --optimizer.")
        tensors |= {f"{key}/{names[n]}": t for n, state in contents.trained.state.items() for key, t in state.items()}
    return folder, tensors
