"""What the folder holds: which model, under which names, in which files. Every rank works out the same."""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.backends.deepspeed.tensors import ShardedTensor, live_tensors
from shardwright.checkpoint.names import under_prefix, without_compile
from shardwright.errors import UnsupportedError
from shardwright.huggingface.diffusion import is_diffusers
from shardwright.huggingface.files import companion_files
from shardwright.huggingface.folder import ModelFolder, plan_model_folder
from shardwright.serialization.safetensors import safetensors_file
from shardwright.storage.paths import LocalPath
from shardwright.tensors import DType, Source, Tensor
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.sources import Chain, Slice

#: For the weights of a wrapper that lie outside the model in it.
OUTSIDE_FILE = "wrapper.safetensors"


class FileSpan(NamedTuple):
    """`size` bytes of `source`, from `start` on, which lie at `offset` in a file."""

    offset: int
    source: Source
    start: int
    size: int


@dataclass
class LiveModelPlan:
    """`lives` is the engine's whole state dict, and `model` the part of it that `from_pretrained` is to rebuild."""

    lives: dict[str, ShardedTensor]
    model: Any
    prefix: str
    notes: list[str]
    files: dict[str, Source] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    dtype: DType | None = None

    @property
    def adapters(self) -> dict[str, ShardedTensor]:
        """What PEFT may want to save: it chooses among these, and names them."""
        if not _has_adapters(self.model):
            return {}
        layers = [getattr(self.model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
        wanted = {id(p) for layer in layers if layer is not None for p in layer.parameters()}
        wanted |= {id(p) for p in self.model.parameters() if p.requires_grad}
        named = dict(self.model.named_parameters(remove_duplicate=False))
        marks = {*self.model.peft_config, "prompt_encoder"}
        inner = {
            name.removeprefix(self.prefix): live for name, live in self.lives.items() if name.startswith(self.prefix)
        }
        return {n: live for n, live in inner.items() if id(named.get(n)) in wanted or marks & set(n.split("."))}


def make_plan(engine: Any, dtype: DType | None, strip_prefix: str | None, max_bytes: int) -> LiveModelPlan:
    notes: list[str] = []
    lives = live_tensors(engine, dtype, notes)
    names = under_prefix({name: without_compile(name) for name in lives}, strip_prefix)
    prefix, model = _choose(engine.module, strip_prefix, notes)
    if strip_prefix is None:
        names = {name: without_compile(name.removeprefix(prefix)) for name in lives if name.startswith(prefix)}
    plan = LiveModelPlan(lives, model, prefix, notes, config=_config(model))
    tensors = {live: live.as_tensor() for live in lives.values()}
    inside = {lives[name] for name in names}
    outside = {name: tensors[live] for name, live in lives.items() if live not in inside}
    if outside and strip_prefix:
        notes.append(f"Left out {pluralize(len(outside), 'tensor')} outside {strip_prefix}: {abbreviate(outside)}.")
    elif outside:
        plan.files[OUTSIDE_FILE] = safetensors_file(outside)
        notes.append(f"{OUTSIDE_FILE} holds what lies outside {prefix.rstrip('.')}: {abbreviate(outside)}.")
    if not _has_adapters(model):
        ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
        weights = {new: tensors[lives[name]] for name, new in names.items() if new not in ignored}
        plan.dtype = next((tensor.dtype for tensor in weights.values() if tensor.dtype.is_float), None)
        plan.files |= _model_folder(weights, plan, max_bytes).files
    return plan


def pieces(source: Source, offset: int = 0, start: int = 0, size: int | None = None) -> Iterator[FileSpan]:
    """A file as stretches of live tensors and of headers."""
    size = source.size if size is None else size
    if isinstance(source, Slice):
        yield from pieces(source.source, offset, source.offset + start, size)
    elif isinstance(source, Chain):
        for part, begins in zip(source.parts, source.starts, strict=False):
            first, last = max(start, begins), min(start + size, begins + part.size)
            if first < last:
                yield from pieces(part, offset + first - start, first - begins, last - first)
    else:
        yield FileSpan(offset, source, start, size)


def write_config(plan: LiveModelPlan, folder: Path) -> None:
    """The model's own methods write it, and it is then made to name the precision of the weights."""
    model = plan.model
    if plan.config is None or _has_adapters(model):
        return
    if is_diffusers(plan.config):
        model.save_config(folder)
        return
    config = copy.deepcopy(model.config)
    config.architectures = plan.config["architectures"]
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if plan.dtype and isinstance(text := companion_files([LocalPath(folder)], plan.dtype).get("config.json"), bytes):
        (folder / "config.json").write_bytes(text)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        # Its save_pretrained refuses settings that merely go unused, which is no reason to lose a model.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _choose(module: Any, strip_prefix: str | None, notes: list[str]) -> tuple[str, Any]:
    """The prefix and the module. Unless told, the one trained model of transformers, PEFT or diffusers."""
    if strip_prefix is not None:
        wanted = without_compile(strip_prefix.rstrip("."))
        path, found = [pair for pair in module.named_modules() if without_compile(pair[0]) == wanted][-1]
        return f"{path}.".lstrip("."), found
    models = dict(_outermost_models(module, ""))
    trained = {prefix: model for prefix, model in models.items() if any(p.requires_grad for p in model.parameters())}
    if len(candidates := trained or models) == 1:
        return candidates.popitem()
    if candidates:
        notes.append(
            f"It holds several models, so names keep their prefixes. strip_prefix picks {abbreviate(candidates)}"
        )
    return "", module


def _outermost_models(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if _is(module, "transformers.modeling_utils", "PreTrainedModel") or _is_diffusers(module) or _has_adapters(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{prefix}{name}.")


def _is(model: Any, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _is_diffusers(model: Any) -> bool:
    return _is(model, "diffusers.models.modeling_utils", "ModelMixin")


def _has_adapters(model: Any) -> bool:
    if _is(model, "transformers.modeling_utils", "PreTrainedModel"):
        return bool(getattr(model, "_hf_peft_config_loaded", False))
    return _is(model, "peft.peft_model", "PeftModel")


def _config(model: Any) -> dict[str, Any] | None:
    if _is_diffusers(model):
        return dict(json.loads(model.to_json_string()))
    if not _is(model, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    config = dict(json.loads(model.config.to_json_string(use_diff=False)), architectures=[type(model).__name__])
    if getattr(model, "_auto_class", None):  # it brings its own code, so the rules for built-in models do not hold
        config.setdefault("auto_map", {"AutoModel": type(model).__name__})
    return config


def _model_folder(weights: dict[str, Tensor], plan: LiveModelPlan, max_bytes: int) -> ModelFolder:
    owners: dict[Tensor, str] = {}
    tied = {name: owner for name, tensor in weights.items() if (owner := owners.setdefault(tensor, name)) != name}
    built_in = type(plan.model).__module__.startswith("transformers.models.")  # any other may not tie them again
    try:
        return plan_model_folder(weights, tied, plan.config, max_bytes, None if built_in else "copy")
    except UnsupportedError as doubt:  # the weights exist nowhere else yet, so they are written all the same
        plan.notes.append(f"from_pretrained may not load it: {doubt.cause}.")
        return plan_model_folder(weights, tied, None, max_bytes)
