"""Stage 0: one file, whose optimizer numbers its parameters and does not name them.

The order of the numbers is the user's to choose, so it proves nothing. A number gets a name only when the files
show it: the optimizer kept the names, its master rounds to that weight and no other, or only one has its shape.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.checkpoint.state import OptimizerGroup
from shardwright.formats.deepspeed.contents import ZeroOptimizerState
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import is_scalar
from shardwright.serialization.inert import Storage, as_dict, dig
from shardwright.serialization.pickled_tensors import View, as_tensor, as_view
from shardwright.storage.sinks import Sink
from shardwright.tensors import Tensor
from shardwright.text import pluralize
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.samples import sample
from shardwright.transfer.sources import Slice, Summed


@dataclass(eq=False)
class _Slot:
    """One parameter of the inner optimizer: a single weight, or under a fused wrapper a whole group, flattened."""

    group: OptimizerGroup
    state: dict[str, Any]
    master: Tensor | None
    name: str | None
    members: dict[str, View] = field(default_factory=dict)  # once proved


def read_plain(model: ModelFile, saved: Any, match_by_value: bool) -> ZeroOptimizerState:
    """`saved` is the optimizer's pickled state. Only `match_by_value` reads tensor data, and names numbers."""
    wrapper = as_dict(saved)
    trained = ZeroOptimizerState(wrapper=wrapper)
    slots = _slots(wrapper, trained)
    if not slots:
        trained.state_problem = "it holds no optimizer state"
        return trained
    weights: dict[str, View] = {}
    for view, name in {view: name for name, view in reversed(model.views.items())}.items():  # ties: the first name
        if name not in model.buffer_names and view.dtype.is_float:
            weights[name] = view
    for slot in slots:
        if slot.name in model.views:
            slot.members = {slot.name: model.views[slot.name]}
    unnamed = [slot for slot in slots if not slot.members]
    if match_by_value and any(slot.master for slot in unnamed):
        _match_masters(unnamed, weights, flat="fp32_groups_flat" in wrapper)
    elif match_by_value:
        _match_shapes(unnamed, weights)

    for slot in slots:
        _name_tensors(slot, trained)
    lost = [slot for slot in slots if not slot.members]
    if any(slot.state for slot in lost):
        trained.state_problem = (
            f"without ZeRO, DeepSpeed saves optimizer state by number, and for {len(lost)} of "
            f"{pluralize(len(slots), 'number')} the files do not prove which parameter is meant"
        )
    if match_by_value and any(slot.master for slot in lost):
        trained.notes.append(
            f"{pluralize(len(lost), 'fp32 master')} cannot be told apart by value; the 16-bit weights stand "
            "in for them."
        )
    return trained


def read_copied(
    model: ModelFile, saved: Sequence[Any], match_by_value: bool, may_tie: Callable[[str], bool]
) -> tuple[ModelFile, list[ZeroOptimizerState]]:
    """Several optimizers, for a state dict whose tensors were each copied before saving, which hides the ties.

    Equal matrices are taken as tied if that leaves exactly one master for them in an optimizer, and none with two.
    """
    candidates = [(view.tensor(), {name: view}) for name, view in model.views.items() if len(view.shape) > 1]
    entries: list[_Entry] = [(tensor, views) for tensor, views in candidates if all(map(may_tie, views))]
    alike = _narrow(_narrow([entries] if match_by_value else [], lambda t: (t.dtype, t.shape), True), sample, True)
    ties = [
        [name for _, views in same if isinstance(views, dict) for name in views]
        for same in _narrow(alike, _checksum, True)
    ]
    while True:
        tied = model.with_module(model.module | {name: model.module[names[0]] for names in ties for name in names})
        found = [read_plain(tied, each, match_by_value) for each in saved]
        proved = [names for names in ties if any(names[0] in trained.masters for trained in found)]
        if proved == ties:
            return tied, found
        ties = proved


def numbered_masters(wrapper: Mapping[str, Any]) -> list[Any]:
    """The fp32 copies that a mixed-precision wrapper keeps, as pickled, in the optimizer's order."""
    return [*wrapper.get("fp32_groups_flat", ()), *(x for group in wrapper.get("fp32_groups", ()) for x in group)]


