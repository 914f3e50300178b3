"""From the tree that a script or a framework saved to a `CheckpointState`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.checkpoint.state import CheckpointState, Header, OptimizerState, Partitioning, Weights
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.state_dicts.copies import tie
from shardwright.formats.state_dicts.optimizers import is_optimizer, optimizer_state, saved_optimizer
from shardwright.formats.state_dicts.trees import Tree, dotted, inert
from shardwright.serialization.inert import dig
from shardwright.serialization.pickled_tensors import as_number
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DType, Tensor
from shardwright.text import abbreviate

#: A key that `reshard` adds if the source lacks its frozen weights: their names, as far as they are known.
LEFT_OUT = "weights_left_out"
#: Another: the ranks, the step, the global batch, the micro-batch and the accumulation of the job that it is for.
NEW_JOB = "resharded_for"

_MODEL_KEYS = ("model", "state_dict", "module", "model_state_dict", "model_state")
_OPTIMIZER_KEY = re.compile(r"opt(im(izer)?s?)?(_states?(_dict)?|_\d+)?")
_STEP_KEYS = (("global_step",), ("step",), ("train_state", "step"), ("iteration",))
_ADAPTER_PART = re.compile(r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|ia3_l)(?=\.weight$|\.bias$|$)")
_MAGNITUDE = ".lora_magnitude_vector"
_ADAPTER_NAME = re.compile(r"(\.(?:lora_\w+|ia3_l))\.(?!weight$|bias$)[^.]+|\.modules_to_save\.[^.]+")


@dataclass
class Parts:
    """One save, sorted into the model, its optimizers and the rest.

    Attributes:
        has_optimizer: Some optimizer state is there, whether or not it is in a form that `optimizers` can hold.
        parameters: The names that are not buffers, where the files tell.
        sharded: The tensors that several ranks had a part of.
        ordered: The model's names are in its own order.
        flat: The optimizers' state has lost its shapes.
        step: Where something other than the tree gives it.
    """

    model: Tree
    optimizers: list[Tree] = field(default_factory=list)
    rest: Tree = field(default_factory=dict)
    has_optimizer: bool = False
    parameters: Collection[str] | None = None
    sharded: Collection[Tensor] = ()
    ordered: bool = True
    flat: bool = False
    step: int | None = None
    world_size: int | None = None
    defects: list[DamagedError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sort_parts(tree: Tree, folder: StoragePath) -> Parts:
    """Find the model in a tree: under one of the usual keys, inside a wrapper such as "app", or at the top."""
    rest = dict(tree)
    keys = [key for key, value in rest.items() if is_optimizer(value) or _OPTIMIZER_KEY.fullmatch(str(key))]
    found = [rest.pop(key) for key in keys]
    optimizers = [each for value in found for each in optimizers_in(value)]
    holders = [key for key, value in rest.items() if isinstance(value, dict) and _has_tensors(value)]
    wrappers = [key for key in holders if any(name in _MODEL_KEYS for name in rest[key])]
    loose = {key: value for key, value in rest.items() if isinstance(value, Tensor) and key != "step"}
    if key := next((key for key in _MODEL_KEYS if key in holders), None):
        model = rest.pop(key)
        rest = {key: value for key, value in rest.items() if key not in _MODEL_KEYS or value != model}
    elif len(wrappers) == 1:
        inner = sort_parts(rest.pop(wrappers[0]), folder)
        inner.optimizers += optimizers
        inner.rest, inner.has_optimizer = rest | inner.rest, inner.has_optimizer or bool(found)
        return inner
    elif len(loose) > 1 or (loose and not holders):
        model = {key: rest.pop(key) for key in loose}
    elif len(holders) == 1:
        model = rest.pop(holders[0])
    else:
        cause = f"holds a state dict in which no key is known to be the model's ({abbreviate(tree)})"
        raise UnsupportedError(cause, file=folder, advice='Name the folder with the model, or save it as "model".')
    parts = Parts(model, optimizers, rest, bool(found))
    if others := [key for key in holders if key in rest and any(_is_matrix(each) for _, each in dotted(rest[key]))]:
        parts.notes.append(f"The tensors under {abbreviate(others)} are not the model's, and are left out.")
    return parts


def optimizers_in(value: Any) -> list[Tree]:
    if is_optimizer(value):
        return [value]
    return [found for each in value.values() for found in optimizers_in(each)] if isinstance(value, dict) else []


def _has_tensors(tree: Tree) -> bool:
    return any(isinstance(value, Tensor) for _, value in dotted(tree))


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and len(value.shape) > 1


def interpret(parts: Parts, folder: StoragePath, file: StoragePath) -> CheckpointState:
    """`file` is the one that stands for the save's header."""
    saved = [saved_optimizer(tree) for tree in parts.optimizers]
    named = [name for each in saved for name in each.names]
    weights = _weights(parts, named)
    tensors = weights.tensors
    if named and all(tensors.get(name) in parts.sharded for name in named):  # then what is whole is a buffer
        parts.parameters, weights.buffers_known = [n for n, t in tensors.items() if t in parts.sharded], True
    if flat := [name for name in tensors if name.endswith("_flat_param")]:
        cause = f"holds FSDP1's flat parameters ({flat[0]}), which do not record the weights in them"
        advice = "Load it in the job that wrote it, and save with SHARDED_STATE_DICT or FULL_STATE_DICT."
        raise UnsupportedError(cause, file=folder, advice=advice)
    weights.tied = tie(tensors, {name for name in named if name in tensors}, folder)
    known = tensors if parts.parameters is None else set(parts.parameters)
    parameters = [name for name in tensors if name in known and name not in weights.tied]
    optimizer = optimizer_state(saved, tensors, parameters, ordered=parts.ordered, flat=parts.flat)
    if not saved:
        optimizer.state_problem = "it is in a form that is not known" if parts.has_optimizer else "the save has none"
    optimizer.notes += parts.notes
    for name in tensors.keys() - weights.tied.keys() - optimizer.masters.keys():
        if name not in known or not tensors[name].dtype.is_float:
            weights.buffers.add(name)
        elif saved and optimizer.numbered is None:
            weights.frozen.add(name)
    rest = {key: inert(value) for key, value in parts.rest.items() if key not in (LEFT_OUT, NEW_JOB)}
    step = _step(rest, optimizer) if parts.step is None else parts.step
    if type(rest.get("step")) is int:
        del rest["step"]
    scheduler = rest.pop("lr_scheduler", None) or rest.pop("scheduler", None)
    size, step, total, micro, accumulation = parts.rest.get(NEW_JOB) or (parts.world_size, step, None, None, None)
    if not all(each is None or type(each) is int for each in (size, step, total, micro, accumulation)):
        raise ValueError(f"{NEW_JOB} is not made of numbers")
    batch = total, micro, accumulation
    header = Header(file, step, 0, size, size, _precision(weights), None, None, batch, rest, scheduler)
    return CheckpointState(folder, header, Partitioning(size), weights, optimizer, tuple(parts.defects))


