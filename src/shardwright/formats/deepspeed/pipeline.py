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

from shardwright.checkpoint.degrees import Parallel
from shardwright.checkpoint.schedules import end_to_end
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import Shards, missing_files, mixed, open_shard, require_ranks, unknown_layout
from shardwright.formats.deepspeed.group import optimizer_files, read_shards, uses_zero
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.formats.deepspeed.optimizer_files import OptimizerFile
from shardwright.formats.deepspeed.plain import read_copied
from shardwright.formats.deepspeed.stages import TIED, SavedPipeline, SavedStage, free_number, layer_of, within_layer
from shardwright.formats.deepspeed.state_dict import assemble
from shardwright.serialization.inert import as_dict, as_int, dig
from shardwright.serialization.pickled_tensors import as_view
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape
from shardwright.text import format_ranks
from shardwright.transfer.samples import rounds_to

Stage = tuple[Shards, ModelFile]


def read_pipeline(
    stages: Sequence[Stage],
    layers: Mapping[int, StoragePath],
    file_name: Callable[[int], str],
    match_by_value: bool,
    outline: Callable[[Shards, ModelFile], ZeroContents] | None = None,
) -> ZeroContents:
    """One tensor-parallel rank of every stage. `outline` reads a universal checkpoint, which has no layer files."""
    shards, first = stages[0]
    for _, model in stages[1:]:
        if model.step != first.step:
            raise mixed(model.path, "step", model.step, first.step, first.path)
    files = _read_layers(layers)
    module = {f"{layer}.{name}": value for layer, saved in files.items() for name, value in as_dict(saved).items()}
    with interpreting(first.path):
        whole = first.with_module(module)
        whole.buffer_names = {name for _, model in stages for name in model.buffer_names}
        models = [_with_shapes(each, model, whole, file_name) for each, model in stages]
        if outline or uses_zero(models[0], bool(optimizer_files(shards, first))):
            parts = [
                outline(each, model) if outline else read_shards(each, match_by_value=match_by_value, model=model)
                for (each, _), model in zip(stages, models, strict=True)
            ]
        else:
            whole, parts = _without_zero(whole, models, match_by_value)
        numbering = Numbering(parts, whole, set(layers))
        absent = sorted(set().union(*numbering.held) - set(layers))
        if not outline and (absent or not layers):
            raise missing_files(shards.folder, "layer file", [file_name(layer) for layer in absent or [0]])
        contents = _join(parts, whole, files, numbering, trust_values=outline is None)
    if numbering.unfiled and not outline:
        defect = missing_files(shards.folder, "layer file", [file_name(layer) for layer in numbering.unfiled])
        contents.defects.append(defect)
    if gaps := set(range(max(layers, default=0))) - {*layers, *numbering.inferred}:
        contents.optimizer.notes.append(
            f"No file is there for layer {format_ranks(gaps)}. A function has none, "
            "but a frozen layer whose file was lost would look the same."
        )
    if outline and not layers:
        contents.weights.missing += sorted(name for name in whole.buffer_names if name not in module)
        contents.optimizer.notes.append("ds_to_universal does not copy a pipeline's frozen weights, if it had any.")
    return contents


def _read_layers(layers: Mapping[int, StoragePath]) -> dict[int, Any]:
    """Each layer's state dict, as pickled."""
    files: dict[int, Any] = {}
    opened = opening_ahead(open_shard, (layers[layer] for layer in sorted(layers)))
    for layer, path in sorted(layers.items()):
        with interpreting(path):
            files[layer] = opened(path).value
            as_dict(files[layer])
    return files


def _with_shapes(shards: Shards, model: ModelFile, whole: ModelFile, file_name: Callable[[int], str]) -> ModelFile:
    """At stage 0 a bf16 pipeline cuts its state as ZeRO-1 does, but lists its parameters only in the slice maps."""
    if model.state.get("param_shapes") or not dig(model.state, "optimizer", "param_slice_mappings"):
        return model
    groups: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for path in require_ranks(optimizer_files(shards, model), model.world_size, shards.folder, "optimizer"):
        with interpreting(path):
            for index, slices in enumerate(OptimizerFile(path).wrapper["param_slice_mappings"]):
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


def _without_zero(
    whole: ModelFile, models: Sequence[ModelFile], match_by_value: bool
) -> tuple[ModelFile, list[ZeroContents]]:
    """No stage names its parameters. A layer that a later stage trains too is that stage's copy of a tied one."""
    whole, found = read_copied(
        whole, [model.state.get("optimizer") for model in models], match_by_value, lambda _: True
    )
    parts, seen = [], set[str]()
    for model, trained in zip(models, found, strict=True):
        names = {name: f"{TIED}{name}" if name in seen else name for name in trained.masters}
        seen |= names.keys()
        trained = _renamed(trained, names)
        parts.append(
            ZeroContents("plain", 0, model.world_size, model, assemble(model, 0, trained.masters, {}), trained)
        )
    return whole, parts


