"""A model's MoE blocks under their own names, and under those of the layer that AutoEP puts in their place.

AutoEP calls the router's matrix `router.gate.weight`, and cuts each expert's `gate_up_proj` into `w1` and `w3`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.errors import UnsupportedError
from shardwright.tensors import FP32, Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.sources import Chain, Slice

GATE, DOWN, UP = "experts.w1", "experts.w2", "experts.w3"
ROUTER = "router.gate.weight"
#: The model types that DeepSpeed's presets are for, and whether their blocks list the experts before the router.
EXPERTS_FIRST = {
    "mixtral": False,
    "qwen2_moe": False,
    "qwen3_moe": True,
    "qwen3_5_moe_text": False,
    "deepseek_v2": True,
    "deepseek_v3": True,
    "minimax_m3_vl_text": False,
}


@dataclass(frozen=True)
class MoeBlock:
    """What the model's own block calls its parts."""

    router: str = "gate"
    experts: str = "experts"
    gate_up: str = "gate_up_proj"
    down: str = "down_proj"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"

    @property
    def fused(self) -> str:
        return f"{self.experts}.{self.gate_up}"

    def own_name(self, replaced: str) -> str:
        """For a name inside AutoEP's layer. That layer may list its router again, under the name that it had."""
        child, dot, rest = replaced.partition(".")
        experts = {GATE: self.fused, UP: self.fused, DOWN: f"{self.experts}.{self.down}"}
        if replaced in experts or not dot:
            return experts.get(replaced, replaced)
        if shared := {"shared_experts": self.shared, "shared_experts_gate": self.shared_gate}.get(child):
            return f"{shared}.{rest}"
        return f"{self.router}.{rest.removeprefix('gate.')}"

    def replaced_names(self, own: str) -> list[str]:
        """`own_name` backwards."""
        child, _, rest = own.partition(".")
        if child == self.router:
            return [f"router.gate.{rest}" if rest in ("weight", "bias") else f"router.{rest}"]
        if shared := {self.shared: "shared_experts", self.shared_gate: "shared_experts_gate"}.get(child):
            return [f"{shared}.{rest}"]
        return {self.fused: [GATE, UP], f"{self.experts}.{self.down}": [DOWN]}.get(own, [own])


class MoeBlocks(dict[str, MoeBlock]):
    """The blocks that AutoEP replaces, each by the prefix of its names."""

    def split(self, name: str) -> tuple[str, str]:
        """The prefix of the block that a name lies in, or "", and the rest."""
        end = len(name)
        while self and (end := name.rfind(".", 0, end)) > 0:
            if name[: end + 1] in self:
                return name[: end + 1], name[end + 1 :]
        return "", name

    def own_name(self, name: str) -> str:
        prefix, rest = self.split(name)
        return prefix + self[prefix].own_name(rest) if prefix else name

    def replaced_names(self, name: str) -> list[str]:
        prefix, rest = self.split(name)
        return [prefix + each for each in self[prefix].replaced_names(rest)] if prefix else [name]

    def restored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """AutoEP's tensors, each with all of its experts, as the model's own blocks hold them."""
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            prefix, rest = self.split(name)
            if prefix and rest in (GATE, UP):
                if not {prefix + GATE, prefix + UP} <= tensors.keys():
                    cause = f"only one of {prefix}{GATE} and {prefix}{UP} was trained, and the model has them as one"
                    raise UnsupportedError(cause, advice="Train both or neither.")
                if rest == GATE:
                    found[self.own_name(name)] = _fuse(tensor, tensors[prefix + UP])
            else:
                found.setdefault(self.own_name(name), tensor)
        return found

    def replaced(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`restored` backwards."""
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            names = self.replaced_names(name)
            found |= zip(names, _halves(tensor) if names[1:] else [tensor], strict=True)
        return found


def _fuse(gate: Tensor, up: Tensor) -> Tensor:
    if gate.dtype != up.dtype:
        gate, up = cast(gate, FP32), cast(up, FP32)
    experts, rows, columns = gate.shape
    size = rows * columns * gate.dtype.itemsize
    source = Chain(Slice(half.source, expert * size, size) for expert in range(experts) for half in (gate, up))
    return Tensor(gate.dtype, (experts, 2 * rows, columns), source)


def _halves(fused: Tensor) -> list[Tensor]:
    experts, rows, columns = fused.shape
    size = rows // 2 * columns * fused.dtype.itemsize
    sources = (Chain(Slice(fused.source, (2 * e + half) * size, size) for e in range(experts)) for half in (0, 1))
    return [Tensor(fused.dtype, (experts, rows // 2, columns), source) for source in sources]
