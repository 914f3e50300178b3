"""ZeRO-1, ZeRO-2 and BF16_Optimizer: each group's parameters end to end, padded, and cut into equal partitions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from shardwright.formats.deepspeed.contents import ZeroOptimizerState
from shardwright.formats.deepspeed.optimizer_files import OptimizerFiles
from shardwright.tensors import Shape, Source, Tensor
from shardwright.transfer.sources import Chain, Slice, Zeros

T = TypeVar("T")


@dataclass(frozen=True)
class FlatGroup:
    """The arithmetic of one group, in elements.

    Attributes:
        shapes: The parameters, in flat order.
        gaps: The padding after each parameter, under `parameter_alignment`. Empty means none.
        alignment: A partition's length is a multiple of this. It was 1 before DeepSpeed 0.5.2.
    """

    shapes: Mapping[str, Shape]
    world_size: int
    gaps: Sequence[int] = ()
    alignment: int = 2

    @cached_property
    def offsets(self) -> dict[str, int]:
        offsets, position = {}, 0
        for (name, shape), gap in zip(self.shapes.items(), self.gaps or [0] * len(self.shapes), strict=True):
            offsets[name] = position
            position += math.prod(shape) + gap
        return offsets

    @cached_property
    def numel(self) -> int:
        """Gaps count; the padding at the end does not."""
        return sum(map(math.prod, self.shapes.values())) + sum(self.gaps)

    @cached_property
    def partition(self) -> int:
        return -(-self.numel // (self.alignment * self.world_size)) * self.alignment

    def used(self, rank: int) -> int:
        """How much of a rank's partition comes before the padding."""
        return min(max(self.numel - rank * self.partition, 0), self.partition)

    def fits(self, rank: int, numel: int) -> bool:
        """Releases differ in how much of the padding they cut off before saving, so any amount may be there."""
        return self.used(rank) <= numel <= self.partition

    def split(self, partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        """Tensors by name, from each rank's partition."""
        dtype = partitions[0].dtype
        width = dtype.itemsize
        whole = Chain(Slice(part.source, 0, self.used(rank) * width) for rank, part in enumerate(partitions))
        return {
            name: Tensor(dtype, shape, Slice(whole, self.offsets[name] * width, math.prod(shape) * width))
            for name, shape in self.shapes.items()
        }

    def join(self, sources: Mapping[str, Source], itemsize: int) -> Source:
        """The whole padded buffer, from each parameter's bytes: `split` backwards. Rank r owns the r-th partition."""
        parts: list[Source] = []
        for name, gap in zip(self.shapes, self.gaps or [0] * len(self.shapes), strict=True):
            parts += [sources[name], Zeros(gap * itemsize)]
        return Chain([*parts, Zeros((self.partition * self.world_size - self.numel) * itemsize)])


def round_robin(items: Sequence[T], world_size: int) -> list[T]:
    """The flat order that `round_robin_gradients` gives a group."""
    return [item for first in range(world_size) for item in items[first::world_size]]


def undo_round_robin(items: Sequence[T], world_size: int) -> list[T]:
    by_origin = dict(zip(round_robin(range(len(items)), world_size), items, strict=True))
    return [by_origin[index] for index in range(len(items))]


def read_flat(
    files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]], release: tuple[int, ...]
) -> ZeroOptimizerState:
    """`param_shapes` has the true flat order. `param_slice_mappings` ignores round robin, so it is never used."""
    gaps = files.first.wrapper.get("param_alignment_paddings") or [()] * len(shapes)
    if any(type(gap) is not int or gap < 0 for group in gaps for gap in group):
        raise ValueError("an impossible gap between parameters")
    alignment = 2 if release >= (0, 5, 2) else 1
    groups = [FlatGroup(each, len(files.places), gap, alignment) for each, gap in zip(shapes, gaps, strict=False)]
    return files.cut(
        [group.shapes for group in groups],
        lambda index, rank, numel: groups[index].fits(rank, numel),
        lambda index, parts: groups[index].split(parts),
    )
