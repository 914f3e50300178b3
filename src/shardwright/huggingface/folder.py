"""The weights of a model folder: under which names, and in which files. `export` and `save_model` both plan here."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwright.errors import MissingWeightsError, UnsupportedError
from shardwright.huggingface.architectures import (
    Architecture,
    Config,
    architecture_of,
    architectures_of,
    from_transformers_4,
    within,
)
from shardwright.huggingface.conversions import ONE_FILE, as_saved
from shardwright.huggingface.diffusion import WEIGHTS_STEM, is_diffusers
from shardwright.huggingface.names import ADAPTER, without_torch_wrappers
from shardwright.huggingface.record import Loader
from shardwright.huggingface.rules import Pass, Spelling
from shardwright.huggingface.spellings import TASK_HEAD
from shardwright.serialization.safetensors import safetensors_file
from shardwright.serialization.weights import sharded_files
from shardwright.tensors import Source, Tensor

#: For what no loader knows, such as a value head.
WRAPPER_FILE = "wrapper.safetensors"

_LAYER = re.compile(r"(.+?\.(?:layers|h))\.(\d{1,4})\.")


@dataclass(frozen=True)
class ModelFolder:
    """A folder's weights as `from_pretrained` will find them, and the safetensors files and index that hold them."""

    tensors: Mapping[str, Tensor]
    files: Mapping[str, Source]


def plan_model_folder(
    tensors: Mapping[str, Tensor],
    tied: Mapping[str, str],
    config: Config | None,
    loader: Loader,
    max_bytes: int,
    *,
    trained: Collection[str] = (),
    how_tied: str | None = None,
) -> ModelFolder:
    """`tensors` have the live model's names. A name is left out only if loading brings its value back."""
    live = _plain(tensors)
    tied = {without_torch_wrappers(alias): without_torch_wrappers(owner) for alias, owner in tied.items()}
    if config:
        _refuse_adapters(live, config)
        _refuse_another_config(live, config)
    remade = set(loader.unsaved) - set(map(without_torch_wrappers, trained))
    kept = {name: t for name, t in without_aliases(live, tied, loader.ties, how_tied).items() if name not in remade}
    return folder_of(as_saved(kept, loader.spelling, config or {}), config, max_bytes)


def folder_of(saved: Mapping[str, Tensor], config: Config | None, max_bytes: int) -> ModelFolder:
    """For tensors that have their final names."""
    return ModelFolder(saved, sharded_files(saved, max_bytes, WEIGHTS_STEM if is_diffusers(config) else "model"))


def wrapper_file(outside: Mapping[str, Tensor]) -> dict[str, Source]:
    return {WRAPPER_FILE: safetensors_file(outside)} if outside else {}


def stock_loader(config: Config | None, names: Collection[str], loaded: Collection[str] | None = None) -> Loader:
    """For a model of which nothing was recorded. `loaded` are the names in the files that it was loaded from."""
    names = [*map(without_torch_wrappers, names)]
    model = architecture_of(config, names)
    if model is None:
        return Loader()
    spelling = model.spelling(loaded)
    if from_transformers_4(model.config):
        spelling = _for_either_release(spelling, model, names, loaded)
    return Loader(spelling, model.declared_ties(names), tuple(model.unsaved))


def _for_either_release(
    spelling: Spelling, model: Architecture, names: Collection[str], loaded: Collection[str] | None
) -> Spelling:
    """A config of transformers 4 may be a run's or its base model's, and the rules must not touch a saved name again.

    That release holds tensors as its files do, but for the parts of a multimodal model, which it nests as 5 does.
    """
    if loaded is not None:
        return replace(spelling, names={name: name for name in set(names).intersection(loaded)})
    nested = model.embedding in names and "language_model" in str(model.embedding)
    fused = any(map(Pass(spelling.rules, saving=True).converter, names))
    return spelling if nested or fused else Spelling()


def without_aliases(
    tensors: Mapping[str, Tensor], tied: Mapping[str, str], declared: Mapping[str, str], how: str | None = None
) -> dict[str, Tensor]:
    """Leave out tied names. By default only those that are `declared`: loading ties them again.

    `how` may instead be "copy", to keep them all, or "drop", to keep one name for each tensor.
    """
    dropped = {
        alias
        for alias, source in declared.items()
        if how != "copy" and source in tensors and tied.get(alias, alias) == tied.get(source, source)
    }
    by_owner: dict[str, list[str]] = {}
    for name in sorted(tensors, key=lambda name: (name in dropped, name in tied)):
        by_owner.setdefault(tied.get(name, name), []).append(name)
    gone = {name for _kept, *others in by_owner.values() for name in others if how == "drop" or name in dropped}
    return {name: tensor for name, tensor in tensors.items() if name not in gone}


