"""The two ways out of a PEFT run: the adapter alone, or the base model with the adapter merged in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.checkpoint.names import own_names, under_prefix
from shardwright.checkpoint.state import ZeroState
from shardwright.commands.export.files import as_sources
from shardwright.commands.export.selection import Selection, add_base
from shardwright.errors import MissingWeightsError, UnsupportedError, UsageError
from shardwright.huggingface import adapters, merging
from shardwright.huggingface.adapters import PART, PREFIX, Adapter
from shardwright.huggingface.files import tokenizer_files
from shardwright.serialization.safetensors import safetensors_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.sources import Raw

OTHERS_FILE = "other_trained.safetensors"
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")  # these move in a frozen module too
# bitsandbytes adds these to the state dict, where exclude_frozen_parameters does not find them.
_QUANTIZATION = re.compile(r"\.(weight\.(absmax|quant_map|nested_\w+|quant_state\..*)|SCB|weight_format)$")


class AdapterExport:
    """Narrows a selection to what was trained, and then lays that out as `PeftModel.from_pretrained` expects."""

    def __init__(
        self, selection: Selection, contents: ZeroState, prefix: str | None, around: Sequence[StoragePath]
    ) -> None:
        self._selection, self._around = selection, around
        trained = _trained_names(selection, contents, prefix)
        self._adapters = _read_adapters(selection, trained, around)
        self._names = [adapters.saved_names(adapter, selection.tensors, trained) for adapter in self._adapters]
        own = {name for names in self._names for name in names}
        modules = {name.rpartition(".")[0] for name in trained}
        self._others = [
            name
            for name in selection.tensors
            if name not in own and not PART.fullmatch(name) and ".original_module." not in name
            if name in trained
            or name.endswith(_STATISTICS)
            or (name in selection.buffers and name.rpartition(".")[0] in modules)
        ]
        active = {adapter.name for adapter in self._adapters}
        lost = {name for name in selection.missing if (part := PART.fullmatch(name)) and part["adapter"] in active}
        wanted = {*own, *self._others, *lost}
        partial = selection.partial
        selection.keep(wanted.__contains__)
        selection.partial, selection.nameless_missing = partial, False

    def files(self, base: str | None) -> dict[str, Source]:
        """As PEFT does, several adapters get a folder each, but for the one named "default"."""
        tensors, files = self._selection.tensors, {}
        for adapter, names in zip(self._adapters, self._names, strict=True):
            folder = f"{adapter.name}/" if len(self._adapters) > 1 and adapter.name != "default" else ""
            held = {saved: tensors[name] for name, saved in names.items() if name in tensors}
            files[f"{folder}adapter_model.safetensors"] = safetensors_file(held)
            files[f"{folder}{adapters.CONFIG}"] = Raw(adapter.config_file(base))
        if others := {name: tensors[name] for name in self._others if name in tensors}:
            files[OTHERS_FILE] = safetensors_file(others)
            self._selection.notes.append(
                f"{OTHERS_FILE} has {pluralize(len(others), 'trained tensor')} outside the adapter: "
                f"{abbreviate(others)}. "
                "PEFT does not load it: pass it to load_state_dict with strict=False."
            )
        return files | as_sources(tokenizer_files(self._around))


def merge_lora(
    selection: Selection,
    contents: ZeroState,
    around: Sequence[StoragePath],
    base: StoragePath | None,
    config: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Turn the selection into the merged model's. The result is what must change in its config."""
    found = _read_adapters(selection, set(selection.tensors), around)
    if len(found) > 1:
        cause = (
            f"holds the adapters {abbreviate([adapter.name for adapter in found])}, and does not say which were active"
        )
        raise UnsupportedError(cause, file=around[0], advice="Export them with --adapter, and merge them in PEFT.")
    merging.refuse_variants(found[0], any(name.endswith(".base_layer.weight") for name in selection.tensors))
    wrapper = adapters.wrapper_of(selection.tensors)
    selection.tensors = {name: each for name, each in selection.tensors.items() if not _QUANTIZATION.search(name)}
    selection.rename(lambda name: name.replace(wrapper + PREFIX, wrapper, 1))
    if base:
        add_base(selection, contents, base)
    elif selection.nameless_missing:
        advice = "Give --base the model that the run started from."
        raise MissingWeightsError("has the adapter but not the weights to merge it into", file=around[0], advice=advice)

    merged = merging.merge(selection.tensors, found[0], config, wrapper)
    owners = {tensor: name for name, tensor in reversed(merged.tensors.items())}
    selection.tensors = merged.tensors
    selection.tied = {name: owners[tensor] for name, tensor in merged.tensors.items() if owners[tensor] != name}
    selection.missing = [name for name in map(merging.without_layers, selection.missing) if name not in merged.tensors]
    selection.notes += merged.notes
    if merged.untied:
        selection.notes.append("modules_to_save parted the head from the embedding: tie_word_embeddings is now false.")
    return {"tie_word_embeddings": False} if merged.untied else {}


def _read_adapters(selection: Selection, trained: set[str], around: Sequence[StoragePath]) -> list[Adapter]:
    names = adapters.adapter_names(name for name in selection.tensors if name in trained)
    if not names and not adapters.is_peft_run(selection.tensors, around):
        raise UsageError("holds no PEFT adapter", file=around[0], advice="Export it without --adapter or --merge-lora.")
    if frozen := [name for name in adapters.adapter_names(selection.tensors) if name not in names]:
        selection.notes.append(f"Left out what was not trained: the adapter {abbreviate(frozen)}.")
    found = [adapters.read_adapter(name, around) for name in names or ["default"]]
    if len({str(adapter.file) for adapter in found}) < len(found):
        cause = f"is the only config for the adapters {abbreviate(names)}"
        raise UnsupportedError(cause, file=found[0].file, advice="Save each one's in a folder of its name beside it.")
    if not names and found[0].method in adapters.METHODS:
        cause = f"holds no trained tensor of a {found[0].method} adapter"
        raise MissingWeightsError(cause, file=around[0], advice="Export to a .safetensors file for what there is.")
    return found


def _trained_names(selection: Selection, contents: ZeroState, prefix: str | None) -> set[str]:
    """Stage 0 does not name what it trained. If the frozen weights were left out, it is all the rest."""
    names, weights = under_prefix(own_names(contents), prefix), contents.weights
    listed = {name for group in contents.optimizer.groups for name in group.shapes} | set(contents.optimizer.masters)
    if contents.layout != "plain" and listed:
        return {own for name, own in names.items() if weights.tied.get(name, name) in listed}
    if not any(".base_layer." in name for name in selection.tensors) and not weights.frozen_saved:
        return set(selection.tensors) - selection.buffers
    if contents.optimizer.state_problem:
        selection.notes.append("The files do not say what was trained besides the adapter, so it may be left out.")
    return {own for name, own in names.items() if name in listed or PART.fullmatch(name)}