def _renamed(trained: ZeroOptimizerState, names: Mapping[str, str]) -> ZeroOptimizerState:
    return replace(
        trained,
        masters={names[name]: master for name, master in trained.masters.items()},
        state={names[name]: state for name, state in trained.state.items()},
        groups=[replace(g, shapes={names[name]: shape for name, shape in g.shapes.items()}) for g in trained.groups],
    )


def _join(
    parts: Sequence[ZeroContents], whole: ModelFile, files: Mapping[int, Any], numbering: Numbering, trust_values: bool
) -> ZeroContents:
    """The optimizer has the groups of one stage after those of another, and so has the scheduler."""
    tied, stages = numbering.tied_layers(trust_values), []
    module, buffers, trained, saved_names = dict(whole.module), set(whole.buffer_names), ZeroOptimizerState(), {}
    for stage, part in enumerate(parts):
        names = {name: name for name in part.optimizer.masters}
        for name in (*names, *part.model.buffer_names):
            layers = tied.get((stage, name.split(".")[1])) if name.startswith(TIED) else None
            if layers:
                owner, *aliases = (f"{layer}.{within_layer(name)}" for layer in layers)
                names[name], saved_names[owner] = owner, name
                module |= {alias: module[owner] for alias in aliases if as_view(module.get(owner))}
                buffers |= {owner, *aliases} if name in buffers else set()
        trained.add(_renamed(part.optimizer, names))
        filed = {key: [n for n in layers if n in files] for (holder, key), layers in tied.items() if holder == stage}
        own = {name: names[name] for name in part.optimizer.masters}
        stages.append(SavedStage(part, own, numbering.held[stage], filed))
    if numbering.inferred:
        trained.notes.append(
            "DeepSpeed records no number for a tied layer that has a forward_fn. "
            f"It is named as the first without a file: layer {format_ranks(numbering.inferred)}."
        )
    model = whole.with_module(module)
    model.buffer_names = buffers
    schedulers = [(part.model.state.get("lr_scheduler"), len(part.optimizer.groups)) for part in parts]
    model.state = model.state | {"lr_scheduler": end_to_end(schedulers)}
    first = parts[0]
    weights = assemble(model, first.stage, trained.masters, {})
    weights.tensors = dict(sorted(weights.tensors.items(), key=lambda item: layer_of(item[0]) or 0))
    return replace(
        first,
        model=model,
        weights=weights,
        optimizer=trained,
        defects=[defect for part in parts for defect in part.defects],
        kinds=(*first.kinds, "pipeline"),
        parallel=Parallel(pipeline=len(parts)),
        saved_names=saved_names,
        pipeline=SavedPipeline(stages, files),
    )


class Numbering:
    """Finds the layer numbers of each stage's tied modules.

    Attributes:
        held: For each stage, the layers that its model file names.
        inferred: Numbers given to tied layers that have no file. DeepSpeed writes none for one with a `forward_fn`.
        unfiled: Of those, the ones whose module has no file on any stage.
    """

    def __init__(self, parts: Sequence[ZeroContents], whole: ModelFile, filed: set[int]) -> None:
        self._parts, self._whole, self._filed = parts, whole, filed
        self.held: list[set[int]] = []
        for part in parts:
            listed = [name for each in part.model.state.get("param_shapes") or () for name in shapes_of(each)]
            names = (*listed, *part.optimizer.masters, *part.model.buffer_names)
            self.held.append({layer for layer in map(layer_of, names) if layer is not None})
        self.inferred: list[int] = []
        self.unfiled: list[int] = []

    def tied_layers(self, trust_values: bool) -> dict[tuple[int, str], list[int]]:
        """By stage and key."""
        modules: dict[tuple[int, str], list[str]] = defaultdict(list)
        for stage, part in enumerate(self._parts):
            for name in part.optimizer.masters:
                if name.startswith(TIED):
                    modules[stage, name.split(".")[1]].append(name)
        found: dict[tuple[int, str], list[int]] = {module: [] for module in modules}
        for layer in sorted(self._filed.difference(*self.held)):
            fitting = [module for module, names in modules.items() if self._fits(layer, module[0], names, trust_values)]
            if fitting:
                found[min(fitting, key=lambda module: len(found[module]))].append(layer)
        has_file = {key for (_, key), layers in found.items() if layers}
        for (stage, key), layers in found.items():
            if not layers:
                layers.append(free_number(self.held, {*self._filed, *self.inferred}, stage))
                self.inferred += layers
                if key not in has_file and self._parts[stage].layout != "plain":
                    self.unfiled += layers
                    has_file.add(key)
        return found

    def _fits(self, layer: int, stage: int, names: Sequence[str], trust_values: bool) -> bool:
        earlier, later = set().union(*self.held[:stage]), set().union(*self.held[stage + 1 :])
        if not max(earlier, default=-1) < layer < min(later, default=layer + 1):
            return False
        for name in names:
            view, master = (
                self._whole.views.get(f"{layer}.{within_layer(name)}"),
                self._parts[stage].optimizer.masters[name],
            )
            if view is None or view.shape != master.shape or (trust_values and not rounds_to(master, view.tensor())):
                return False
        return True
