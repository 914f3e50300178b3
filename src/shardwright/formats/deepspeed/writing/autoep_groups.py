"""The optimizer groups of a job that gains AutoEP or gives it up.

DeepSpeed loads a group's state by position, so each parameter must go where the new job will have it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from shardwright.formats.deepspeed import autoep
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.expert_layers import ExpertLayers
from shardwright.formats.deepspeed.model_file import shapes_of
from shardwright.formats.deepspeed.writing.expert_groups import (
    Numbered,
    UnknownGroupingError,
    is_of_experts,
    only,
    same_settings,
    united,
)
from shardwright.formats.deepspeed.writing.groups import MASTER, ParameterGroup
from shardwright.formats.deepspeed.zero3 import sub_groups
from shardwright.huggingface.moe_blocks import DOWN, GATE, ROUTER, UP, MoeBlocks
from shardwright.tensors import Tensor


def without_autoep(
    groups: Sequence[Numbered], layers: ExpertLayers, blocks: MoeBlocks, model: Iterable[str], experts_first: bool
) -> list[Numbered]:
    """Each group of experts goes back into the one that it came from. `model` are the names that the new job has."""
    dense = {number: group for number, group in groups if not is_of_experts(group, layers)}
    for number, group in (each for each in groups if each[0] not in dense):
        router = blocks.split(next(iter(group.shapes)))[0] + ROUTER
        alike = [other for other in dense if same_settings(dense[other], group)]
        home = max(alike, key=lambda other: router in dense[other].shapes, default=number)
        dense[home] = united(dense[home], group) if alike else group

    def place(prefix: str, rest: str) -> tuple[int, ...]:
        block = blocks[prefix]
        first = (block.experts, block.router) if experts_first else (block.router, block.experts)
        return ([*first, block.shared, block.shared_gate].index(rest.partition(".")[0]),)

    order, found = _order(model, blocks, place), []
    for number, group in dense.items():
        kept = [name for name in group.shapes if not _is_new(blocks, name)]
        _require_order([blocks.own_name(name) for name in kept], order)
        settings = {key: value for key, value in group.settings.items() if key != "moe"}
        found.append((number, _sorted(replace(_converted(group, blocks.restored), settings=settings), order)))
    return found


def with_autoep(groups: Sequence[Numbered], blocks: MoeBlocks, model: Iterable[str], listed: bool) -> list[Numbered]:
    """`model` are the names that the new job has. `listed` is whether its parameters are listed before AutoEP
    replaces the blocks: it then adds the routers and the experts at the end of each group.
    """

    def place(_prefix: str, rest: str) -> tuple[int, ...]:
        children = ["router", "experts", "shared_experts", "shared_experts_gate", child := rest.partition(".")[0]]
        return children.index(child), [GATE, DOWN, UP, rest].index(rest)

    order, found = _order(model, blocks, place), []
    for number, saved in groups:
        group = _converted(saved, blocks.replaced)
        kept = [name for name in group.shapes if not _is_new(blocks, name)]
        if listed:
            found.append((number, only(group, [*kept, *sorted(group.shapes.keys() - kept, key=order.__getitem__)])))
        else:
            _require_order(kept, order)
            found.append((number, _sorted(group, order)))
    return found


def under_zero_init(saved: ZeroContents, sub_group_size: int) -> bool | None:
    """Whether a stage 3 job with AutoEP built its model under `zero.Init`, if its flat buffers show that.

    Its routers then have buffers of their own, wherever they stand in their optimizer group.
    """
    if saved.stage < 3 or not saved.experts.stacked:
        return None
    routers = autoep.routers(saved.optimizer.masters, saved.experts)
    buffers = [*map(shapes_of, saved.model.state["param_shapes"])]
    if any(each.keys() & routers and each.keys() - routers for each in buffers):
        return False
    group_of = {name: number for number, group in enumerate(saved.optimizer.groups) for name in group.shapes}
    for before, own in pairwise(each for each in buffers if not any(map(saved.experts.of, each))):
        last, first = [*before][-1], next(iter(own))
        had_room = len(sub_groups({**before, first: own[first]}, saved.world_size, sub_group_size)) == 1
        if had_room and (last in routers) != (first in routers) and group_of[last] == group_of[first]:
            return True
    return None


def _is_new(blocks: MoeBlocks, name: str) -> bool:
    """Whether AutoEP made this parameter. It keeps the shared experts as they are."""
    prefix, rest = blocks.split(name)
    return bool(prefix) and rest.startswith(("router.", "experts."))


def _order(model: Iterable[str], blocks: MoeBlocks, place: Callable[[str, str], tuple[int, ...]]) -> dict[str, int]:
    """Each name's position, with those inside a block sorted by `place`."""
    starts: dict[str, int] = {}
    keys = {}
    for index, name in enumerate(model):
        prefix, rest = blocks.split(name)
        keys[name] = (starts.setdefault(prefix, index), *place(prefix, rest), index) if prefix else (index,)
    return {name: index for index, name in enumerate(sorted(keys, key=keys.__getitem__))}


def _require_order(names: Collection[str], order: Mapping[str, int]) -> None:
    if not all(name in order for name in names) or list(names) != sorted(names, key=order.__getitem__):
        raise UnknownGroupingError("the script lists the parameters in an order of its own")


def _sorted(group: ParameterGroup, order: Mapping[str, int]) -> ParameterGroup:
    return only(group, sorted(group.shapes, key=order.__getitem__))


def _converted(group: ParameterGroup, convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]) -> ParameterGroup:
    tensors = {key: convert(named) for key, named in group.tensors.items()}
    return replace(group, shapes={name: master.shape for name, master in tensors[MASTER].items()}, tensors=tensors)
