"""The stages of a new pipeline: which layers each has, and the order of its parameters in its optimizer's groups."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from shardwright.errors import UsageError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import Holding
from shardwright.formats.deepspeed.stages import SavedPipeline, key_of, layer_of, one_copy
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.serialization.pickled_tensors import as_number, as_view
from shardwright.text import format_ranks


class UnknownCutError(Exception):
    """The files do not prove what a new stage holds. The message says what they leave open."""


@dataclass(frozen=True)
class NewStage:
    """One stage.

    Attributes:
        layers: Those whose files it writes. `tied` has, by key, the ones among them that are a trained tied module.
        names: For each parameter that it trains, the saved one's name in the whole model.
        groups: Under its own names. `origins` has for each the saved group whose schedule it follows.
    """

    layers: Collection[int]
    tied: Mapping[str, Sequence[int]]
    names: Mapping[str, str]
    groups: Sequence[ParameterGroup]
    origins: Sequence[int]


def as_they_were(pipeline: SavedPipeline, groups: Sequence[ParameterGroup]) -> list[NewStage]:
    """`groups` are those of all stages, one after the other. A frozen layer's file does not depend on its stage."""
    stages, placed = [], set[int]()
    for stage, numbers in zip(pipeline.stages, _group_numbers(pipeline), strict=True):
        layers = {*stage.layers}.union(*stage.tied.values())
        holdings = {own: Holding(name) for own, name in stage.names.items()}
        stages.append(NewStage(layers, stage.tied, stage.names, [groups[n].held(holdings) for n in numbers], numbers))
        placed |= layers
    return [replace(stages[0], layers={*stages[0].layers} | pipeline.files.keys() - placed), *stages[1:]]


def cut_at(contents: ZeroContents, groups: Sequence[ParameterGroup], parts: Sequence[int]) -> list[NewStage]:
    """`parts` are the first layer of each stage, and then the number of layers."""
    pipeline, folder = contents.pipeline, contents.model.path.parent
    if parts[-1] < (least := fewest_layers(pipeline)):
        cause = f"has at least {least} layers, and --pipeline-parts ends at {parts[-1]}"
        raise UsageError(cause, file=folder, advice="End it with the number of layers, functions included.")
    _require_module_order(pipeline, groups)
    stages = [_stage(contents, groups, range(first, stop), parts[-1]) for first, stop in pairwise(parts)]
    if idle := [number for number, stage in enumerate(stages) if not stage.groups]:
        cause = f"has nothing to train in stage {format_ranks(idle)} of these --pipeline-parts, which ZeRO cannot run"
        raise UsageError(cause, file=folder, advice="Give the boundaries that the new job has in PipelineModule.parts.")
    return stages


def fewest_layers(pipeline: SavedPipeline) -> int:
    """The last stage may have a tied layer that comes after every file, if no other place is left for it."""
    filed, last = max(pipeline.files) + 1, len(pipeline.stages) - 1
    hidden = sum(not layers for layers in pipeline.stages[last].tied.values())
    return filed + max(hidden - len(pipeline.unfiled(last, filed)), 0)


def _group_numbers(pipeline: SavedPipeline) -> list[range]:
    ends = accumulate((len(stage.part.optimizer.groups) for stage in pipeline.stages), initial=0)
    return [range(first, stop) for first, stop in pairwise(ends)]


def _require_module_order(pipeline: SavedPipeline, groups: Sequence[ParameterGroup]) -> None:
    """`PipelineModule.parameters` gives the tied modules, and then the layers in order."""
    layers = [layer for stage in pipeline.stages for layer in sorted(stage.layers)]
    if layers != sorted(layers):
        raise UnknownCutError("its stages do not hold one run of layers each")
    for stage in as_they_were(pipeline, groups):
        for group in stage.groups:
            order = [-1 if (layer := layer_of(name)) is None else layer for name in group.shapes]
            if order != sorted(order):
                raise UnknownCutError("its script put the parameters in an order of its own")


