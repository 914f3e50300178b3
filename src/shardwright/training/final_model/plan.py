"""What the folder holds: which model, under which names, in which files. Every rank works out the same."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.backends.deepspeed.tensors import ShardedTensor, live_tensors
from shardwright.checkpoint.names import under_prefix, without_compile
from shardwright.distributed.wrapping import wrapped
from shardwright.errors import MissingWeightsError, ShardwrightError, UnsupportedError
from shardwright.huggingface.adapters import beside_adapters, loaded_name, refuse_merged
from shardwright.huggingface.diffusion import is_diffusers
from shardwright.huggingface.files import companion_files
from shardwright.huggingface.folder import WRAPPER_FILE, ModelFolder, plan_model_folder, refuse_incomplete, wrapper_file
from shardwright.huggingface.moe_blocks import GATE, MoeBlocks
from shardwright.huggingface.moe_loading import replaced_block, restored_loader
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.huggingface.structure import MISMATCH, names_its_class, refuse_other_structure
from shardwright.storage.paths import LocalPath
from shardwright.tensors import DType, Source, Tensor
from shardwright.text import abbreviate, pluralize
from shardwright.training.final_model.kept import Kept, frozen_but_needed
from shardwright.training.final_model.models import (
    candidate_models,
    choose_model,
    config_files,
    has_adapters,
    loader_of,
    merged_layers,
)
from shardwright.transfer.sources import Chain, Slice

NOT_FINITE = "weights-not-finite"


@dataclass(frozen=True)
class Request:
    """The options of `save_model`. With `state_dict`, a subclass of Trainer will want every tensor.

    With `several`, a module that holds several models is written under its own names, as Trainer writes it.
    """

    max_bytes: int
    dtype: DType | None = None
    strip_prefix: str | None = None
    allow_nonfinite: bool = False
    state_dict: bool = False
    several: bool = False


class FileSpan(NamedTuple):
    """`size` bytes of `source`, from `start` on, which lie at `offset` in a file."""

    offset: int
    source: Source
    start: int
    size: int


@dataclass
class LiveModelPlan:
    """`lives` is the engine's whole state dict, and `model` the part of it that `from_pretrained` is to rebuild.

    `kept` are the ids of the frozen parameters that an adapter's base model cannot supply.
    """

    lives: dict[str, ShardedTensor]
    model: Any
    prefix: str
    notes: list[str]
    files: dict[str, Source] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    dtype: DType | None = None
    kept: Collection[int] = ()

    @cached_property
    def inner(self) -> dict[str, ShardedTensor]:
        return {n.removeprefix(self.prefix): live for n, live in self.lives.items() if n.startswith(self.prefix)}

    @cached_property
    def beside(self) -> list[str]:
        """What an adapter's file must hold although no adapter owns it: trained layers, and those in `kept`."""
        if not has_adapters(self.model):
            return []
        trained = {name for name, live in self.inner.items() if live.trained}
        buffers = {name for name, live in self.inner.items() if not live.is_parameter}
        kept = [name for name, live in self.inner.items() if id(live.value) in self.kept]
        unowned = [name for name in self.inner if not set(self.model.peft_config).intersection(name.split("."))]
        return [*beside_adapters(unowned, trained, buffers), *(n for n in kept if ".original_module." not in n)]

    @property
    def _embeddings(self) -> list[str]:
        layers = [getattr(self.model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
        own = {id(p) for layer in layers if layer is not None for p in layer.parameters()}
        return [name for name, live in self.inner.items() if id(live.value) in own]

    @cached_property
    def adapters(self) -> dict[str, ShardedTensor]:
        """What PEFT may want to save: it chooses among these, and names them."""
        if not has_adapters(self.model):
            return {}
        wanted, marks = {*self._embeddings, *self.beside}, {*self.model.peft_config, "prompt_encoder"}
        return {n: live for n, live in self.inner.items() if live.trained or n in wanted or marks & set(n.split("."))}


def to_keep(engine: Any, request: Request) -> Kept:
    """What this rank can tell of the frozen parameters that belong in an adapter's file."""
    with contextlib.suppress(IndexError):  # a prefix that names no module, which planning reports
        model = choose_model(engine.module, request.strip_prefix, [])[1]
        if has_adapters(model):
            return frozen_but_needed(engine, model)
    return Kept(True, [])


def make_plan(engine: Any, request: Request, *, masters: bool = False, kept: Collection[str] = ()) -> LiveModelPlan:
    if request.strip_prefix is None and not request.several and len(found := candidate_models(engine.module)) > 1:
        advice = "Choose one with strip_prefix, or give strip_prefix='' for all of them under the module's own names."
        cause = f"the module holds several models: {abbreviate(found)}"
        raise UnsupportedError(cause, advice=advice, code="model-ambiguous")
    notes: list[str] = []
    lives, strip_prefix = live_tensors(engine, request.dtype, masters, notes), request.strip_prefix
    names = under_prefix({name: without_compile(name) for name in lives}, strip_prefix)
    prefix, model = choose_model(engine.module, strip_prefix, notes)
    if strip_prefix is None:
        start = without_torch_wrappers(prefix)  # a state dict may show those, or hide them
        plain = {name: without_torch_wrappers(name) for name in lives}
        names = {name: own.removeprefix(start) for name, own in plain.items() if own.startswith(start)}
    config = config_files(model).get("config.json")
    plan = LiveModelPlan(lives, model, prefix, notes, config=json.loads(config) if config else None)
    plan.kept = {id(value) for name, value in engine.module.named_parameters(remove_duplicate=False) if name in kept}
    refuse_merged(plan.beside, merged_layers(model))
    tensors = {live: live.as_tensor() for live in lives.values()}
    inside = {lives[name] for name in names}
    outside = {name: tensors[live] for name, live in lives.items() if live not in inside}
    if outside and strip_prefix:
        notes.append(f"Left out {pluralize(len(outside), 'tensor')} outside {strip_prefix}: {abbreviate(outside)}.")
    elif outside:
        plan.files |= wrapper_file(outside)
        notes.append(f"{WRAPPER_FILE} holds what lies outside {prefix.rstrip('.')}: {abbreviate(outside)}.")
    blocks = LiveExperts(engine).blocks(lives)
    if blocks and has_adapters(model):
        cause = "save_model cannot name the adapters of a model whose MoE blocks AutoEP replaced"
        raise UnsupportedError(cause, advice="Save a checkpoint, and use `shardwright export`.")
    if not has_adapters(model):
        gates = {names[path + GATE]: block for path, block in blocks.items() if path + GATE in names}
        blocks = MoeBlocks({gate.removesuffix(GATE): block for gate, block in gates.items()})
        weights = blocks.restored({new: tensors[lives[name]] for name, new in names.items()})
        floats = (lives[name] for name in names if lives[name].dtype.is_float and lives[name].dtype.itemsize > 1)
        plan.dtype = next((live.dtype for live in sorted(floats, key=lambda live: not live.is_parameter)), None)
        trained = [blocks.own_name(new) for name, new in names.items() if lives[name].trained]
        if strip_prefix != "" and plan.config and names_its_class(plan.config):
            _refuse_unloadable(weights, plan.config)
        plan.files |= _model_folder(weights, trained, blocks, plan, request.max_bytes).files
    return plan


def not_finite(names: Collection[str]) -> ShardwrightError:
    cause = f"{abbreviate(sorted(names))} would be written with values that are NaN or infinite"
    advice = "If they are too large for fp16, save in bf16. To write them all the same, give allow_nonfinite=True."
    return ShardwrightError(cause, advice=advice, code=NOT_FINITE)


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
    if plan.config is None or has_adapters(model):
        return
    if is_diffusers(plan.config):
        model.save_config(folder)
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if plan.dtype and isinstance(text := companion_files([LocalPath(folder)], plan.dtype).get("config.json"), bytes):
        (folder / "config.json").write_bytes(text)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        # Its save_pretrained refuses settings that merely go unused, which is no reason to lose a model.
        model.generation_config.to_json_file(folder / "generation_config.json")


def save_adapters(plan: LiveModelPlan, values: Mapping[ShardedTensor, Any], folder: Path) -> None:
    """PEFT writes its own files. What it left out of them is then added."""
    from safetensors.torch import load_file, save_file

    model, state = plan.model, {name: values[live] for name, live in plan.adapters.items()}
    with contextlib.ExitStack() as stack:
        if hasattr(type(model), "should_save_on_this_rank"):  # transformers 5 writes on rank 0 only
            stack.enter_context(wrapped(model, "should_save_on_this_rank", lambda *_: True))
        model.save_pretrained(str(folder), state_dict=dict(state))
    beside = {loaded_name(without_torch_wrappers(name)): state[name] for name in plan.beside}
    for file in list(folder.rglob("adapter_model.safetensors")) if beside else ():
        saved = load_file(file)
        if absent := {name: value.contiguous().clone() for name, value in beside.items() if name not in saved}:
            save_file(saved | absent, whole := file.with_suffix(".whole"), {"format": "pt"})
            whole.replace(file)


def _refuse_unloadable(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    try:
        refuse_other_structure(weights, config)
        refuse_incomplete(weights, config, None)
    except (MissingWeightsError, UnsupportedError) as error:
        advice = "Make the model what its config describes, or give strip_prefix='' to write the tensors as they are."
        raise UnsupportedError(
            f"from_pretrained would not rebuild this model: {error.cause}", advice=advice, code=MISMATCH
        ) from None


def _model_folder(
    weights: dict[str, Tensor], trained: list[str], blocks: MoeBlocks, plan: LiveModelPlan, max_bytes: int
) -> ModelFolder:
    owners: dict[Tensor, str] = {}
    tied = {name: owner for name, tensor in weights.items() if (owner := owners.setdefault(tensor, name)) != name}
    # transformers can say nothing of a model that AutoEP has changed, so its classes' own rules hold.
    stock = restored_loader(blocks, plan.config, weights) if blocks or replaced_block(weights) else None
    try:
        loader = stock or loader_of(plan.model, plan.config)
        return plan_model_folder(weights, tied, plan.config, loader, max_bytes, trained=trained)
    except UnsupportedError as error:
        error.advice = "Save a checkpoint, so that the weights are kept, and use `shardwright export`."
        raise
