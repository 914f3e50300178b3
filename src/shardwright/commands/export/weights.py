"""Which weights of a save are the model."""

from __future__ import annotations

import copy
from dataclasses import replace

from shardwright.checkpoint.moe_blocks import as_built
from shardwright.checkpoint.state import CheckpointState, Weights
from shardwright.checkpoint.working_copy import copied_in, without_copy
from shardwright.errors import MissingWeightsError, UnsupportedError
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.huggingface.record import RESIZED_KEY, ModelRecord
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import as_view
from shardwright.text import abbreviate

AMBIGUOUS = "weights-ambiguous"
_ONLY_MASTERS = "It holds the masters alone; save_model in the job writes the model as it stands."
_CHOOSE = "Choose with --weights masters, the optimizer's, or --weights working, those that the model held."


def model_state(state: CheckpointState, record: ModelRecord | None, version: str | None) -> CheckpointState:
    """The save with the chosen version of each weight, under its module's name, and all that it lacks named."""
    if record and record.problem:
        advice = "Load it in the job, and save the model with save_pretrained."
        raise UnsupportedError(record.problem, file=state.folder, advice=advice)
    weights = _under_module_names(state.weights)
    if record:
        _add_recorded(weights, state, record)
    state = as_built(replace(state, weights=weights))
    if version is None:
        _refuse_two_versions(state, record)
    elif version == "working":
        _take_working(state)
    return state


def notes_on(state: CheckpointState) -> list[str]:
    """What whoever takes a save's weights must be told."""
    return [*(f"Went on although {each.summary}." for each in state.defects), *state.optimizer.notes, *rounding(state)]


def rounding(state: CheckpointState) -> list[str]:
    dtype = state.weights.rounded_to
    return [f"{state.folder} was thinned, and has its weights only in {dtype}: not the masters."] if dtype else []


def _under_module_names(saved: Weights) -> Weights:
    """A copy in which a parameter has one name, though an overridden `state_dict` gave it another."""

    def own(name: str) -> str:
        return saved.renamed.get(name, name)

    weights = copy.copy(saved)
    direct = {name: tensor for name, tensor in saved.tensors.items() if name not in saved.renamed}
    weights.tied = {own(alias): own(owner) for alias, owner in saved.tied.items()}
    weights.tensors = {own(name): tensor for name, tensor in saved.tensors.items()} | direct
    weights.tensors |= {alias: weights.tensors[o] for alias, o in weights.tied.items() if o in weights.tensors}
    second = {own(name): t for name, t in saved.tensors.items() if name in saved.renamed and own(name) in direct}
    weights.working = saved.working | {name: t for name, t in second.items() if name not in saved.frozen}
    weights.frozen = {own(name) for name in saved.frozen if own(name) not in second}
    weights.buffers = set(map(own, saved.buffers))
    weights.missing = [own(name) for name in saved.missing if own(name) not in weights.tensors]
    weights.extras = {own(name): value for name, value in saved.extras.items()}
    return weights


def _add_recorded(weights: Weights, state: CheckpointState, record: ModelRecord) -> None:
    kept = state.header.client_state.get(RESIZED_KEY)
    for name, value in as_dict(kept).items() if is_dict(kept) else ():
        if name not in weights.tensors and (view := as_view(value)):
            weights.tensors[name] = view.tensor()
            weights.frozen.add(name)
    for alias, owner in record.tied.items():
        weights.tied[alias] = owner
        weights.tied.pop(owner, None)
        if tensor := weights.tensors.get(owner) or weights.tensors.get(alias):
            weights.tensors[owner] = weights.tensors[alias] = tensor
    if record.untrained is not None:
        held = set(map(without_torch_wrappers, weights.tensors))
        held |= {record.prefix + name for name in record.loader.unsaved} if record.loader else set()
        known = dict.fromkeys([*weights.missing, *record.untrained])
        weights.missing = [name for name in known if without_torch_wrappers(name) not in held]
        weights.frozen |= set(record.untrained) - weights.buffers
        weights.frozen_saved = True  # or else they are in `missing`


def _refuse_two_versions(state: CheckpointState, record: ModelRecord | None) -> None:
    optimizer, weights = state.optimizer, state.weights
    # At stage 3 the optimizer has no parameters between steps, so its eval() may change the mode and nothing else.
    in_vain = state.partitioning.stage == 3 and not (record and record.masters_differ)
    if optimizer.averaged is False or (optimizer.averaged and in_vain):
        raise UnsupportedError(
            "was saved with its schedule-free optimizer in train mode, so its weights are not the ones to evaluate",
            file=state.folder,
            advice="Call optimizer.eval() before the save, at stage 1 or 2. For the weights as they are, give "
            "--weights masters or --weights working.",
            code=AMBIGUOUS,
        )
    if optimizer.averaged:  # eval() puts the average into the masters alone
        return
    differing = copied_in(weights) if weights.ambiguous is None else []
    if differing or weights.ambiguous or (record and record.masters_differ):
        where = f", in {abbreviate(differing)}" if differing else ""
        cause = f"its working weights are not its master weights rounded, as after an average was copied in{where}"
        can_choose = weights.working and not without_copy(state)
        advice = _CHOOSE if can_choose else f"{_ONLY_MASTERS} For those, give --weights masters."
        raise UnsupportedError(cause, file=state.folder, advice=advice, code=AMBIGUOUS)


def _take_working(state: CheckpointState) -> None:
    weights = state.weights
    if weights.working_lost:
        cause = "was thinned, and has no working copy of its weights"
        raise MissingWeightsError(cause, file=state.folder, advice="For what thinning kept, give --weights masters.")
    if absent := without_copy(state):
        cause = f"has no working copy of {abbreviate(absent)}"
        raise MissingWeightsError(cause, file=state.folder, advice=f"{_ONLY_MASTERS} Give --weights masters.")
    weights.tensors = {n: weights.working.get(weights.tied.get(n, n), t) for n, t in weights.tensors.items()}
    weights.rounded_to = None if weights.working else weights.rounded_to