def _stage(contents: ZeroContents, groups: Sequence[ParameterGroup], layers: range, total: int) -> NewStage:
    pipeline, names = contents.pipeline, dict[str, str]()
    tied = _tied_layers(pipeline, layers, total)
    for key in tied:
        names |= one_copy(contents, pipeline.users(key, layers, total), key)
    every = (name for stage in pipeline.stages for name in stage.names if not key_of(name))
    names |= {name: name for name in every if layer_of(name) in layers}
    wanted = set(names.values())
    numbers = [each for each in _group_numbers(pipeline) if any(not wanted.isdisjoint(groups[n].shapes) for n in each)]
    keys, holdings = [*tied], {own: Holding(name) for own, name in names.items()}

    def place(name: str) -> int:
        key = key_of(name)
        return keys.index(key) - len(keys) if key else layer_of(name) or 0

    new, origins = [], []
    for same in _matched(groups, numbers):
        if found := {n: part for n in same if (part := groups[n].held(holdings)).shapes}:
            new.append(_joined([*found.values()], sorted((n for g in found.values() for n in g.shapes), key=place)))
            origins.append(next(iter(found)))
    return NewStage(layers, tied, names, new, origins)


def _tied_layers(pipeline: SavedPipeline, layers: range, total: int) -> dict[str, list[int]]:
    """The tied modules that a stage with these layers builds, in that order, each with its layers that have files."""
    found: dict[str, list[int]] = {}
    first_use: dict[str, tuple[int, int]] = {}  # at the earliest, and at the latest
    for key in dict.fromkeys(key for stage in pipeline.stages for key in stage.tied):
        filed, maybe, certain = [], [], []
        for number, stage in enumerate(pipeline.stages):
            if key in stage.tied:
                unfiled = pipeline.unfiled(number, total)
                if not unfiled and not stage.tied[key]:
                    raise UnknownCutError(f"no layer is left that could be stage {number}'s tied module {key!r}")
                filed += [layer for layer in stage.tied[key] if layer in layers]
                maybe += [layer for layer in unfiled if layer in layers]
                if not stage.tied[key] and all(layer in layers for layer in unfiled):
                    certain.append(unfiled[-1])
        if filed or certain:
            found[key], first_use[key] = sorted(filed), (min(filed + maybe), min(filed + certain))
        elif maybe:
            raise UnknownCutError(
                f"layer {format_ranks(set(maybe))} has no file, and may be a function or the tied module {key!r}"
            )
    keys = sorted(found, key=lambda key: first_use[key][::-1])
    for one, other in pairwise(keys):
        if first_use[one][1] > first_use[other][0]:
            raise UnknownCutError(f"a stage would have the tied modules {one!r} and {other!r}, in an unknown order")
    return {key: found[key] for key in keys}


def _matched(groups: Sequence[ParameterGroup], stages: Sequence[range]) -> list[list[int]]:
    """The groups of several stages that the script made alike. DeepSpeed drops those that were empty on a stage."""
    fullest = [_kind(groups[number]) for number in max(stages, key=len, default=())]
    matched: list[list[int]] = [[] for _ in fullest]
    for numbers in stages:
        kinds = [_kind(groups[number]) for number in numbers]
        earliest, latest = _places(kinds, fullest), _places(kinds[::-1], fullest[::-1])
        if len(earliest) < len(kinds) or earliest != [len(fullest) - 1 - at for at in reversed(latest)]:
            raise UnknownCutError("its stages have different optimizer groups, which a new stage would have to join")
        for number, at in zip(numbers, earliest, strict=True):
            matched[at].append(number)
    return matched


def _places(wanted: Sequence[Any], among: Sequence[Any]) -> list[int]:
    """Where each comes first, after the one before it. Too few if they do not all come."""
    left = iter(enumerate(among))
    found = (next((at for at, each in left if each == kind), None) for kind in wanted)
    return [at for at in found if at is not None]


def _kind(group: ParameterGroup) -> list[Any]:
    plain = [
        {key: as_number(value) if as_view(value) else value for key, value in each.items() if key != "param_names"}
        for each in (group.settings, group.scalars)
    ]
    return [*plain, {key: {tensor.dtype for tensor in named.values()} for key, named in group.tensors.items()}]


def _joined(parts: Sequence[ParameterGroup], names: Sequence[str]) -> ParameterGroup:
    shapes = {name: shape for part in parts for name, shape in part.shapes.items()}
    tensors = {key: {n: t for part in parts for n, t in part.tensors[key].items()} for key in parts[0].tensors}
    settings = {key: value for key, value in parts[0].settings.items() if key != "param_names"}
    return ParameterGroup({name: shapes[name] for name in names}, tensors, settings, parts[0].scalars)
