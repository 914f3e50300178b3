"""One checkpoint's row: a pass over its weights, those of the one before, and its optimizer's state."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState
from shardwright.commands.export.selection import select
from shardwright.commands.export.source import ExportSource
from shardwright.commands.export.weights import model_state
from shardwright.commands.history.results import HistoryRow, Moved
from shardwright.commands.inspect import learning_rates
from shardwright.runs import metrics
from shardwright.runs.saves import Save
from shardwright.runs.validation.values import optimizer_tensors
from shardwright.tensors import Tensor
from shardwright.transfer.executor import Progress, run
from shardwright.transfer.scanning import Watched, watching
from shardwright.transfer.statistics import Extreme, Movement, is_numeric, norm

_NAMED = 5  # tensors in a row's lists
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")


@dataclass(frozen=True)
class Trained:
    """A save's trained weights, under the model's own names. Unless `known`, buffers may be among them."""

    save: Save
    state: CheckpointState
    weights: dict[str, Tensor]
    known: bool

    @classmethod
    def of(cls, source: ExportSource, names: Collection[str] = ()) -> Trained:
        """`names` are those that another save of the run has shown to be trained, for a save that does not say."""
        state = model_state(source.state, source.record and replace(source.record, problem=None), "masters")
        selection = select(state, None)
        weights = {
            name: tensor
            for name, tensor in selection.tensors.items()
            if name in selection.trained and name not in selection.tied and _is_measured(tensor)
        }
        known = bool(state.optimizer.masters) or state.weights.buffers_known
        if not known and names and all(name in selection.tensors for name in names):
            return cls(source.save, state, {name: selection.tensors[name] for name in names}, True)
        return cls(source.save, state, weights, known)


def _is_measured(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and is_numeric(tensor.dtype)


def measure(row: HistoryRow, now: Trained, before: Trained | None, progress: Progress | None) -> HistoryRow:
    """`row` with all of its figures."""
    pairs = {name: [tensor] for name, tensor in now.weights.items()}
    for name, tensor in before.weights.items() if before else ():
        if name in pairs and pairs[name][0].shape == tensor.shape:
            pairs[name].append(tensor)
    movements = {name: Movement([each.dtype for each in pair], masks=not now.known) for name, pair in pairs.items()}
    states = _optimizer_state(now.state)
    extremes = {key: Extreme(tensor.dtype) for key, tensor in states.items()}
    plan = watching(Watched(pair, movements[name].look) for name, pair in pairs.items())
    plan += watching(Watched([tensor], extremes[key].look) for key, tensor in states.items())
    run(plan, partial=True, progress=progress)

    save, header = now.save, now.state.header
    loss = metrics.recorded_loss(save, header, before.state.step if before else None)
    odd = {name: each.non_finite for name, each in movements.items()}
    odd |= {"/".join(key): each.non_finite for key, each in extremes.items()}
    odd["the loss"] = loss is not None and not math.isfinite(loss)
    moments = {name: each.largest for (key, name), each in extremes.items() if key in _SECOND_MOMENTS}
    largest = max((name for name in moments if math.isfinite(moments[name])), key=moments.__getitem__, default=None)
    rates = [rate for rate in learning_rates(now.state) if rate is not None]
    row = replace(
        row,
        samples=metrics.recorded_samples(save, header),
        loss=None if odd["the loss"] else loss,
        learning_rate=max(rates) if rates else metrics.recorded_rate(save),
        loss_scale=metrics.recorded_loss_scale(save, now.state),
        weight_norm=norm(sum(each.squares for each in movements.values())),
        max_second_moment=None if largest is None else moments[largest],
        max_second_moment_in=largest,
        non_finite=sum(odd.values()),
        non_finite_in=tuple(name for name, count in odd.items() if count)[:_NAMED],
        previous=str(before.save.path) if before else None,
    )
    return _with_change(row, {name: each for name, each in movements.items() if pairs[name][1:]})


def _optimizer_state(state: CheckpointState) -> dict[tuple[str, str], Tensor]:
    """By the kind of state and the parameter: one kind after another, as they lie in the files."""
    names = own_names(state)
    found = {
        (key, names.get(name, name)): tensor
        for name, tensors in optimizer_tensors(state.optimizer).items()
        for key, tensor in tensors.items()
        if _is_measured(tensor)
    }
    return dict(sorted(found.items(), key=lambda item: item[0][0]))


def _with_change(row: HistoryRow, movements: Mapping[str, Movement]) -> HistoryRow:
    """A tensor that is no longer finite has moved further than any other."""
    if not movements:
        return row
    layers = defaultdict(list)
    for name, each in movements.items():
        layers[layer_of(name)].append(each)
    moved = [name for name, each in movements.items() if each.change or each.non_finite]
    moved.sort(key=lambda name: (bool(movements[name].non_finite), movements[name].change), reverse=True)
    measured = any(each.change or not each.non_finite for each in movements.values())
    return replace(
        row,
        change_norm=norm(sum(each.change for each in movements.values())) if measured else None,
        moved=tuple(Moved(name, norm(movements[name].change), _relative([movements[name]])) for name in moved[:_NAMED]),
        layers={
            layer: change
            for layer, parts in layers.items()
            if (change := _relative(parts)) is not None and not any(each.non_finite for each in parts)
        },
        rounded=any(len(set(each.dtypes)) > 1 for each in movements.values()),
    )


def _relative(parts: Collection[Movement]) -> float | None:
    earlier = sum(each.earlier for each in parts)
    return norm(sum(each.change for each in parts) / min(earlier, 1e300)) if earlier else None


def layer_of(name: str) -> str:
    """A tensor's name up to its first number, as in model.layers.3, or else its module's."""
    numbered = _LAYER.match(name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name
