"""The frozen parameters that an adapter's file must hold, because its base model cannot supply them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright.backends.deepspeed.tensors import optimized
from shardwright.errors import ShardwrightError
from shardwright.huggingface.adapters import PART
from shardwright.huggingface.files import read_config
from shardwright.huggingface.merging import without_layers
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.huggingface.spellings import respell
from shardwright.huggingface.vocabulary import find_start, stated_size
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import StoragePath
from shardwright.training.final_model.models import base_of, has_adapters, is_pretrained

_IN_A_STACK = re.compile(r"\.\d+\.")


class Kept(NamedTuple):
    """`names` are the engine's module's. Unless `sure`, this machine lacks the base model and they are a precaution."""

    sure: bool
    names: list[str]


def frozen_but_needed(engine: Any, model: Any) -> Kept:
    """Resized embeddings, what loading started afresh, and what was trained beside an adapter and frozen later."""
    base = base_of(model)
    named = is_pretrained(base) and bool(base.name_or_path)
    start = find_start(base.name_or_path) if named else None
    before = stated_size(read_config([start])) if start else None
    needed = set()
    if before not in (None, stated_size(base.config.to_dict()) if start else None):
        needed |= _embeddings(base)
    if has_adapters(model):
        needed |= {id(parameter) for parameter in optimized(engine) if not parameter.requires_grad}
        if named:
            needed |= _started_afresh(base, start) | (set() if start else _embeddings(base))
    every = engine.module.named_parameters(remove_duplicate=False) if needed else ()
    return Kept(start is not None, [name for name, value in every if id(value) in needed and not PART.fullmatch(name)])


def _embeddings(base: Any) -> set[int]:
    with contextlib.suppress(NotImplementedError):  # it has no vocabulary
        layers = (base.get_input_embeddings(), base.get_output_embeddings())
        return {id(p) for layer in layers if hasattr(layer, "parameters") for p in layer.parameters()}
    return set()


def _started_afresh(base: Any, start: StoragePath | None) -> set[int]:
    """Such as the pooler of a classifier on a masked language model. With no files to compare, any pooler."""
    own = {
        without_layers(without_torch_wrappers(name)): value
        for name, value in base.named_parameters(remove_duplicate=False)
        if not PART.fullmatch(name) and ".original_module." not in name
    }
    frozen = {name: value for name, value in own.items() if not value.requires_grad and not _IN_A_STACK.search(name)}
    if published := _published(own, start):
        return set(map(id, frozen.values())) - {id(value) for name, value in own.items() if name in published}
    return {id(value) for name, value in frozen.items() if "pooler" in name.split(".")}


def _published(own: Mapping[str, Any], start: StoragePath | None) -> set[str]:
    with contextlib.suppress(ShardwrightError):
        if start and weight_files(start) and not (config := read_config([start]) or {}).get("quantization_config"):
            return set(respell(read_weights(start), set(own), config))
    return set()
