"""The optimizer groups that a job with experts has at another degree.

DeepSpeed moves each group's experts into groups of their own, and limits those to a size that counts one rank's
experts. So the number of groups depends on the degree. Names here are those of the ranks that hold the first share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from shardwright.formats.deepspeed.expert_layers import ExpertLayers
from shardwright.formats.deepspeed.holdings import Holdings
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.serialization.pickled_tensors import as_number

#: The default `max_group_size` of `split_params_into_different_moe_groups_for_optimizer`, in elements.
MAX_GROUP_SIZE = 178_956_971
#: A group, and the number of the saved one whose schedule it follows.
Numbered = tuple[int, ParameterGroup]


class UnknownGroupingError(Exception):
    """The files do not show how the script would group the parameters. The message says what is unusual."""


def share_of(group: ParameterGroup, layers: ExpertLayers, share: int) -> Holdings:
    """What the holders of a share have of a group of whole tensors."""
    return dict(filter(None, (layers.holding(name, share) for name in group.shapes)))


def is_of_experts(group: ParameterGroup, layers: ExpertLayers) -> bool:
    return bool(group.shapes) and all(map(layers.of, group.shapes))


def only(group: ParameterGroup, names: Sequence[str]) -> ParameterGroup:
    """In the order of `names`."""
    tensors = {key: {n: named[n] for n in names if n in named} for key, named in group.tensors.items()}
    return replace(group, shapes={name: group.shapes[name] for name in names}, tensors=tensors)


def united(first: ParameterGroup, second: ParameterGroup) -> ParameterGroup:
    tensors = {key: first.tensors.get(key, {}) | second.tensors.get(key, {}) for key in first.tensors | second.tensors}
    return replace(first, shapes=first.shapes | second.shapes, tensors=tensors)


def same_settings(first: ParameterGroup, second: ParameterGroup) -> bool:
    """Apart from what marks a group of experts."""

    def plain(group: ParameterGroup) -> dict[str, object]:
        entries = (group.settings | group.scalars).items()
        return {key: repr(as_number(value) or value) for key, value in entries if key not in ("name", "moe")}

    return plain(first) == plain(second)


def cut_by_size(sizes: Mapping[str, int], limit: float) -> list[list[str]]:
    """As DeepSpeed does: a parameter that would take a group past the limit begins the next."""
    groups: list[list[str]] = []
    room = -1.0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def _sizes(group: ParameterGroup, layers: ExpertLayers) -> dict[str, int]:
    return {name: math.prod(h.shape(group.shapes[h.name])) for name, h in share_of(group, layers, 0).items()}


def size_limit(groups: Sequence[ParameterGroup], layers: ExpertLayers) -> float:
    """A script whose groups are larger than DeepSpeed's limit has none."""
    sizes = [_sizes(group, layers) for group in groups if is_of_experts(group, layers)]
    return math.inf if any(cut_by_size(each, MAX_GROUP_SIZE)[1:] for each in sizes) else MAX_GROUP_SIZE


def rejoined(groups: Sequence[ParameterGroup], layers: ExpertLayers, limit: float) -> list[Numbered]:
    """With the groups that only the size limit parted as one again."""
    found: list[Numbered] = []
    for number, group in enumerate(groups):
        pair = groups[max(number - 1, 0) : number + 1]
        if number and all(is_of_experts(each, layers) for each in pair) and same_settings(*pair):
            before, own = (_sizes(each, layers) for each in pair)
            if cut_by_size(before | own, limit) == [[*before], [*own]]:
                found[-1] = found[-1][0], united(found[-1][1], group)
                continue
        found.append((number, group))
    return found


def in_model_order(group: ParameterGroup, old: ExpertLayers) -> ParameterGroup:
    """With each layer's numbered experts in turn, so that any rank's are in the order in which its script lists them.

    That takes a group in which the saved ranks had all of their experts of a layer, one after the other.
    """
    names: list[str] = []
    for layer, run in groupby(share_of(group, old, 0), old.of):
        own = list(run)
        if layer is None or layer.stacked:
            names += own
            continue
        inside = list(dict.fromkeys(layer.number(name)[1] for name in own))
        every = [f"{layer.prefix}{expert}.{name}" for expert in range(layer.experts) for name in inside]
        if own != every[: layer.per_share * len(inside)]:
            raise UnknownGroupingError(f"the script parted or reordered the experts of {layer.prefix.rstrip('.')}")
        names += every
    return only(group, names)


def apart(groups: Sequence[Numbered], layers: ExpertLayers) -> list[Numbered]:
    """With the experts that share a group with other parameters in groups of their own, after the rest."""
    dense, experts = [], []
    for number, group in groups:
        own = [name for name in group.shapes if layers.of(name)]
        if not own or group.settings.get("moe") or not group.settings.keys() - {"step"}:
            dense.append((number, group))
            continue
        if rest := [name for name in group.shapes if not layers.of(name)]:
            dense.append((number, only(group, rest)))
        experts.append((number, replace(only(group, own), settings=group.settings | {"moe": True})))
    return [*dense, *experts]


def limited(groups: Sequence[Numbered], layers: ExpertLayers, limit: float) -> list[Numbered]:
    """With the groups of experts cut by size. Each has the whole tensors of all shares."""
    found = []
    for number, group in groups:
        if not group.settings.get("moe", is_of_experts(group, layers) and "lr" not in group.settings):
            found.append((number, group))
            continue
        shares = [share_of(group, layers, share) for share in range(layers.degree)]
        for names in cut_by_size(_sizes(group, layers), limit):
            whole = dict.fromkeys(share[name].name for share in shares for name in names)
            found.append((number, only(group, list(whole))))
    return found


def labelled(group: ParameterGroup, degree: int) -> ParameterGroup:
    """ZeRO finds the ranks that hold a group's experts by its name."""
    return (
        replace(group, settings=group.settings | {"name": f"ep_size_{degree}"}) if group.settings.get("moe") else group
    )
