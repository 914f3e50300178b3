"""The two ways out of a PEFT run: the adapter alone, or the base model with the adapter merged in."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardwright.checkpoint.conventions import is_checkpoint_folder
from shardwright.checkpoint.names import own_names, under_prefix
from shardwright.commands.export.embeddings import with_resized
from shardwright.commands.export.files import rewritten
from shardwright.commands.export.selection import Selection, with_base
from shardwright.commands.export.source import ExportSource
from shardwright.errors import MissingWeightsError, UnsupportedError, UsageError
from shardwright.huggingface import adapters, folder, merging
from shardwright.huggingface.adapters import PART, PREFIX, Adapter
from shardwright.huggingface.spellings import TASK_HEAD
from shardwright.huggingface.structure import with_task_head
from shardwright.runs.model_folders import read_model
from shardwright.serialization.safetensors import safetensors_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source, Tensor
from shardwright.text import abbreviate, pluralize

#: What was trained beside the adapters, once more, under the live names for `load_state_dict`.
OTHERS_FILE = "other_trained.safetensors"
# bitsandbytes adds these to the state dict, where exclude_frozen_parameters does not find them.
_QUANTIZATION = re.compile(r"\.(weight\.(absmax|quant_map|nested_\w+|quant_state\..*)|SCB|weight_format)$")


@dataclass(frozen=True)
class AdapterLayout:
    """Where a PEFT run's trained tensors go, as `PeftModel.from_pretrained` expects.

    Attributes:
        names: For each adapter, the name in its file of each of its tensors.
        others: Tensors that were trained outside every adapter.
        outside: Those among them that lie outside the PEFT model too.
    """

    adapters: Sequence[Adapter]
    names: Sequence[Mapping[str, str]]
    others: Sequence[str]
    outside: Sequence[str]


def select_adapters(
    selection: Selection, source: ExportSource, prefix: str | None, base: StoragePath | None
) -> tuple[Selection, AdapterLayout]:
    """Narrow a selection to what the base model cannot supply."""
    selection, trained = _trained_names(selection, source, prefix)
    selection, found = _read_adapters(selection, trained, source, base)
    selection, resized = with_resized(selection, source, found[0], base)
    wrapper = adapters.wrapper_of(selection.tensors)
    names = [adapters.saved_names(adapter, selection.tensors, trained) for adapter in found]
    own = {name for each in names for name in each}
    others = [
        name for name in adapters.beside_adapters(selection.tensors, trained, selection.buffers) if name not in own
    ]
    resized = [name for name in resized if not PART.fullmatch(name) and ".original_module." not in name]
    shared = {n: adapters.loaded_name(n.removeprefix(wrapper)) for n in (*others, *resized) if n.startswith(wrapper)}
    adapters.refuse_merged([*others, *resized], _merged_layers(selection, source))
    active = {adapter.name for adapter in found}
    lost = {name for name in selection.missing if (part := PART.fullmatch(name)) and part["adapter"] in active}
    narrowed = selection.only({*own, *others, *resized, *lost}.__contains__)
    outside = [name for name in (*others, *resized) if name not in shared]
    layout = AdapterLayout(found, [shared | each for each in names], others, outside)
    return replace(narrowed, partial=selection.partial, nameless_missing=False), layout


def adapter_files(
    selection: Selection, layout: AdapterLayout, base: str | None
) -> tuple[Selection, dict[str, Source], dict[str, Tensor]]:
    """The files, and the tensors of those at the top. As PEFT does, adapters other than "default" get a folder each."""
    tensors, files = selection.tensors, {}
    top: dict[str, Tensor] = {}
    for adapter, names in zip(layout.adapters, layout.names, strict=True):
        place = f"{adapter.name}/" if len(layout.adapters) > 1 and adapter.name != "default" else ""
        held = {saved: tensors[name] for name, saved in names.items() if name in tensors}
        files[f"{place}adapter_model.safetensors"] = safetensors_file(held)
        files[f"{place}{adapters.CONFIG}"] = rewritten(adapter.config_file(base), [adapter.file])
        top |= {} if place else held
    if others := {name: tensors[name] for name in layout.others if name in tensors}:
        files[OTHERS_FILE] = safetensors_file(others)
        selection = selection.noted(
            f"{OTHERS_FILE} has {pluralize(len(others), 'trained tensor')} outside the adapter: {abbreviate(others)}. "
            "Those inside the PEFT model are in the adapter's file too, where PEFT loads them."
        )
    outside = {name: tensors[name] for name in layout.outside if name in tensors}
    return selection, files | folder.wrapper_file(outside), top | outside


def copied_adapters(
    selection: Selection, source: ExportSource, base: str | None, convert: Callable[[Selection], Selection]
) -> tuple[Selection, dict[str, Source], dict[str, Tensor]]:
    """As `adapter_files`, for a folder that has its adapters as PEFT wrote them."""
    top, files = source.state.folder, {}
    selection = convert(replace(selection, nameless_missing=False))
    inner = (entry for entry in top.iterdir() if entry.is_dir() and not is_checkpoint_folder(entry.name))
    for place in [top, *(entry for entry in inner if (entry / adapters.CONFIG).is_file())]:
        start, held = "", selection.tensors
        if place != top:
            start, own = f"{place.name}/", read_model(place)
            held = convert(replace(selection, tensors=own, trained=set(own), outside={})).tensors
        files[f"{start}adapter_model.safetensors"] = safetensors_file(held)
        adapter = adapters.read_adapter("default", [place, place])
        files[start + adapters.CONFIG] = rewritten(adapter.config_file(base), [adapter.file])
    return selection, files | folder.wrapper_file(selection.outside), selection.tensors | selection.outside


def merge_lora(
    selection: Selection, source: ExportSource, base: StoragePath | None, config: Mapping[str, Any] | None
) -> tuple[Selection, dict[str, Any] | None]:
    """The merged model's selection, and its config."""
    if source.published and (source.state.folder / adapters.CONFIG).is_file():
        selection = selection.renamed(
            partial(adapters.live_name, adapter=adapters.read_adapter("default", source.around))
        )
    selection, found = _read_adapters(selection, set(selection.tensors), source, base)
    where = source.state.folder
    if len(found) > 1:
        cause = (
            f"holds the adapters {abbreviate([adapter.name for adapter in found])}, and does not say which were active"
        )
        raise UnsupportedError(cause, file=where, advice="Export them with --adapter, and merge them in PEFT.")
    merging.refuse_variants(found[0], _has_adapted_weights(selection))
    selection, _ = with_resized(selection, source, found[0], base)
    wrapper = adapters.wrapper_of(selection.tensors)
    selection = _without_merged(selection, source)
    if lost := [
        name for name in selection.missing if (part := PART.fullmatch(name)) and part["adapter"] == found[0].name
    ]:
        raise MissingWeightsError(f"lacks {abbreviate(lost)}, which were frozen and left out", file=where)
    # PEFT trains a copy of a new head, whose frozen original is in no base model.
    needed = [name for name in selection.missing if not (".original_module." in name and TASK_HEAD.search(name))]
    selection = replace(
        selection,
        tensors={name: each for name, each in selection.tensors.items() if not _QUANTIZATION.search(name)},
        missing=[name for name in needed if not _QUANTIZATION.search(name) and not PART.fullmatch(name)],
    ).renamed(lambda name: name.replace(wrapper + PREFIX, wrapper, 1))
    if base:
        selection = with_base(selection, source.state, base)
    elif selection.nameless_missing:
        advice = "Give --base the model that the run started from."
        raise MissingWeightsError("has the adapter but not the weights to merge it into", file=where, advice=advice)

    names = [
        merging.without_layers(name).removeprefix(wrapper) for name in selection.tensors if not PART.fullmatch(name)
    ]
    loader = (source.record and source.record.loader) or folder.stock_loader(config, names)
    merged = merging.merge(selection.tensors, found[0], config or {}, loader.ties, wrapper)
    owners = {tensor: name for name, tensor in reversed(merged.tensors.items())}
    selection = replace(
        selection,
        tensors=merged.tensors,
        tied={name: owners[tensor] for name, tensor in merged.tensors.items() if owners[tensor] != name},
        missing=[name for name in map(merging.without_layers, selection.missing) if name not in merged.tensors],
        trained={*map(merging.without_layers, selection.trained), *merged.changed},
    )
    if config is None:
        return selection, None
    inner = {name.removeprefix(wrapper): tensor for name, tensor in merged.tensors.items()}
    config = folder.resized(config, inner)
    if not (source.record and source.record.config):
        config = with_task_head(config, inner, found[0].config.get("task_type"))
    if base and source.record:  # the run may have quantized the base as it loaded it
        config.pop("quantization_config", None)
    if merged.untied:
        return selection.noted("The adapter parted the head from the embedding, so each is written."), folder.untied(
            config, inner
        )
    return selection, config


