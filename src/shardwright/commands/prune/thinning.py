"""How one save is reduced to its weights, and which of its files then go. Nothing is changed here."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardwright.checkpoint import manifest
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState
from shardwright.runs import contents
from shardwright.runs.validation.report import ValidationReport
from shardwright.serialization.inert import all_parts
from shardwright.serialization.pickled_tensors import as_view
from shardwright.storage.paths import local
from shardwright.tensors import FP32, DType


@dataclass(frozen=True)
class Thinning:
    """`going` are in the order of their removal.

    Attributes:
        how: "export" the weights to a file first; just "drop" the optimizer, where they have files of their own;
            or "rewrite" a save that is one file.
    """

    how: Literal["export", "drop", "rewrite"]
    going: list[Path]


def plan_thinning(report: ValidationReport, dtype: DType) -> Thinning:
    """With nothing `going` if the save cannot be thinned, or not without the loss of more than a resume's state."""
    save, state = report.save, report.state
    if local(save.path).is_file():
        plain = state and state.optimizer.groups and all(name == own for name, own in own_names(state).items())
        return Thinning("rewrite", [local(save.path)] if plain else [])
    optimizer, weights = contents.optimizer_shards([save]), contents.weight_shards(save)
    replaceable = bool(weights) and state is not None and _is_only_the_model(state)
    if report.thinned:
        going = [*weights, *optimizer] if report.thinned.replaces_shards else optimizer
    elif report.shards.weights_alone:
        narrower = state is not None and dtype != FP32 and any(t.dtype == FP32 for t in state.weights.tensors.values())
        if not (narrower and replaceable and optimizer):
            return Thinning("drop", optimizer)
        going = [*weights, *optimizer]
    else:
        mixed = replaceable and state is not None and state.optimizer.groups and not state.optimizer.state_problem
        going = [*weights, *optimizer] if mixed else optimizer if not weights else []
    # The manifest goes last: by it, the next prune knows a save that was left half thinned as the run's own.
    record = local(save.folder) / manifest.NAME
    return Thinning("export", [*going, record] if (going or report.thinned) and record.is_file() else going)


def _is_only_the_model(state: CheckpointState) -> bool:
    """Shards may hold what an export would not, such as a critic or an average of the weights."""
    others = state.other_models or state.optimizer.notes or state.weights.extras
    return not others and not _has_float_tensors(dict(state.header.client_state))


def _has_float_tensors(value: Any) -> bool:
    views = filter(None, map(as_view, all_parts(value)))
    return any(view.dtype.is_float and any(size > 1 for size in view.shape) for view in views)
