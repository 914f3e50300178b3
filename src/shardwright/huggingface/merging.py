"""A LoRA model's tensors as one plain model with the same outputs. Nothing is computed until the result is read."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.errors import MissingWeightsError, UnsupportedError
from shardwright.huggingface.adapters import PART, Adapter
from shardwright.tensors import FP32, PRECISIONS, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.low_rank import add_product
from shardwright.transfer.norms import with_lengths
from shardwright.transfer.samples import rounds_to
from shardwright.transfer.sources import Chain, Raw
from shardwright.transfer.views import view

_LAYERS = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_MAGNITUDE = "lora_magnitude_vector.weight"
_FACTORS = {"lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B", _MAGNITUDE}
_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "target_modules_to_tie": "tied adapters",
}
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "runtime_config", "loftq_config", "corda_config", "lora_ga_config")
# These starts leave the base model as it was. PiSSA, OLoRA, LoftQ and the like take the adapter out of it.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
_GIVE_BASE = "Give --base the model that the run started from."
_INSTEAD = "Export it with --adapter, and call merge_and_unload in PEFT."


@dataclass(frozen=True)
class Merged:
    """`changed` are the names that the adapter gave new values. `untied` says that a tie in the config is broken."""

    tensors: dict[str, Tensor]
    changed: set[str]
    untied: bool


def refuse_variants(adapter: Adapter, has_base_weights: bool) -> None:
    """A switch that we do not know may change the arithmetic, so it is refused too."""
    config = adapter.config
    switches = [key for key in config if key in _VARIANTS or key.startswith("use_") or key.endswith("_config")]
    found = [
        f"{_VARIANTS.get(key, 'a LoRA variant')} ({key})" for key in switches if config[key] and key not in _HARMLESS
    ]
    start = config.get("init_lora_weights")
    if start not in _PLAIN_STARTS and not has_base_weights:
        found.append(f"a start that changed the base weights (init_lora_weights={start})")
    if adapter.method != "LORA":
        found = [adapter.method]
    if found:
        raise UnsupportedError(f"is for {found[0]}, which Shardwright cannot merge", file=adapter.file, advice=_INSTEAD)


def without_layers(name: str) -> str:
    """A tensor's name once PEFT's layers are gone."""
    part = PART.fullmatch(name)
    if part and part["holder"] == "modules_to_save":
        name = part["module"] + part["rest"][1:]
    return _LAYERS.sub("", name)


def merge(
    tensors: Mapping[str, Tensor], adapter: Adapter, config: Mapping[str, Any], ties: Mapping[str, str], wrapper: str
) -> Merged:
    """`tensors` are all of the live model's, without PEFT's prefix, and `ties` those that its config declares."""
    weights: dict[str, Tensor] = {}
    saved: dict[str, Tensor] = {}  # modules_to_save
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        part = PART.fullmatch(name)
        if part is None:
            weights[without_layers(name)] = tensor
        elif part["holder"] == "modules_to_save" and not PART.fullmatch(without_layers(name)):
            saved[without_layers(name)] = tensor
        elif (key := part["holder"] + (part["rest"] or "")) in _FACTORS:
            factors[part["module"][:-1]][key] = tensor
        else:
            raise UnsupportedError(f"{name} is part of a LoRA variant that Shardwright cannot merge", advice=_INSTEAD)

    ties = {wrapper + alias: wrapper + source for alias, source in ties.items()}
    for alias, source in ties.items():  # a frozen alias survives exclude_frozen_parameters, in the training precision
        if source in weights and (alias not in weights or rounds_to(weights[source], weights[alias])):
            weights[alias] = weights[source]
        elif alias in weights:
            weights.setdefault(source, weights[alias])
    merged: dict[str, Tensor] = {}  # by name: a layer's LoRA does not reach the layers that share its weight
    nested: dict[str, list[str]] = defaultdict(list)
    for layer in factors:
        nested[without_layers(f"{layer}.")].append(layer)
    for module, layers in nested.items():
        if _targeted(module, weights, adapter):
            merged |= _merge_parameters(module, [*map(factors.pop, layers)], weights, adapter, wrapper)
    if absent := [f"{module}.weight" for module in factors if f"{module}.weight" not in weights]:
        raise MissingWeightsError(f"there is no base weight to merge into for {abbreviate(absent)}", advice=_GIVE_BASE)

    transposed = _transposed_layers(weights, factors, adapter, config)
    for module, found in factors.items():
        weight = weights[f"{module}.weight"]
        left, right = _matrices(module, weight, found, module in transposed)
        scale = adapter.scale(module.removeprefix(wrapper), left.shape[1])
        weight = add_product(weight, left, right, scale)
        if adapter.config.get("use_dora"):
            weight = _with_magnitude(module, weight, found, module in transposed or "lora_embedding_A" in found)
        merged[f"{module}.weight"] = weight
        if extra := found.get("lora_B.bias"):
            bias = weights.get(f"{module}.bias")
            if bias is None or bias.shape != extra.shape:
                raise UnsupportedError(f"{module} has no bias to merge its lora_bias into", advice=_INSTEAD)
            one = Tensor(FP32, (1, 1), Raw(struct.pack("<f", 1)))
            merged[f"{module}.bias"] = add_product(bias, replace(extra, shape=(extra.numel, 1)), one, scale)

    result, changed = weights | merged | saved, {*merged, *saved}
    untied = any(result.get(pair[0]) != result.get(pair[1]) and changed.intersection(pair) for pair in ties.items())
    return Merged(result, changed, untied)


def _with_magnitude(module: str, weight: Tensor, found: Mapping[str, Tensor], columns: bool) -> Tensor:
    try:
        return with_lengths(weight, found[_MAGNITUDE], columns=columns)
    except (KeyError, ValueError):
        raise MissingWeightsError(f"the checkpoint has no DoRA magnitude that fits {module}", advice=_INSTEAD) from None


def _targeted(module: str, weights: Mapping[str, Tensor], adapter: Adapter) -> list[str]:
    """The bare parameters of a module that the adapter is for, such as fused experts. `module` ends in a dot."""
    targets = tuple(f".{target}" for target in adapter.config.get("target_parameters") or ())
    own = (name for name in weights if name.startswith(module) and "." not in name[len(module) :]) if targets else ()
    return [name for name in own if f".{name}".endswith(targets) and len(weights[name].shape) > 1]


def _merge_parameters(
    module: str, layers: Sequence[Mapping[str, Tensor]], weights: Mapping[str, Tensor], adapter: Adapter, wrapper: str
) -> dict[str, Tensor]:
    """PEFT wraps a module once for each of its targeted parameters. The shapes show which layer is for which."""
    pairs = {}
    for name in _targeted(module, weights, adapter):
        *stack, rows, columns = weights[name].shape
        fitting = [
            (found["lora_A.weight"], found["lora_B.weight"])
            for found in layers
            if found.keys() == {"lora_A.weight", "lora_B.weight"}
            if sorted((found["lora_A.weight"].shape[-1], found["lora_B.weight"].shape[0])) == sorted((rows, columns))
        ]
        if len(fitting) != 1 or len(stack) > 1 or weights[name].dtype not in PRECISIONS.values():
            raise UnsupportedError(f"the shapes do not show which LoRA layer belongs to {name}", advice=_INSTEAD)
        pairs[name] = fitting[0]
    if len(pairs) != len(layers):
        raise MissingWeightsError(f"there is no base weight to merge into for {module[:-1]}", advice=_GIVE_BASE)
    stacks = {name: weights[name].shape for name in pairs if len(weights[name].shape) == 3}
    shown = {shape[1] == pairs[name][0].shape[-1] for name, shape in stacks.items() if shape[1] != shape[2]}
    if stacks and len(shown) != 1:  # a module keeps all of its experts the same way round
        raise UnsupportedError(
            f"the shapes do not show which way round {module[:-1]} keeps its experts", advice=_INSTEAD
        )
    return {
        name: _merge_stack(weights[name], a, b, name in stacks and True in shown, adapter, name.removeprefix(wrapper))
        for name, (a, b) in pairs.items()
    }


def _merge_stack(weight: Tensor, a: Tensor, b: Tensor, transposed: bool, adapter: Adapter, key: str) -> Tensor:
    """Expert e has the e-th block of A's rows, and B's columns e, e + experts, e + 2 * experts and so on."""
    *stack, rows, columns = weight.shape
    count = stack[0] if stack else 1
    rank, outputs, inputs = a.shape[0] // count, b.shape[0], a.shape[1]
    scale, parts = adapter.scale(key, rank), []
    for index in range(count):
        own = view(weight.source, weight.dtype, index * rows * columns, (rows, columns), (columns, 1))
        right = view(a.source, a.dtype, index * rank * inputs, (rank, inputs), (inputs, 1))
        left = view(b.source, b.dtype, index, (outputs, rank), (rank * count, count))
        left, right = (_transpose(right), _transpose(left)) if transposed else (left, right)
        parts.append(add_product(own, left, right, scale).source)
    return Tensor(FP32, weight.shape, Chain(parts))


def _transposed_layers(
    weights: Mapping[str, Tensor],
    factors: Mapping[str, Mapping[str, Tensor]],
    adapter: Adapter,
    config: Mapping[str, Any],
) -> set[str]:
    """Those stored as [in, out]. PEFT sets `fan_in_fan_out` for each layer, and saves only the last one's."""
    shown: dict[str, bool | None] = {}
    for module, found in factors.items():
        shape = weights[f"{module}.weight"].shape
        if "lora_A.weight" in found and len(shape) == 2:
            shown[module] = None if shape[0] == shape[1] else shape[0] == found["lora_A.weight"].shape[-1]
    stated = bool(adapter.config.get("fan_in_fan_out"))
    mixed = (not stated) in shown.values()
    for module in [module for module, known in shown.items() if known is None]:
        if config.get("model_type") in _CONV1D_MODELS:
            shown[module] = module.endswith(_CONV1D)
        elif mixed:
            cause = f"does not show whether the square weight of {module} is transposed: some layers are, and some not"
            raise UnsupportedError(cause, file=adapter.file, advice=_INSTEAD)
        else:
            shown[module] = stated
    return {module for module, known in shown.items() if known}


