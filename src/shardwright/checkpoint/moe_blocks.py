"""A save whose MoE blocks AutoEP replaced as the model itself would have it, and the other way round."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from shardwright.checkpoint.state import CheckpointState, OptimizerState, Weights
from shardwright.huggingface.moe_blocks import MoeBlocks
from shardwright.tensors import Tensor

Optimizer = TypeVar("Optimizer", bound=OptimizerState)
Convert = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


def as_built(state: CheckpointState) -> CheckpointState:
    """The same values for the model as its class builds it. Any save but AutoEP's is that already."""
    blocks = state.weights.replaced
    if not blocks:
        return state
    weights, optimizer = restored(state.weights, state.optimizer, blocks)
    return replace(state, weights=weights, optimizer=optimizer)


def restored(weights: Weights, optimizer: Optimizer, blocks: MoeBlocks) -> tuple[Weights, Optimizer]:
    weights, optimizer = _converted(weights, optimizer, blocks.restored, lambda name: [blocks.own_name(name)])
    return replace(weights, replaced=MoeBlocks(), restored=blocks), optimizer


def replaced(weights: Weights, optimizer: Optimizer, blocks: MoeBlocks) -> tuple[Weights, Optimizer]:
    weights, optimizer = _converted(weights, optimizer, blocks.replaced, blocks.replaced_names)
    return replace(weights, replaced=blocks, restored=MoeBlocks()), optimizer


def _converted(
    old: Weights, trained: Optimizer, convert: Convert, names_of: Callable[[str], list[str]]
) -> tuple[Weights, Optimizer]:
    """Each group keeps its parameters, but not in any job's order."""
    tensors = convert(old.tensors)
    tied = {names_of(alias)[0]: names_of(owner)[0] for alias, owner in old.tied.items()}
    weights = replace(
        old,
        tensors=tensors,
        tied={alias: owner for alias, owner in tied.items() if alias != owner},
        frozen={new for name in old.frozen for new in names_of(name)},
        buffers={new for name in old.buffers for new in names_of(name)},
        working=convert(old.working),
        missing=[*dict.fromkeys(new for name in old.missing for new in names_of(name) if new not in tensors)],
        extras={names_of(name)[0]: value for name, value in old.extras.items()},
    )
    masters = {new: tensors[new] for name in trained.masters for new in names_of(name)}
    state: dict[str, dict[str, Tensor]] = {new: {} for name in trained.state for new in names_of(name)}
    for key in dict.fromkeys(key for each in trained.state.values() for key in each):
        for name, tensor in convert({name: each[key] for name, each in trained.state.items() if key in each}).items():
            state[name][key] = tensor
    groups, taken = [], set[str]()
    for group in trained.groups:  # a group's size limit may have parted the two halves of one matrix
        shapes = {new: masters[new].shape for name in group.shapes for new in names_of(name) if new not in taken}
        groups.append(replace(group, shapes=shapes))
        taken |= shapes.keys()
    return weights, replace(trained, masters=masters, state=state, groups=groups)
