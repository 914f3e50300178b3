"""Which experts each rank holds. The reader, the writer and a job's resume all go by this.

DeepSpeed MoE gives each expert parameters of its own, and a rank numbers those that it holds from 0. AutoEP stacks a
rank's experts along the first axis of three parameters. Either way, a rank holds consecutive experts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.formats.deepspeed.holdings import Cut, Holding
from shardwright.tensors import Shape

#: What comes before an expert's number in the names of DeepSpeed MoE.
NUMBERED = "deepspeed_moe.experts.deepspeed_experts."
#: The setting for `ExpertRanks.data_first`.
DATA_FIRST = "use_data_before_expert_parallelism"


@dataclass(frozen=True)
class ExpertRanks:
    """`world_size` ranks, which split a layer's experts into `degree` shares.

    Attributes:
        data_first: Neighbouring ranks hold the same share, not different ones.
    """

    world_size: int
    degree: int
    data_first: bool = False

    @property
    def copies(self) -> int:
        """How many ranks hold each share. ZeRO cuts its state among them."""
        return self.world_size // self.degree

    def holders(self, share: int) -> range:
        if self.data_first:
            return range(share * self.copies, (share + 1) * self.copies)
        return range(share, self.world_size, self.degree)

    def share_of(self, rank: int) -> int:
        return rank // self.copies if self.data_first else rank % self.degree


class Stretch(NamedTuple):
    """A rank's parameter in the whole model: the elements from `start` on of the tensor `name`, which has `shape`."""

    name: str
    shape: Shape
    start: int


@dataclass(frozen=True)
class ExpertLayer:
    """One MoE layer.

    Attributes:
        prefix: What the names of its experts' tensors begin with.
        degree: How many shares its experts are split into.
        stacked: It is AutoEP's.
    """

    prefix: str
    experts: int
    degree: int = 1
    stacked: bool = False

    @property
    def per_share(self) -> int:
        return self.experts // self.degree

    def number(self, name: str) -> tuple[int, str]:
        """Under DeepSpeed MoE: the expert in a name, and the name inside that expert."""
        number, _, rest = name.removeprefix(self.prefix).partition(".")
        return int(number), rest

    def stretch(self, name: str, shape: Shape, share: int) -> Stretch:
        """Where the parameter lies that a holder of `share` has under this name and shape."""
        if self.stacked:
            if shape[:1] != (self.per_share,):
                raise ValueError(f"{name} has the shape {shape}, for {self.per_share} experts")
            return Stretch(name, (self.experts, *shape[1:]), share * math.prod(shape))
        number, rest = self.number(name)
        return Stretch(f"{self.prefix}{share * self.per_share + number}.{rest}", shape, 0)

    def holding(self, name: str, share: int) -> tuple[str, Holding] | None:
        """`stretch` backwards: a holder's name for what it has of a whole tensor, if it has any."""
        first = share * self.per_share
        if self.stacked:
            return name, Holding(name, [Cut(0, [(first, first + self.per_share)])])
        number, rest = self.number(name)
        held = first <= number < first + self.per_share
        return (f"{self.prefix}{number - first}.{rest}", Holding(name)) if held else None


def expert_prefix(name: str) -> str:
    """The prefix of its layer, if this is the name of an expert's tensor."""
    head, numbered, _ = name.rpartition(NUMBERED)
    return head + numbered if numbered else name[: name.rfind(".") + 1]


class ExpertLayers(list[ExpertLayer]):
    """A model's MoE layers, in its order. That numbers them in the names of their files."""

    def __init__(self, layers: Iterable[ExpertLayer] = ()) -> None:
        super().__init__(layers)
        self._by_prefix = {layer.prefix: layer for layer in self}

    def of(self, name: str) -> ExpertLayer | None:
        """The layer, if this is a tensor of its experts."""
        return self._by_prefix.get(expert_prefix(name))

    def holding(self, name: str, share: int) -> tuple[str, Holding] | None:
        """Every rank has what is no expert's."""
        layer = self.of(name)
        return layer.holding(name, share) if layer else (name, Holding(name))

    @property
    def degree(self) -> int:
        """The largest."""
        return max((layer.degree for layer in self), default=1)

    @property
    def stacked(self) -> bool:
        return any(layer.stacked for layer in self)
