"""Experts that transformers 5 stacks into one tensor in memory, and keeps apart in files.

`gate_up_proj` is [experts, 2 * inner, hidden], each expert's gate above its up projection, and
`down_proj` is [experts, hidden, inner]. So each published tensor is one stretch of bytes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardwright.tensors import Tensor
from shardwright.transfer.sources import Chain, Slice

_NAMED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_NUMBERED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}

#: Model types whose published names differ from the live ones in the experts alone.
NAMED_EXPERTS = frozenset(
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 flex_olmo glm4_moe glm4_moe_lite "  # noqa: SIM905
    "glm4v_moe glm_moe_dsa jamba longcat_flash olmoe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe "
    "qwen3_next solar_open".split()
)
#: Likewise, but with Mixtral's numbered projections, under `block_sparse_moe` in place of `mlp`.
NUMBERED_EXPERTS = frozenset({"minimax", "minimax_m2", "mixtral"})

_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")
_FIRST_EXPERT = re.compile(r"(.+\.experts)\.0\.(gate_proj|w1)\.weight")


def split_experts(weights: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """One tensor for each projection of each expert, as `save_pretrained` writes them."""
    if model_type not in NAMED_EXPERTS | NUMBERED_EXPERTS:
        return dict(weights)
    numbered = model_type in NUMBERED_EXPERTS
    result = {}
    for live_name, tensor in weights.items():
        name = live_name.replace(".mlp.", ".block_sparse_moe.") if numbered else live_name
        stack = _STACK.fullmatch(name)
        parts = (_NUMBERED if numbered else _NAMED)[stack[2]] if stack else ()
        if stack is None or len(tensor.shape) != 3 or tensor.shape[1] % len(parts) or not tensor.numel:
            result[name] = tensor
            continue
        experts, rows, columns = tensor.shape
        size = tensor.nbytes // (experts * len(parts))
        for index in range(experts * len(parts)):
            expert, part = divmod(index, len(parts))
            piece = Tensor(tensor.dtype, (rows // len(parts), columns), Slice(tensor.source, index * size, size))
            result[f"{stack[1]}.{expert}.{parts[part]}.weight"] = piece
    return result


def fuse_experts(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `split_experts`, for each layer whose experts are all there and alike."""
    result = dict(weights)
    numbers = defaultdict(set)
    for name in weights:
        if match := re.match(r"(.+\.experts)\.(\d+)\.", name):
            numbers[match[1]].add(match[2])
    for first in filter(None, map(_FIRST_EXPERT.fullmatch, weights)):
        layer = first[1]
        for stack, parts in (_NUMBERED if first[2] == "w1" else _NAMED).items():
            names = [f"{layer}.{expert}.{part}.weight" for expert in range(len(numbers[layer])) for part in parts]
            if _alike([weights.get(name) for name in names]):
                pieces = [result.pop(name) for name in names]
                rows, columns = pieces[0].shape
                shape = (len(numbers[layer]), rows * len(parts), columns)
                result[f"{layer}.{stack}"] = Tensor(pieces[0].dtype, shape, Chain(piece.source for piece in pieces))
    if len(result) == len(weights):
        return result
    return {name.replace(".block_sparse_moe.", ".mlp."): tensor for name, tensor in result.items()}


def _alike(pieces: Sequence[Tensor | None]) -> bool:
    kinds = {(piece.dtype, piece.shape) if piece else None for piece in pieces}
    return len(kinds) == 1 and all(kind and len(kind[1]) == 2 for kind in kinds)