def _weights(parts: Parts, trained: Sequence[str]) -> Weights:
    weights, model = Weights(buffers_known=parts.parameters is not None), dict(dotted(parts.model))
    if _is_adapter_alone(model):  # in all but FSDP2's one file, PEFT has taken the adapter's name out of the keys
        live = {without_adapter_name(name): name for name in trained}
        model = {live.get(name) or _with_default_name(name): value for name, value in model.items()}
        weights.frozen_saved = False
    for name, value in model.items():
        if isinstance(value, Tensor):
            weights.tensors[name] = value
        else:
            weights.extras[name] = inert(value)
    if isinstance(left_out := parts.rest.get(LEFT_OUT), list):
        weights.missing, weights.frozen_saved = [*map(str, left_out)], None if left_out else False
    if weights.frozen_saved is not False and any("tok_embeddings." in name for name in model):
        weights.foreign = "torchtitan"
    return weights


def _is_adapter_alone(names: Collection[str]) -> bool:
    """Whether some layer of a PEFT model has its adapter, and not the weight that it adapts."""
    adapted, based = set(), set()
    for name in names:
        if "base_model." in name and (part := _ADAPTER_PART.search(without_adapter_name(name))):
            adapted.add(part.string[: part.start()])
        elif not name.endswith(".bias"):
            based |= {name.partition(".base_layer.")[0], name.rpartition(".")[0]}
    return not adapted <= based


def without_adapter_name(name: str) -> str:
    """The key under which PEFT saves a parameter."""
    key = _ADAPTER_NAME.sub(lambda match: match[1] or "", name)
    return key.removesuffix(".weight") if key.endswith(f"{_MAGNITUDE}.weight") else key


def _with_default_name(key: str) -> str:
    return _ADAPTER_PART.sub(r".\1.default", key) + ".weight" * key.endswith(_MAGNITUDE)


def _step(rest: Tree, optimizer: OptimizerState) -> int | None:
    """As the script counted, or else as the optimizer did."""
    counts = [as_number(dig(rest, *keys)) for keys in _STEP_KEYS]
    counts += [max((step for group in optimizer.groups if (step := group.step) is not None), default=None)]
    return next((int(count) for count in counts if count is not None and 0 <= count < 1 << 62), None)


def _precision(weights: Weights) -> DType | None:
    sizes: Counter[DType] = Counter()
    for tensor in weights.tensors.values():
        sizes[tensor.dtype] += tensor.numel
    return max(sizes, key=sizes.__getitem__, default=None)