def refuse_incomplete(names: Collection[str], config: Config | None, file: object, *, silent: bool = False) -> None:
    """The loader starts afresh what a folder lacks. A `silent` save does not say whether it left anything out."""
    names = set(map(without_torch_wrappers, names))
    model = architecture_of(config, names)
    if model is None or not model.embedding:
        return
    ties = model.declared_ties(names)
    names |= {name for pair in ties.items() if names.intersection(pair) for name in pair}
    absent = None
    if not any(names & each.landmarks() for each in architectures_of(config)):
        absent = model.embedding
    elif model.head and model.embedding in names and not any(map(TASK_HEAD.search, names)):
        stated = model.name in (model.config.get("architectures") or ())
        absent = model.head if stated and not names & model.spellings_of(model.head) else None
    if absent := absent or (_absent_module(names, model) if silent else None):
        raise MissingWeightsError(
            f"has no {absent}, which {model.name} needs and from_pretrained would start afresh",
            file=file,
            advice="If frozen weights were left out, give --base MODEL. If config.json is another model's, replace it. "
            "To export what there is, add --allow-missing.",
        )


def _absent_module(names: Collection[str], model: Architecture) -> str | None:
    """What people freeze: a whole part, such as a vision tower, or the lowest layers."""
    words = {word for name in names for word in name.split(".")}
    for path, part in model.models():
        if path and part.config and part.first and path.split(".")[-2] not in words:
            return path.rstrip(".")
    stacks = defaultdict(set)
    for layer in filter(None, map(_LAYER.match, names)):
        stacks[layer[1]].add(int(layer[2]))
    beside = (model.embedding or "").rsplit(".", 2)[0]
    own = (numbers for stack, numbers in stacks.items() if stack.rpartition(".")[0] == beside)
    return next((f"layer {min(gaps)}" for numbers in own if (gaps := set(range(max(numbers))) - numbers)), None)


def resized(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config with the vocabulary that the embedding has."""
    if (found := _vocabulary(tensors, config)) is None:
        return dict(config)
    keys, name, rows = found
    model = architecture_of(config, tensors)
    head = tensors.get(model.head or "") if model else None
    if head and head.shape[:1] == (within(config, keys[:-1]).get(keys[-1]),):
        cause = f"{name} was resized to {rows} rows, but the head that goes with it is the base model's"
        raise MissingWeightsError(cause, advice="Give --base a model that was resized as the run did.")
    stale = {"vocab_size": rows} if "vocab_size" in config else {}  # older files repeat it at the top
    return _with_setting(config, keys, rows) | stale


def untied(config: Config, names: Collection[str]) -> dict[str, Any]:
    """The config of a model whose head has parted from its embedding."""
    model = architecture_of(config, names)
    if model and any(each.always_tied or each.scales_if_tied for _, each in model.models()):
        if from_transformers_4(config):
            cause = f"the head of this {model.name} cannot part from its embedding: the setting changes its outputs"
            raise UnsupportedError(cause, advice="Export the adapter, with --adapter.", code="not-loadable")
        return dict(config)  # transformers 5 does not tie two tensors that a folder holds with different values
    parts = {key: value for key, value in config.items() if isinstance(value, dict)}
    inner = {k: untied(part, ()) for k, part in parts.items() if k == "text_config" or part.get("tie_word_embeddings")}
    return {**config, **inner, "tie_word_embeddings": False}


def _with_setting(config: Config, keys: list[str], value: Any) -> dict[str, Any]:
    first, *rest = keys
    if rest and not isinstance(config.get(first), Mapping):
        return _with_setting(config, rest, value)
    return {**config, first: _with_setting(config[first], rest, value) if rest else value}


def _vocabulary(tensors: Mapping[str, Tensor], config: Config) -> tuple[list[str], str, int] | None:
    """If the embedding has another number of rows than the config states: the setting's keys, its name, the rows."""
    model = architecture_of(config, tensors)
    name = next((name for name in model.landmarks() if name in tensors), None) if model and model.vocabulary else None
    if model is None or name is None or not tensors[name].shape:
        return None
    *path, key = model.vocabulary
    rows = tensors[name].shape[0]
    return None if within(config, path).get(key) == rows else ([*path, key], name, rows)


def _plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if named.setdefault(plain := without_torch_wrappers(name), tensor) != tensor:
            cause = f"two different tensors would both be named {plain}"
            raise UnsupportedError(cause, advice="Leave one out with --exclude.", code="name-clash")
    return named


def _refuse_adapters(tensors: Mapping[str, Tensor], config: Config) -> None:
    adapter = next(filter(ADAPTER.search, tensors), None)
    if adapter and not config.get("auto_map"):
        cause = f"{adapter} belongs to a PEFT adapter, which from_pretrained would ignore"
        raise UnsupportedError(cause, advice=f"Add --adapter or --merge-lora. Or: {ONE_FILE}", code="not-loadable")


def _refuse_another_config(tensors: Mapping[str, Tensor], config: Config) -> None:
    """A config from the base model does not know what the training script changed."""
    advice = "Save the trained model's config.json in the checkpoint's folder, and export again."
    if config.get("quantization_config") and all(t.dtype.is_float and t.dtype.itemsize > 1 for t in tensors.values()):
        cause = "config.json has a quantization_config, but no tensor is quantized"
        raise UnsupportedError(cause, advice=advice, code="config-mismatch")
    (*path, key), name, _ = _vocabulary(tensors, config) or ([""], "", 0)
    if isinstance(within(config, path).get(key), int):
        cause = f"config.json has a {key} of {within(config, path)[key]}, but {name} has the shape "
        raise UnsupportedError(f"{cause}{list(tensors[name].shape)}", advice=advice, code="config-mismatch")
