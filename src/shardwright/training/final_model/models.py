"""The model of transformers, PEFT or diffusers inside an engine's module, and what its own library says of it."""

from __future__ import annotations

import copy
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.backends.deepspeed.facts import is_pipeline, whole_shape
from shardwright.backends.deepspeed.tensors import module_tensors
from shardwright.checkpoint.names import without_compile
from shardwright.errors import UnsupportedError
from shardwright.huggingface import rules
from shardwright.huggingface.adapters import PART
from shardwright.huggingface.conversions import as_saved
from shardwright.huggingface.folder import stock_loader
from shardwright.huggingface.merging import without_layers
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.huggingface.record import Loader
from shardwright.huggingface.rules import Spelling
from shardwright.tensors import UINT8, Shape, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.sources import Zeros


def choose_model(module: Any, strip_prefix: str | None, notes: list[str]) -> tuple[str, Any]:
    """The prefix and the module. Unless told, the one trained model of transformers, PEFT or diffusers."""
    if strip_prefix is not None and not is_pipeline(module):
        wanted = without_compile(strip_prefix.rstrip("."))
        path, found = [pair for pair in module.named_modules() if without_compile(pair[0]) == wanted][-1]
        return f"{path}.".lstrip("."), found
    if len(candidates := candidate_models(module)) == 1:
        return candidates.popitem()
    if candidates:
        notes.append(
            f"It holds several models, so names keep their prefixes. strip_prefix picks {abbreviate(candidates)}"
        )
    return "", module


def candidate_models(module: Any) -> dict[str, Any]:
    """By their prefixes: the models in it that are being trained, or else all of them. A pipeline has only layers."""
    models = {} if is_pipeline(module) else dict(_outermost_models(module, ""))
    trained = {prefix: model for prefix, model in models.items() if any(p.requires_grad for p in model.parameters())}
    return trained or models


def _outermost_models(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if is_pretrained(module) or _is_diffusers(module) or has_adapters(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{prefix}{name}.")


def _is(model: Any, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def is_pretrained(model: Any) -> bool:
    return _is(model, "transformers.modeling_utils", "PreTrainedModel")


def _is_diffusers(model: Any) -> bool:
    return _is(model, "diffusers.models.modeling_utils", "ModelMixin")


def _is_peft(model: Any) -> bool:
    return _is(model, "peft.peft_model", "PeftModel")


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False)) if is_pretrained(model) else _is_peft(model)


def base_of(model: Any) -> Any:
    """The model itself, or the one inside PEFT's."""
    return model.get_base_model() if _is_peft(model) else model


def config_files(model: Any) -> dict[str, str]:
    """The text of its config.json and generation_config.json, as `save_pretrained` would write them."""
    if _is_diffusers(model):
        return {"config.json": model.to_json_string()}
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    if auto := getattr(model, "_auto_class", None):  # it brings its own code
        own = {auto: f"{type(model).__module__.rpartition('.')[2]}.{type(model).__name__}"}
        if config_auto := getattr(config, "_auto_class", None):
            own[config_auto] = f"{type(config).__module__.rpartition('.')[2]}.{type(config).__name__}"
        config.auto_map = own | (getattr(config, "auto_map", None) or {})
    stated = json.loads(config.to_json_string()) | {"architectures": [type(model).__name__]}
    files = {"config.json": json.dumps(stated, indent=2)}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def code_files(model: Any) -> dict[str, str]:
    """The text of the modules that `save_pretrained` copies for a model that brings its own code."""
    if not is_pretrained(model) or not getattr(model, "_auto_class", None):
        return {}
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        for each in (model, model.config):
            custom_object_save(each, folder)
        return {file.name: file.read_text(encoding="utf-8") for file in Path(folder).glob("*.py")}


def adapter_configs(model: Any) -> dict[str, str]:
    """The text of each adapter's adapter_config.json."""
    base, texts = base_of(model), {}
    for name, config in model.peft_config.items() if has_adapters(model) else ():
        settings = config.to_dict()
        settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path")
        if config.task_type is None:
            settings["auto_mapping"] = {
                "base_model_class": type(base).__name__,
                "parent_library": type(base).__module__,
            }
        texts[name] = json.dumps(
            settings, default=lambda value: sorted(value) if isinstance(value, set) else str(value)
        )
    return texts


def merged_layers(module: Any) -> list[str]:
    """PEFT's layers whose adapter `merge_adapter` has added to the base weight."""
    return [path for path, layer in module.named_modules() if vars(layer).get("merged_adapters")]


def loader_of(model: Any, config: Mapping[str, Any] | None) -> Loader:
    """What transformers says that it does with this model's tensors, checked against a dry run of its own code."""
    if not is_pretrained(model):
        return Loader()
    shapes = {
        without_layers(without_torch_wrappers(name)): whole_shape(value)
        for name, value in module_tensors(model).items()
        if torch.is_tensor(value) and not (has_adapters(model) and PART.fullmatch(name))
    }
    try:
        ties = dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except (AttributeError, ValueError):  # before transformers 5, or patterns that PEFT's layers hide
        built_in = type(model).__module__.startswith("transformers.models.")  # any other may not tie them again
        ties = stock_loader(config, shapes).ties if built_in else {}
    return Loader(_spelling(model, shapes, config or {}), ties, tuple(sorted(model._keys_to_ignore_on_save or ())))


def _spelling(model: Any, shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> Spelling:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return Spelling(names=_names_before_5(model, shapes))
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        transforms = [
            t for t in get_model_conversion_mapping(model, add_legacy=False) if type(t).__name__ != "PrefixChange"
        ]
    if not transforms:
        return Spelling()
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        described = tuple(map(rules.describe, transforms))
    except (AttributeError, NotImplementedError, ValueError) as error:
        return Spelling(problem=f"transformers cannot reverse its rules for {type(model).__name__}: {error}")
    try:
        saved = revert_weight_conversion(model, dict(empty))
    except (AttributeError, RuntimeError):  # a step looks at a parameter, and finds PEFT's layer or a placeholder
        return Spelling(described)
    converters, live = rules.Pass(described, saving=True), {id(tensor): name for name, tensor in empty.items()}
    renamed = {live[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in live}
    spelling = Spelling(
        described,
        {
            name: renamed[name]
            for name in rules.natural(renamed)
            if converters.unknown(name) or converters.converter(name) or converters.renamed(name) != renamed[name]
        },
    )
    try:
        ours = as_saved({n: Tensor(UINT8, s, Zeros(empty[n].numel())) for n, s in shapes.items()}, spelling, config)
    except UnsupportedError:
        return spelling  # whoever writes the folder gets this error
    odd = {(name, tuple(t.shape)) for name, t in saved.items()} ^ {(name, t.shape) for name, t in ours.items()}
    return Spelling(problem=f"its rule for {min(odd)[0]} is not one that Shardwright has") if odd else spelling


def _names_before_5(model: Any, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """transformers 4.52 to 4.57 rename a multimodal model's parts, by the first pattern that fits."""
    listed = getattr(sys.modules["transformers.modeling_utils"], "VLMS", ())
    if not any(each in kind.__name__.lower() for kind in type(model).__mro__ for each in listed):
        return {}
    back = {
        live: re.sub(r"\(.*\)", "", saved.lstrip("^")) for saved, live in model._checkpoint_conversion_mapping.items()
    }
    found = {name: next((pattern for pattern in back if re.search(pattern, name)), None) for name in shapes}
    return {name: re.sub(pattern, back[pattern], name) for name, pattern in found.items() if pattern}
