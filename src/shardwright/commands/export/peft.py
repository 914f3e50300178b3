"""The two ways out of a PEFT run: the adapter alone, or the base model with the adapter merged in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.checkpoint.names import own_names, under_prefix
from shardwright.checkpoint.state import CheckpointState
from shardwright.commands.export.selection import Selection, with_base
from shardwright.errors import MissingWeightsError, UnsupportedError, UsageError
from shardwright.huggingface import adapters, merging
from shardwright.huggingface.adapters import PART, PREFIX, Adapter
from shardwright.serialization.safetensors import safetensors_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.sources import Raw

OTHERS_FILE = "other_trained.safetensors"
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")  # these move in a frozen module too
# bitsandbytes adds these to the state dict, where exclude_frozen_parameters does not find them.
_QUANTIZATION = re.compile(r"\.(weight\.(absmax|quant_map|nested_\w+|quant_state\..*)|SCB|weight_format)$")


@dataclass(frozen=True)
class AdapterLayout:
    """Where a PEFT run's trained tensors go, as `PeftModel.from_pretrained` expects.

    Attributes:
        names: For each adapter, the name in its file of each of its tensors.
        others: Tensors that were trained outside every adapter.
    """

    adapters: Sequence[Adapter]
    names: Sequence[Mapping[str, str]]
    others: Sequence[str]


def select_adapters(
    selection: Selection, contents: CheckpointState, prefix: str | None, around: Sequence[StoragePath]
) -> tuple[Selection, AdapterLayout]:
    """Narrow a selection to what was trained."""
    selection, trained = _trained_names(selection, contents, prefix)
    selection, found = _read_adapters(selection, trained, around)
    names = [adapters.saved_names(adapter, selection.tensors, trained) for adapter in found]
    own = {name for each in names for name in each}
    modules = {name.rpartition(".")[0] for name in trained}
    others = [
        name
        for name in selection.tensors
        if name not in own and not PART.fullmatch(name) and ".original_module." not in name
        if name in trained
        or name.endswith(_STATISTICS)
        or (name in selection.buffers and name.rpartition(".")[0] in modules)
    ]
    active = {adapter.name for adapter in found}
    lost = {name for name in selection.missing if (part := PART.fullmatch(name)) and part["adapter"] in active}
    narrowed = selection.only({*own, *others, *lost}.__contains__)
    return replace(narrowed, partial=selection.partial, nameless_missing=False), AdapterLayout(found, names, others)


def adapter_files(selection: Selection, layout: AdapterLayout, base: str | None) -> tuple[Selection, dict[str, Source]]:
    """As PEFT does, several adapters get a folder each, but for the one named "default"."""
    tensors, files = selection.tensors, {}
    for adapter, names in zip(layout.adapters, layout.names, strict=True):
        folder = f"{adapter.name}/" if len(layout.adapters) > 1 and adapter.name != "default" else ""
        held = {saved: tensors[name] for name, saved in names.items() if name in tensors}
        files[f"{folder}adapter_model.safetensors"] = safetensors_file(held)
        files[f"{folder}{adapters.CONFIG}"] = Raw(adapter.config_file(base))
    if others := {name: tensors[name] for name in layout.others if name in tensors}:
        files[OTHERS_FILE] = safetensors_file(others)
        selection = selection.noted(
            f"{OTHERS_FILE} has {pluralize(len(others), 'trained tensor')} outside the adapter: {abbreviate(others)}. "
            "PEFT does not load it: pass it to load_state_dict with strict=False."
        )
    return selection, files


def merge_lora(
    selection: Selection,
    contents: CheckpointState,
    around: Sequence[StoragePath],
    base: StoragePath | None,
    config: Mapping[str, Any] | None,
) -> tuple[Selection, dict[str, Any]]:
    """The merged model's selection, and what must change in its config."""
    selection, found = _read_adapters(selection, set(selection.tensors), around)
    if len(found) > 1:
        cause = (
            f"holds the adapters {abbreviate([adapter.name for adapter in found])}, and does not say which were active"
        )
        raise UnsupportedError(cause, file=around[0], advice="Export them with --adapter, and merge them in PEFT.")
    merging.refuse_variants(found[0], any(name.endswith(".base_layer.weight") for name in selection.tensors))
    wrapper = adapters.wrapper_of(selection.tensors)
    plain = {name: each for name, each in selection.tensors.items() if not _QUANTIZATION.search(name)}
    selection = replace(selection, tensors=plain).renamed(lambda name: name.replace(wrapper + PREFIX, wrapper, 1))
    if base:
        selection = with_base(selection, contents, base)
    elif selection.nameless_missing:
        advice = "Give --base the model that the run started from."
        raise MissingWeightsError("has the adapter but not the weights to merge it into", file=around[0], advice=advice)

    merged = merging.merge(selection.tensors, found[0], config, wrapper)
    owners = {tensor: name for name, tensor in reversed(merged.tensors.items())}
    selection = replace(
        selection.noted(*merged.notes),
        tensors=merged.tensors,
        tied={name: owners[tensor] for name, tensor in merged.tensors.items() if owners[tensor] != name},
        missing=[name for name in map(merging.without_layers, selection.missing) if name not in merged.tensors],
    )
    if merged.untied:
        note = "modules_to_save parted the head from the embedding: tie_word_embeddings is now false."
        return selection.noted(note), {"tie_word_embeddings": False}
    return selection, {}


def _read_adapters(
    selection: Selection, trained: set[str], around: Sequence[StoragePath]
) -> tuple[Selection, list[Adapter]]:
    names = adapters.adapter_names(name for name in selection.tensors if name in trained)
    if not names and not adapters.is_peft_run(selection.tensors, around):
        raise UsageError("holds no PEFT adapter", file=around[0], advice="Export it without --adapter or --merge-lora.")
    if frozen := [name for name in adapters.adapter_names(selection.tensors) if name not in names]:
        selection = selection.noted(f"Left out what was not trained: the adapter {abbreviate(frozen)}.")
    found = [adapters.read_adapter(name, around) for name in names or ["default"]]
    if len({adapter.file for adapter in found}) < len(found):
        cause = f"is the only config for the adapters {abbreviate(names)}"
        raise UnsupportedError(cause, file=found[0].file, advice="Save each one's in a folder of its name beside it.")
    if not names and found[0].method in adapters.METHODS:
        cause = f"holds no trained tensor of a {found[0].method} adapter"
        raise MissingWeightsError(cause, file=around[0], advice="Export to a .safetensors file for what there is.")
    return selection, found


def _trained_names(selection: Selection, contents: CheckpointState, prefix: str | None) -> tuple[Selection, set[str]]:
    """Stage 0 does not name what it trained. If the frozen weights were left out, it is all the rest."""
    names, weights = under_prefix(own_names(contents), prefix), contents.weights
    listed = {name for group in contents.optimizer.groups for name in group.shapes} | set(contents.optimizer.masters)
    if contents.optimizer.numbered is None and listed:
        return selection, {own for name, own in names.items() if weights.tied.get(name, name) in listed}
    if not any(".base_layer." in name for name in selection.tensors) and not weights.frozen_saved:
        return selection, set(selection.tensors) - selection.buffers
    if contents.optimizer.state_problem:
        selection = selection.noted("The files do not say what was trained besides the adapter, so it may be left out.")
    return selection, {own for name, own in names.items() if name in listed or PART.fullmatch(name)}
