"""Pipeline parallelism: each layer has a file, and each stage has a model file without weights and its own optimizer.

Names are LAYER.NAME. The optimizer knows a tied layer as `tied_modules.KEY`, and each stage trains its own copy.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from shardwright.containers.inert import as_dict, as_int, dig
from shardwright.containers.pickled_tensors import as_view
from shardwright.containers.torch_reader import interpreting
from shardwright.layouts.contents import Contents, Parallel, Trained
from shardwright.layouts.files import Shards, missing_files, mixed, open_shard, require_ranks, unknown_layout
from shardwright.layouts.group import optimizer_files, read_shards, uses_zero
from shardwright.layouts.layer_numbers import TIED, Numbering, layer_of, within_layer
from shardwright.layouts.model_file import ModelFile
from shardwright.layouts.optimizer_files import OptimizerFile
from shardwright.layouts.plain import read_copied
from shardwright.layouts.state_dict import assemble
from shardwright.storage.places import Place
from shardwright.tensors import Shape
from shardwright.text import format_ranks

Stage = tuple[Shards, ModelFile]


def read_pipeline(
    stages: Sequence[Stage],
    layers: Mapping[int, Place],
    file_name: Callable[[int], str],
    prove: bool,
    outline: Callable[[Shards, ModelFile], Contents] | None = None,
) -> Contents:
    """One tensor-parallel rank of every stage. `outline` reads a universal checkpoint, which has no layer files."""
    shards, first = stages[0]
    for _, model in stages[1:]:
        if model.step != first.step:
            raise mixed(model.place, "step", model.step, first.step, first.place)
    module = _read_layers(layers)
    with interpreting(first.place):
        whole = first.with_module(module)
        whole.buffer_names = {name for _, model in stages for name in model.buffer_names}
        models = [_with_shapes(each, model, whole, file_name) for each, model in stages]
        if outline or uses_zero(models[0], bool(optimizer_files(shards, first))):
            parts = [
                outline(each, model) if outline else read_shards(each, prove=prove, model=model)
                for (each, _), model in zip(stages, models, strict=True)
            ]
        else:
            whole, parts = _without_zero(whole, models, prove)
        numbering = Numbering(parts, whole, set(layers))
        absent = sorted(set().union(*numbering.held) - set(layers))
        if not outline and (absent or not layers):
            raise missing_files(shards.folder, "layer file", [file_name(layer) for layer in absent or [0]])
        contents = _join(parts, whole, numbering, trust_values=outline is None)
    if numbering.unfiled and not outline:
        defect = missing_files(shards.folder, "layer file", [file_name(layer) for layer in numbering.unfiled])
        contents.defects.append(defect)
    if gaps := set(range(max(layers, default=0))) - {*layers, *numbering.inferred}:
        contents.trained.notes.append(
            f"No file is there for layer {format_ranks(gaps)}. A function has none, "
            "but a frozen layer whose file was lost would look the same."
        )
    if outline and not layers:
        contents.weights.missing += sorted(name for name in whole.buffer_names if name not in module)
        contents.trained.notes.append("ds_to_universal does not copy a pipeline's frozen weights, if it had any.")
    return contents


def _read_layers(layers: Mapping[int, Place]) -> dict[str, Any]:
    module: dict[str, Any] = {}
    for layer, place in sorted(layers.items()):
        with interpreting(place):
            module |= {f"{layer}.{name}": value for name, value in as_dict(open_shard(place).value).items()}
    return module


def _with_shapes(shards: Shards, model: ModelFile, whole: ModelFile, file_name: Callable[[int], str]) -> ModelFile:
    """At stage 0 a bf16 pipeline cuts its state as ZeRO-1 does, but lists its parameters only in the slice maps."""
    if model.state.get("param_shapes") or not dig(model.state, "optimizer", "param_slice_mappings"):
        return model
    groups: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for place in require_ranks(optimizer_files(shards, model), model.world_size, shards.folder, "optimizer"):
        with interpreting(place):
            for index, slices in enumerate(OptimizerFile(place).wrapper["param_slice_mappings"]):
                sizes = groups[index]
                for name, address in sorted(as_dict(slices).items(), key=lambda item: item[1].state["start"]):
                    sizes[name] += as_int(address.state["numel"])

    def shape(name: str, numel: int) -> Shape:
        """Flat where no file has it. That file is reported as missing."""
        if name in whole.views:
            return whole.views[name].shape
        alike = [view.shape for other, view in whole.views.items() if within_layer(other) == within_layer(name)]
        fitting = {each for each in alike if math.prod(each) == numel}
        if name.startswith(TIED) and not fitting:
            filed = set(map(layer_of, whole.module))
            raise missing_files(shards.folder, "layer file", [file_name(next(n for n in count() if n not in filed))])
        if name.startswith(TIED) and len(fitting) > 1:
            raise unknown_layout(shards.folder, f"a pipeline in which no layer file gives the shape of {name}")
        return fitting.pop() if fitting else (numel,)

    model = model.with_module({})
    model.state = model.state | {"param_shapes": [{n: shape(n, k) for n, k in g.items()} for g in groups.values()]}
    return model


def _without_zero(whole: ModelFile, models: Sequence[ModelFile], prove: bool) -> tuple[ModelFile, list[Contents]]:
    """No stage names its parameters. A layer that a later stage trains too is that stage's copy of a tied one."""
    whole, found = read_copied(whole, [model.state.get("optimizer") for model in models], prove, lambda _: True)
    parts, seen = [], set[str]()
    for model, trained in zip(models, found, strict=True):
        names = {name: f"{TIED}{name}" if name in seen else name for name in trained.masters}
        seen |= names.keys()
        trained = _renamed(trained, names)
        parts.append(Contents("plain", 0, model.world_size, model, assemble(model, 0, trained.masters, {}), trained))
    return whole, parts