def _merged_layers(selection: Selection, source: ExportSource) -> set[str]:
    """The layers that were saved after `merge_adapter`, as the selection names them."""
    recorded = {source.own_name(layer) for layer in source.record.merged} if source.record else set()
    layers = {part["module"][:-1] for part in map(PART.fullmatch, selection.tensors) if part and recorded}
    return {layer for layer in layers if layer in recorded or any(each.endswith(f".{layer}") for each in recorded)}


def _without_merged(selection: Selection, source: ExportSource) -> Selection:
    """Leave out the factors that a saved weight has in it already. One that comes from the base model has not."""
    if any(map(_QUANTIZATION.search, selection.tensors)):
        return selection  # merging refuses these
    weights = (name for name in selection.tensors if not PART.fullmatch(name) and not name.endswith(".bias"))
    held = {name.partition(".base_layer.")[0] for name in weights}
    done = {layer for layer in _merged_layers(selection, source) if layer.partition(".base_layer")[0] in held}
    gone = {part[0] for part in map(PART.fullmatch, selection.tensors) if part and part["module"][:-1] in done}
    return replace(selection, tensors={name: each for name, each in selection.tensors.items() if name not in gone})


def _has_adapted_weights(selection: Selection) -> bool:
    """A tied head survives `exclude_frozen_parameters`, so one weight is no proof."""
    adapted = {part["module"] for part in map(PART.fullmatch, selection.tensors) if part and "lora_" in part["holder"]}
    return adapted <= {name.rpartition("base_layer.")[0] for name in selection.tensors}


