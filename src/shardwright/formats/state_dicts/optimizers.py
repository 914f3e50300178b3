"""The state dicts of torch's optimizers: by name, by number, or flattened as torchtitan has them."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.checkpoint.state import OptimizerGroup, OptimizerState
from shardwright.formats.state_dicts.numbering import name_by_order, name_by_shape
from shardwright.formats.state_dicts.trees import Tree, dotted, inert
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import as_number
from shardwright.tensors import Tensor
from shardwright.text import abbreviate, pluralize

_STATISTICS = re.compile(r"(.*\.)?running_(mean|var)")


class SavedOptimizer(NamedTuple):
    """One optimizer's groups, as pickled, and its state by each entry of their "params"."""

    groups: list[dict[str, Any]]
    state: dict[Any, Tree]

    @property
    def names(self) -> list[str]:
        return [key for group in self.groups for key in group["params"] if isinstance(key, str)]


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).partition(".")[0] == "param_groups" for key in value)


def saved_optimizer(tree: Tree) -> SavedOptimizer:
    listed = inert(tree.get("param_groups"))
    if not isinstance(listed, list):
        return _unflattened(tree)
    groups, state = [dict(as_dict(group)) for group in listed], as_dict(tree.get("state"))
    by_key = {}
    for group in groups:
        keys, names = group["params"], group.pop("param_names", None)
        group["params"] = list(names if names and not all(isinstance(key, str) for key in keys) else keys)
        for key, new in zip(keys, group["params"], strict=True):
            by_key[new] = as_dict(state.get(key, state.get(str(key))))  # DCP makes text of a number
    return SavedOptimizer(groups, by_key)


def _unflattened(tree: Tree) -> SavedOptimizer:
    """From `state.NAME.KEY` and `param_groups.NAME.KEY`. Parameters with equal settings make a group."""
    parts: dict[str, dict[str, Tree]] = {"state": {}, "param_groups": {}}
    for path, value in dotted(tree):
        part, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        parts.get(part, {}).setdefault(name, {})[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in parts["param_groups"].items():
        plain = repr({key: value for key, value in settings.items() if not isinstance(value, Tensor)})
        groups.setdefault(plain, inert(settings) | {"params": []})["params"].append(name)
    return SavedOptimizer(list(groups.values()), parts["state"])


def optimizer_state(
    saved: Sequence[SavedOptimizer],
    tensors: Mapping[str, Tensor],
    parameters: Collection[str],
    *,
    ordered: bool = True,
    flat: bool = False,
) -> OptimizerState:
    """Put the state under the model's names.

    Args:
        parameters: The names that a number may stand for.
        ordered: They are in the model's order.
        flat: The state has lost its shapes, as FSDP1 keeps it.
    """
    optimizer = OptimizerState()
    states = {(index, key): state for index, each in enumerate(saved) for key, state in each.state.items()}
    groups = [(g, [(index, key) for key in g["params"]]) for index, each in enumerate(saved) for g in each.groups]
    names: dict[Hashable, str] = {key: key[1] for _, keys in groups for key in keys if key[1] in tensors}
    if any(isinstance(key[1], int) for _, keys in groups for key in keys):
        model = {
            name: tensors[name].numel if flat else tensors[name].shape
            for name in parameters
            if tensors[name].dtype.is_float and not _STATISTICS.fullmatch(name)
        }
        slots = [[(key, _extent(states.get(key, {}), flat)) for key in keys] for _, keys in groups]
        names = (name_by_order if ordered else name_by_shape)(slots, model)
        if flat and any(size and key not in names for group in slots for key, size in group):
            names = {}  # each holds a whole unit of FSDP1, and has a weight's size only by chance
    unnamed = [key for _, keys in groups for key in keys if key not in names and states.get(key)]
    if unnamed:
        optimizer.numbered = {
            str(key[1]) if len(saved) == 1 else str(key): {k: t for k, t in state.items() if isinstance(t, Tensor)}
            for key, state in states.items()
        }
        optimizer.state_problem = (
            f"the files do not show which weights the state of {pluralize(len(unnamed), 'parameter')} belongs to "
            f"({abbreviate([key for _, key in unnamed])})"
        )
    for settings, keys in groups:
        group = OptimizerGroup({}, {key: value for key, value in settings.items() if key != "params"}, {})
        optimizer.groups.append(group)
        for key in keys:
            state = states.get(key, {})
            scalars = {k: inert(v) for k, v in state.items() if k == "step" or not isinstance(v, Tensor)}
            if key in names:
                name = names[key]
                group.shapes[name] = tensors[name].shape
                scalars |= _add(optimizer, name, tensors[name], {k: state[k] for k in state if k not in scalars}, flat)
                optimizer.scalars[name] = scalars
            # A parameter counts only the steps in which it had a gradient, so the group goes by the highest count.
            ahead = (as_number(scalars.get("step")) or 0) > (as_number(group.scalars.get("step")) or 0)
            group.scalars = group.scalars | scalars if ahead else scalars | group.scalars
    return optimizer


def _extent(state: Tree, flat: bool) -> Hashable:
    found = {
        t.numel if flat else t.shape for k, t in state.items() if isinstance(t, Tensor) and t.shape and k != "step"
    }
    return found.pop() if len(found) == 1 else None


def _add(optimizer: OptimizerState, name: str, weight: Tensor, state: Mapping[str, Tensor], flat: bool) -> Tree:
    """Returns what is not per element."""
    optimizer.masters[name], optimizer.state[name], scalars = weight, {}, {}
    for key, value in state.items():
        if value.shape == weight.shape or (flat and value.shape == (weight.numel,)):
            optimizer.state[name][key] = Tensor(value.dtype, weight.shape, value.source)
        elif value.numel > 1:
            optimizer.state_problem = f"its state {key!r} has not one value for each element"
        else:
            scalars[key] = inert(value)
    return scalars