def _slots(wrapper: Mapping[str, Any], trained: ZeroOptimizerState) -> list[_Slot]:
    inner = wrapper.get("optimizer_state_dict", wrapper)
    masters = numbered_masters(wrapper)
    states = as_dict(dig(inner, "state"))
    slots = []
    for saved in map(as_dict, dig(inner, "param_groups") or ()):
        group = OptimizerGroup(
            {}, {key: value for key, value in saved.items() if key not in ("params", "param_names")}, {}
        )
        trained.groups.append(group)
        names = saved.get("param_names") if "fp32_groups_flat" not in wrapper else None
        for index, key in enumerate(saved["params"]):
            state = as_dict(states.get(key))
            group.scalars |= {name: value for name, value in state.items() if is_scalar(name, value)}
            slots.append(_Slot(group, state, None, names[index] if names else None))
    for slot, master in zip(slots, masters, strict=True) if masters else ():
        slot.master = as_tensor(master)
    return slots


def _name_tensors(slot: _Slot, trained: ZeroOptimizerState) -> None:
    whole = slot.master.shape if slot.master else next((view.shape for view in slot.members.values()), None)
    views = {key: as_view(value) for key, value in slot.state.items() if key != "step" and as_view(value)}
    state = {key: view.tensor() for key, view in views.items() if view and (view.shape or whole == ())}
    odd = [key for key, tensor in state.items() if tensor.shape != whole]
    if odd and slot.members:
        trained.state_problem = f"the optimizer's state {odd[0]!r} does not have one value for each element"
    for name, view in slot.members.items():
        slot.group.shapes[name] = view.shape
        trained.masters[name] = _client(slot.master, view) if slot.master else view.tensor()
        if not odd:
            trained.state[name] = {key: _client(tensor, view) for key, tensor in state.items()}


def _client(whole: Tensor, view: View) -> Tensor:
    """The part of a slot's tensor that goes with one weight."""
    width, numel = whole.dtype.itemsize, math.prod(view.shape)
    start = 0 if whole.numel == numel else view.offset
    return Tensor(whole.dtype, view.shape, Slice(whole.source, start * width, numel * width))


def _match_shapes(slots: list[_Slot], weights: Mapping[str, View]) -> None:
    """An fp32 job has no masters to compare."""
    claims, names = defaultdict(list), defaultdict(list)
    for slot in slots:
        shapes = {view.shape for key, value in slot.state.items() if (view := as_view(value)) and view.shape}
        if len(shapes) == 1:
            claims[shapes.pop()].append(slot)
    for name, view in weights.items():
        names[view.shape].append(name)
    for shape, (slot, *rivals) in claims.items():
        if not rivals and len(names[shape]) == 1:
            slot.members = {name: weights[name] for name in names[shape]}


def _match_masters(slots: list[_Slot], weights: Mapping[str, View], flat: bool) -> None:
    """After each step the working weights are the masters, rounded."""
    candidates: list[tuple[Tensor, dict[str, View]]] = [(view.tensor(), {name: view}) for name, view in weights.items()]
    if flat:  # the weights are views of one storage for each group, in the order of its master
        by_storage: dict[Storage, dict[str, View]] = defaultdict(dict)
        for name, view in sorted(weights.items(), key=lambda item: item[1].offset):
            by_storage[view.storage][name] = view
        candidates = [
            (View(storage, next(iter(views.values())).dtype, 0, (storage.numel,), (1,)).tensor(), views)
            for storage, views in by_storage.items()
        ]
    dtypes = {tensor.dtype for tensor, _ in candidates}
    entries: list[_Entry] = [*candidates, *((cast(s.master, dtype), s) for s in slots if s.master for dtype in dtypes)]
    for alike in _narrow(_narrow([entries], lambda tensor: (tensor.dtype, tensor.shape), always=True), sample, True):
        for same in _narrow([alike], _checksum, always=False):
            owners = [owner for _, owner in same]
            if len(owners) == 2 and isinstance(owners[0], dict) and isinstance(owners[1], _Slot):
                owners[1].members = owners[0]
    # A master that matches nothing may be damaged, and must not pass for one that is merely ambiguous.
    run(CopyItem(slot.master.source, Sink()) for slot in slots if slot.master and not slot.members)


_Entry = tuple[Tensor, "_Slot | dict[str, View]"]


def _narrow(classes: Iterable[list[_Entry]], key: Callable[[Tensor], Hashable], always: bool) -> list[list[_Entry]]:
    """Split each class by `key`, keeping the parts that could still hold a pair. A pair is split only if `always`."""
    narrowed = []
    for entries in classes:
        parts = defaultdict(list)
        for entry in entries:
            parts[key(entry[0]) if always or len(entries) > 2 else None].append(entry)
        narrowed += [part for part in parts.values() if len(part) > 1]
    return narrowed


def _checksum(tensor: Tensor) -> int:
    summed = Summed(tensor.source)
    run([CopyItem(summed, Sink())])
    return summed.running.crc
