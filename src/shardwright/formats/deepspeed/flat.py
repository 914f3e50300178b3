"""ZeRO-1, ZeRO-2 and BF16_Optimizer: each group's parameters end to end, padded, and cut into equal partitions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from shardwright.formats.deepspeed.contents import ZeroOptimizerState
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon, offloaded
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

    def matrices(self, rank: int) -> list[str]:
        """The parameters that start in a rank's partition or reach into it. Muon keeps their whole momentum there."""
        low, high = rank * self.partition, (rank + 1) * self.partition
        return [
            name
            for name, offset in self.offsets.items()
            if low <= offset < high or offset < low < offset + math.prod(self.shapes[name])
        ]

    def matrices_numel(self, rank: int) -> int:
        return sum(math.prod(self.shapes[name]) for name in self.matrices(rank))

    def partition_of(self, matrices: Tensor, rank: int) -> Tensor:
        """A rank's partition, from its `matrices` end to end. Of a matrix, only its own elements need be right."""
        width, low = matrices.dtype.itemsize, rank * self.partition
        parts: list[Source] = []
        begins, filled = 0, low
        for name in self.matrices(rank):
            offset, numel = self.offsets[name], math.prod(self.shapes[name])
            start, stop = max(offset, low), min(offset + numel, low + self.partition)
            own = Slice(matrices.source, (begins + start - offset) * width, (stop - start) * width)
            parts += [Zeros((start - filled) * width), own]
            begins, filled = begins + numel, stop
        rest = Zeros((low + self.partition - filled) * width)
        return Tensor(matrices.dtype, (self.partition,), Chain([*parts, rest]))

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
    for index in (index for settings, members in files.first.groups if is_muon(settings) for index in members):
        if index < min(len(groups), len(files.buffers)) and (parts := files.buffers[index].states.get(MOMENTUM)):
            parts[:] = _momentum_partitions(groups[index], parts, offloaded(files.first.top.get("ds_config")))
    return files.cut(
        [group.shapes for group in groups],
        lambda index, rank, numel: groups[index].fits(rank, numel),
        lambda index, parts: groups[index].split(parts),
    )


def _momentum_partitions(
    group: FlatGroup, parts: Sequence[Tensor | None], offloads: bool | None
) -> Sequence[Tensor | None]:
    """Muon's momentum as partitions, if it is stored as whole matrices. A rank with only padding then has none."""
    sizes = [part.shape if part else (0,) for part in parts]
    first = next(filter(None, parts), None)
    if first is None or sizes != [(group.matrices_numel(rank),) for rank in range(len(parts))]:
        return parts
    # Where both forms have these sizes they are one and the same, unless there are gaps between the parameters.
    if set(sizes) == {(group.partition,)} and any(group.gaps) and offloads is not False:
        return parts if offloads else [None] * len(parts)
    return [group.partition_of(part or Tensor(first.dtype, (0,), Zeros(0)), rank) for rank, part in enumerate(parts)]