def _matrices(module: str, weight: Tensor, found: Mapping[str, Tensor], transposed: bool) -> tuple[Tensor, Tensor]:
    """The two factors whose product has the weight's elements. A convolution's kernel counts as part of its input."""
    embedding = "lora_embedding_A" in found
    a = found.get("lora_embedding_A" if embedding else "lora_A.weight")
    b = found.get("lora_embedding_B" if embedding else "lora_B.weight")
    if a is None or b is None:
        raise MissingWeightsError(f"the checkpoint has only one of the two LoRA factors of {module}")
    if any(each.dtype not in PRECISIONS.values() for each in (weight, a, b)):
        advice = "Merge it in PEFT, into the model loaded in 16 bits."
        raise UnsupportedError(f"{module} is quantized or of an unusual type ({weight.dtype.name})", advice=advice)
    product, rank = (*b.shape[:1], *a.shape[1:]), a.shape[0] if a.shape else 0
    if (
        not rank
        or b.numel != product[0] * rank
        or weight.shape != (product[::-1] if embedding or transposed else product)
    ):
        cause = (
            f"the LoRA factors of {module} make {list(product)}, which does not fit its weight, {list(weight.shape)}"
        )
        advice = "Give --base the model that the run started from. Grouped convolutions cannot be merged."
        raise UnsupportedError(cause, advice=advice, code="base-mismatch")
    a, b = replace(a, shape=(rank, a.numel // rank)), replace(b, shape=(product[0], rank))
    return (_transpose(a), _transpose(b)) if embedding or transposed else (b, a)


def _transpose(matrix: Tensor) -> Tensor:
    return view(matrix.source, matrix.dtype, 0, matrix.shape[::-1], (1, matrix.shape[1]))