def _read_adapters(
    selection: Selection, trained: set[str], source: ExportSource, base: StoragePath | None
) -> tuple[Selection, list[Adapter]]:
    around, recorded = [*source.around, *([base] if base else [])], source.record.adapters if source.record else {}
    names = adapters.adapter_names(name for name in selection.tensors if name in trained)
    if not names and not recorded and not adapters.is_peft_run(selection.tensors, around):
        raise UsageError("holds no PEFT adapter", file=around[0], advice="Export it without --adapter or --merge-lora.")
    if frozen := [name for name in adapters.adapter_names(selection.tensors) if name not in names]:
        selection = selection.noted(f"Left out what was not trained: the adapter {abbreviate(frozen)}.")
    found = [
        Adapter(name, json.loads(recorded[name]), around[0] / name / adapters.CONFIG)
        if name in recorded
        else adapters.read_adapter(name, around)
        for name in names or list(recorded)[:1] or ["default"]
    ]
    if len({adapter.file for adapter in found}) < len(found):
        cause = f"is the only config for the adapters {abbreviate(names)}"
        raise UnsupportedError(cause, file=found[0].file, advice="Save each one's in a folder of its name beside it.")
    if not names and found[0].method in adapters.METHODS:
        cause = f"holds no trained tensor of a {found[0].method} adapter"
        raise MissingWeightsError(cause, file=around[0], advice="Export to a .safetensors file for what there is.")
    return selection, found


def _trained_names(selection: Selection, source: ExportSource, prefix: str | None) -> tuple[Selection, set[str]]:
    """Stage 0 does not name what it trained. If the frozen weights were left out, it is all the rest."""
    if source.record and source.record.untrained is not None:
        return selection, selection.trained
    contents = source.state
    names, weights = under_prefix(own_names(contents), prefix), contents.weights
    listed = {name for group in contents.optimizer.groups for name in group.shapes} | set(contents.optimizer.masters)
    if contents.optimizer.numbered is None and listed:
        return selection, {own for name, own in names.items() if weights.tied.get(name, name) in listed}
    if not any(".base_layer." in name for name in selection.tensors) and not weights.frozen_saved:
        return selection, set(selection.tensors) - selection.buffers
    if contents.optimizer.state_problem:
        selection = selection.noted("The files do not say what was trained besides the adapter, so it may be left out.")
    return selection, {own for name, own in names.items() if name in listed or PART.fullmatch(name)}
