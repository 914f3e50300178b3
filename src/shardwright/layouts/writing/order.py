"""Whether `round_robin_gradients` reordered a save's flat buffers. DeepSpeed does not record it as such."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from shardwright.containers.inert import as_dict
from shardwright.errors import UnsupportedError
from shardwright.layouts.contents import Contents
from shardwright.layouts.flat import undo_round_robin
from shardwright.layouts.optimizer_files import OptimizerFile

Order = list[list[str]]  # each group's names


def used_round_robin(contents: Contents, ranks: Iterable[OptimizerFile], configured: bool | None) -> bool:
    """`configured` is what the saved config says, if there is one. `ranks` are read only as far as is needed.

    The evidence, strongest first: the slice maps, the config, and the order of the model's own parameters.
    """
    if contents.stage == 3 or contents.layout == "bf16":
        return False
    if configured and may_ignore_round_robin(contents, contents.stage):
        configured = None
    flat = [list(group.shapes) for group in contents.trained.groups]
    orders = {False: flat, True: [undo_round_robin(names, contents.world_size) for names in flat]}
    if orders[False] == orders[True]:
        return bool(configured)
    if len(possible := _by_slice_maps(contents, ranks, orders)) == 1:
        return possible[0]
    if possible and configured is not None and contents.model.release >= (0, 4, 4):  # earlier ones had no setting
        return configured
    model = list(contents.weights.tensors)
    if len(possible := [used for used in possible if all(_within(names, model) for names in orders[used])]) == 1:
        return possible[0]
    raise UnsupportedError(
        "does not show whether round_robin_gradients reordered its parameters, and a wrong guess would scramble them",
        file=contents.model.place,
        advice="Resume it with the config passed to DeepSpeed as a dict, not a path, and reshard that job's next save.",
    )


def may_ignore_round_robin(contents: Contents, stage: int) -> bool:
    """At stage 1 the engine used to switch the setting off. The bound is a late one, to be safe."""
    return stage == 1 and contents.model.release < (0, 12)


def _by_slice_maps(contents: Contents, ranks: Iterable[OptimizerFile], orders: dict[bool, Order]) -> list[bool]:
    """The maps ignore round robin, so rank after rank they name the parameters in the optimizer's own order.

    With gaps between the parameters the maps do follow it, and then only the order within one rank tells.
    """
    possible, groups = [False, True], contents.trained.groups
    seen: list[dict[str, None]] = [{} for _ in groups]
    for file in ranks:
        maps = file.wrapper.get("param_slice_mappings")
        if not isinstance(maps, list) or len(maps) != len(groups):
            break
        gaps = file.wrapper.get("param_alignment_paddings") or [()] * len(groups)
        for index, group in enumerate(groups):
            names = dict.fromkeys(name for name in as_dict(maps[index]) if math.prod(group.shapes.get(name, (0,))))
            seen[index] = names if any(gaps[index]) else seen[index] | names
            possible = [used for used in possible if _within(seen[index], orders[used][index])]
        if len(possible) < 2:
            break
    return possible


def _within(names: Iterable[str], order: Sequence[str]) -> bool:
    """Whether the names come in this order."""
    left = iter(order)
    return all(name in left for name in names)