def _renamed(trained: Trained, names: Mapping[str, str]) -> Trained:
    return replace(
        trained,
        masters={names[name]: master for name, master in trained.masters.items()},
        state={names[name]: state for name, state in trained.state.items()},
        groups=[replace(g, shapes={names[name]: shape for name, shape in g.shapes.items()}) for g in trained.groups],
    )


def _join(parts: Sequence[Contents], whole: ModelFile, numbering: Numbering, trust_values: bool) -> Contents:
    tied = numbering.tied_layers(trust_values)
    module, buffers, trained, saved_names = dict(whole.module), set(whole.buffer_names), Trained(), {}
    for stage, part in enumerate(parts):
        names = {name: name for name in part.trained.masters}
        for name in (*names, *part.model.buffer_names):
            layers = tied.get((stage, name.split(".")[1])) if name.startswith(TIED) else None
            if layers:
                owner, *aliases = (f"{layer}.{within_layer(name)}" for layer in layers)
                names[name], saved_names[owner] = owner, name
                module |= {alias: module[owner] for alias in aliases if as_view(module.get(owner))}
                buffers |= {owner, *aliases} if name in buffers else set()
        trained.add(_renamed(part.trained, names))
    if numbering.inferred:
        trained.notes.append(
            "DeepSpeed records no number for a tied layer that has a forward_fn. "
            f"It is named as the first without a file: layer {format_ranks(numbering.inferred)}."
        )
    model = whole.with_module(module)
    model.buffer_names = buffers
    first = parts[0]
    weights = assemble(model, first.stage, trained.masters, {})
    weights.tensors = dict(sorted(weights.tensors.items(), key=lambda item: layer_of(item[0]) or 0))
    return replace(
        first,
        model=model,
        weights=weights,
        trained=trained,
        defects=[defect for part in parts for defect in part.defects],
        kinds=(*first.kinds, "pipeline"),
        parallel=Parallel(pipeline=len(parts)),
        saved_names=saved_names,
    )
