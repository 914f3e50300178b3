"""Frozen embeddings that a PEFT run resized. The base model lacks their new rows, so the output must have them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwright.commands.export.selection import Selection
from shardwright.commands.export.source import ExportSource
from shardwright.errors import MissingWeightsError
from shardwright.huggingface import adapters
from shardwright.huggingface.adapters import PART, PREFIX, Adapter
from shardwright.huggingface.architectures import architecture_of
from shardwright.huggingface.files import read_config
from shardwright.huggingface.merging import without_layers
from shardwright.huggingface.spellings import TASK_HEAD
from shardwright.huggingface.vocabulary import find_start, spans_vocabulary, stated_size, tokens_needed
from shardwright.serialization.weights import read_weights
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor


def with_resized(
    selection: Selection, source: ExportSource, adapter: Adapter, base: StoragePath | None
) -> tuple[Selection, list[str]]:
    """The selection with all of them that can be had, and their names. It is an error if one is in no file."""
    if source.record:
        resized = {source.own_name(name) for name in source.record.resized}
        return selection, [name for name in selection.tensors if any(f".{r}".endswith(f".{name}") for r in resized)]
    wrapper, named = adapters.wrapper_of(selection.tensors), adapter.config.get("base_model_name_or_path")
    base = base if base and read_config([base]) else find_start(named)
    config = read_config([base] if base else [])

    def plain(name: str) -> str:
        return without_layers(adapters.inner_name(name, wrapper)).removeprefix("base_model.")

    by_peft = _saved_by_peft(source, wrapper)
    copies = {plain(name) for name in selection.tensors if ".modules_to_save." in name}
    kept = {
        name: tensor
        for name, tensor in by_peft.items()
        if not PART.fullmatch(name) and spans_vocabulary(plain(name), config) and plain(name) not in copies
    }
    selection = replace(
        selection, tensors=selection.tensors | {n: t for n, t in kept.items() if n not in selection.tensors}
    )
    selection = replace(selection, missing=[name for name in selection.missing if name not in kept])
    held = {n: t for n, t in selection.tensors.items() if n.startswith(wrapper) and spans_vocabulary(plain(n), config)}
    frozen = [name for name in held if not PART.fullmatch(name) and ".original_module." not in name]
    size = stated_size(config)
    if base is None or config is None or size is None:
        if named and not by_peft and frozen:
            note = (
                f"{named} is not on this machine, so the embeddings are kept in case they were resized. --base tells."
            )
            return selection.noted(note), frozen
        return selection, [*kept]
    rows = {_rows(name, tensor, config) for name, tensor in selection.tensors.items()} - {None, size}
    needed = max(map(tokens_needed, source.around), default=0)
    if not rows and (needed <= max(size, tokens_needed(base)) or held):
        return selection, [*kept]
    by_plain = {plain(name): tensor for name, tensor in reversed(held.items())}
    twins = _complete(by_plain, config, source)
    added = {wrapper + PREFIX + name: tensor for name, tensor in twins.items() if name not in copies}
    adapted = {without_layers(name).rpartition(".lora_")[0] for name in selection.tensors}
    added = {_under_layer(name, adapted): tensor for name, tensor in added.items()}
    missing = [name for name in selection.missing if name not in added]
    return replace(selection, tensors=selection.tensors | added, missing=missing), [*frozen, *added]


def _under_layer(name: str, adapted: set[str]) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{module}.base_layer.{leaf}" if module in adapted else name


def _saved_by_peft(source: ExportSource, wrapper: str) -> dict[str, Tensor]:
    """Trainer leaves frozen weights out of the shards, but PEFT puts resized ones into the adapter beside them."""
    files = (folder / f"adapter_model.{kind}" for folder in source.around for kind in ("safetensors", "bin"))
    file = next((each for each in files if each.is_file()), None)
    return {wrapper + name: tensor for name, tensor in read_weights(file).items() if tensor.numel} if file else {}


def _rows(name: str, tensor: Tensor, config: Mapping[str, Any]) -> int | None:
    """The vocabulary that a tensor shows, if it shows one. LoRA's factors do too."""
    part = PART.fullmatch(name)
    inner = name.rpartition(PREFIX)[2]
    if part is None or part["holder"] == "modules_to_save":
        return tensor.shape[0] if tensor.shape and spans_vocabulary(without_layers(inner), config) else None
    axis = {"lora_embedding_A": 1, "lora_B": 0}.get(part["holder"])
    module = part["module"].rpartition(PREFIX)[2]
    return tensor.shape[axis] if axis is not None and spans_vocabulary(f"{module}weight", config) else None


def _complete(held: Mapping[str, Tensor], config: Mapping[str, Any], source: ExportSource) -> dict[str, Tensor]:
    """Those that are not `held` but tied to one that is."""
    model, twins = architecture_of(config), {}
    if model is None:
        needed, ties = [] if held else ["its embedding"], {}
    else:
        replaced = any(map(TASK_HEAD.search, source.state.weights.tensors))
        needed = [name for name in (model.embedding, None if replaced else model.head) if name]
        ties = model.declared_ties()
    for name in [name for name in needed if name not in held]:
        group = [each for each in held if ties.get(each, each) == ties.get(name, name)]
        if not group:
            raise MissingWeightsError(
                f"is of a run that resized its vocabulary, but {name} was frozen and left out with its new rows",
                file=source.state.folder,
                advice="Resize the base model as the run did, with the same seed, save it and give it as --base. "
                "For later runs, use shardwright.attach, which keeps these rows.",
            )
        twins[name] = held[group[0]]
    return twins
