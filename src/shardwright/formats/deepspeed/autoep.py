"""What AutoEP records of the layers that it made, and what its settings say of the blocks that they replaced."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardwright.formats.deepspeed.expert_layers import ExpertLayer
from shardwright.formats.deepspeed.files import unknown_layout
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.huggingface.moe_blocks import MoeBlock, MoeBlocks
from shardwright.serialization.inert import as_dict, as_int, dig
from shardwright.tensors import Tensor

LAYERS, PARTITION_GROUPS = "ds_autoep_layers", "ds_zero_partition_groups"
#: The names of a layer's three parameters.
MATRICES = ("w1", "w2", "w3")
#: Its forms: each expert in a file, or at stage 3 the masters alone, in the optimizer's files.
IN_FILES, PARTITIONED = "per_expert_files", "zero3_partitioned"
_PRESETS_PATTERN = r"model\.layers\.\d+\.mlp"
_SETTINGS = {
    "router": "router_pattern",
    "experts": "expert_pattern",
    "gate_up": "expert_w1",
    "down": "expert_w2",
    "shared": "shared_experts_pattern",
    "shared_gate": "shared_experts_gate_pattern",
}


def layer_entries(model: ModelFile) -> list[dict[str, Any]]:
    return [as_dict(entry) for entry in model.state.get(LAYERS) or model.state.get("autoep_layers") or ()]


def recorded_layers(model: ModelFile, stage_3: bool) -> dict[int, ExpertLayer]:
    """By their numbers among all of the model's MoE layers."""
    layers = {}
    for entry in layer_entries(model):
        experts, degree = as_int(entry["num_experts"]), as_int(entry["ep_size"])
        form = (entry.get("checkpoint_format", IN_FILES), entry.get("checkpoint_format_version"))
        if form != ((PARTITIONED, 1) if stage_3 else (IN_FILES, None)):
            raise unknown_layout(model.path, "AutoEP's experts in another form than Shardwright knows")
        if not 0 < degree <= experts or experts % degree or not _consecutive(entry.get("expert_placement"), experts):
            raise unknown_layout(model.path, "experts that AutoEP did not deal out evenly and in order")
        layers[as_int(entry["moe_layer_id"])] = ExpertLayer(f"{entry['expert_key_prefix']}.", experts, degree, True)
    return layers


def _consecutive(placement: Any, experts: int) -> bool:
    shares = [list(share["experts"]) for share in sorted(dig(placement, "ranks") or (), key=lambda each: each["rank"])]
    dealt = [expert for share in shares for expert in share]
    even = len({*map(len, shares)}) == 1 and len(dealt) == experts
    return placement is None or (even and dealt == [*range(experts)])


def block_prefix(layer: ExpertLayer) -> str:
    return layer.prefix.removesuffix("experts.")


def routers(names: Iterable[str], layers: Iterable[ExpertLayer]) -> set[str]:
    """Those of the names that belong to the routers which AutoEP made."""
    prefixes = tuple(f"{block_prefix(layer)}router." for layer in layers if layer.stacked)
    return {name for name in names if name.startswith(prefixes)}


def router_aliases(names: Collection[str], layers: Iterable[ExpertLayer]) -> dict[str, str]:
    """A layer may list its router a second time, under the block's name for it. The files do not show the tie."""
    blocks, aliases = MoeBlocks({block_prefix(layer): MoeBlock() for layer in layers if layer.stacked}), {}
    for name in names:
        prefix, rest = blocks.split(name)
        child, _, inner = rest.partition(".")
        if prefix and not child.startswith(("router", "shared_experts")) and f"{prefix}router.{inner}" in names:
            aliases[name] = f"{prefix}router.{inner}"
    return aliases


def described_block(settings: Mapping[str, Any], gated: bool) -> MoeBlock | None:
    """From a config's `expert_parallel`. `gated` is whether a gate weighs the shared expert, as only Qwen's does.

    None if the block had three matrices for each expert: AutoEP takes those stacked or in a list, and does not say.
    """
    if settings.get("expert_w3") is not None:
        return None
    qwen = gated or str(settings.get("preset_model")).startswith("qwen")
    given = {part: settings[key] for part, key in _SETTINGS.items() if settings.get(key)}
    return MoeBlock(**({"shared": "shared_expert"} if qwen else {}) | {part: str(name) for part, name in given.items()})


def replaced_blocks(layers: Iterable[ExpertLayer], names: Collection[str], settings: Mapping[str, Any]) -> MoeBlocks:
    """`names` are those of the model with AutoEP's layers in it."""
    prefixes = [block_prefix(layer) for layer in layers if layer.stacked]
    found = {prefix: described_block(settings, f"{prefix}shared_experts_gate.weight" in names) for prefix in prefixes}
    return MoeBlocks({prefix: block for prefix, block in found.items() if block})


def replaceable_blocks(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> MoeBlocks:
    """The blocks of a model that AutoEP replaces under these settings, if their experts lie as in its presets."""
    plain = described_block(settings, gated=False)
    if plain is None:
        return MoeBlocks()
    pattern = re.compile(str(settings.get("moe_layer_pattern") or _PRESETS_PATTERN))
    prefixes = [name.removesuffix(plain.fused) for name in tensors if name.endswith(f".{plain.fused}")]
    return MoeBlocks(
        (prefix, described_block(settings, f"{prefix}{plain.shared_gate}.weight" in tensors) or plain)
        for prefix in prefixes
        if pattern.fullmatch(prefix[:-1]) and is_replaceable(tensors, prefix, plain)
    )


def is_replaceable(tensors: Mapping[str, Tensor], prefix: str, block: MoeBlock) -> bool:
    """Whether these have a router there, and stacked experts whose matrices are not transposed."""
    fused, down = tensors.get(prefix + block.fused), tensors.get(f"{prefix}{block.experts}.{block.down}")
    if not fused or not down or len(down.shape) != 3 or f"{prefix}{block.router}.weight" not in tensors:
        return False
    experts, width, inner = down.shape
    return fused.shape == (experts, 2 * inner, width)
