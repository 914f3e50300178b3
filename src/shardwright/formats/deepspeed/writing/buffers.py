"""Where a job puts each parameter: its flat buffers, and each rank's part of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from shardwright.formats.deepspeed.flat import FlatGroup, round_robin
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon
from shardwright.formats.deepspeed.writing.groups import MASTER
from shardwright.formats.deepspeed.writing.placement import PlacedGroup
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.formats.deepspeed.zero3 import SubGroup, sub_groups
from shardwright.serialization.inert import Call, Global, ordered_dict
from shardwright.tensors import DType, Shape, Source, Tensor
from shardwright.transfer.sources import Chain, Slice

_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_ALIGNMENT = 16  # bytes, under `parameter_alignment`


class Buffer(ABC):
    """One flat buffer of a group. `shapes` is in flat order. Ranks are data-parallel ranks."""

    def __init__(self, placed: PlacedGroup, shapes: Mapping[str, Shape]) -> None:
        self.placed, self.group, self.shapes = placed, placed.shares[0], shapes
        self._sources = [
            {key: {name: found[name].source for name in shapes} for key, found in share.tensors.items()}
            for share in placed.shares
        ]

    def part(self, key: str, rank: int) -> Tensor:
        """A rank's partition of the masters or of one state, with its padding."""
        dtype = self._dtype(key)
        source = self._part(key, *self.placed.place(rank))
        return Tensor(dtype, (source.size // dtype.itemsize,), source)

    def state(self, rank: int) -> dict[str, Tensor]:
        """What the optimizer keeps for a rank's partition, besides scalars."""
        return {key: self.part(key, rank) for key in self.group.tensors if key != MASTER}

    def _dtype(self, key: str) -> DType:
        return self.group.tensors[key][next(iter(self.shapes))].dtype

    @abstractmethod
    def _part(self, key: str, share: int, partition: int) -> Source: ...


class GroupBuffer(Buffer):
    """Stages 1 and 2: a whole group."""

    def __init__(self, placed: PlacedGroup, job: TargetJob, dtype: DType) -> None:
        shapes = placed.shares[0].shapes
        names = round_robin(list(shapes), placed.ranks) if job.round_robin else shapes
        super().__init__(placed, {name: shapes[name] for name in names})
        step = _ALIGNMENT // dtype.itemsize if job.aligned else 1
        gaps = [-math.prod(shape) % step for shape in self.shapes.values()]
        self.layout = FlatGroup(self.shapes, placed.ranks, [*gaps[:-1], 0])
        self._whole = [
            {key: self.layout.join(found, self._dtype(key).itemsize) for key, found in share.items()}
            for share in self._sources
        ]
        # DeepSpeed's slice maps ignore round robin unless there are gaps, and so must ours: `order` relies on it.
        self._mapped = self.layout if any(self.layout.gaps) else FlatGroup(shapes, placed.ranks)
        self.whole_momentum = is_muon(self.group.settings) and not (job.bf16_optimizer or job.offloads)

    def state(self, rank: int) -> dict[str, Tensor]:
        state, (share, partition) = super().state(rank), self.placed.place(rank)
        if self.whole_momentum and (cut := state.pop(MOMENTUM, None)) and (names := self.layout.matrices(partition)):
            source = Chain(self._sources[share][MOMENTUM][name] for name in names)
            state[MOMENTUM] = Tensor(cut.dtype, (source.size // cut.dtype.itemsize,), source)
        return state

    def _part(self, key: str, share: int, partition: int) -> Source:
        size = self.layout.partition * self._dtype(key).itemsize
        return Slice(self._whole[share][key], partition * size, size)

    def used(self, rank: int) -> int:
        """How much of a rank's partition comes before the padding."""
        return self.layout.used(self.placed.place(rank)[1])

    def slice_map(self, rank: int) -> Call:
        """This group's entry in a rank's `param_slice_mappings`, which `ds_to_universal` reads."""
        low, entries = self.placed.place(rank)[1] * self.layout.partition, dict[str, Any]()
        for name, shape in self.group.shapes.items():
            offset = self._mapped.offsets[name]
            start, stop = max(offset, low), min(offset + math.prod(shape), low + self.layout.partition)
            if start < stop:
                entries[name] = Call(_FRAGMENT, new=True, state={"numel": stop - start, "start": start - low})
        return ordered_dict(entries)


class SubGroupBuffer(Buffer):
    """Stage 3: one sub-group."""

    def __init__(self, placed: PlacedGroup, layout: SubGroup) -> None:
        super().__init__(placed, layout.shapes)
        self.layout = layout

    def _part(self, key: str, share: int, partition: int) -> Source:
        return self.layout.join(self._sources[share][key], self._dtype(key).itemsize, partition)


def buffers_for(groups: Sequence[PlacedGroup], job: TargetJob, dtypes: Mapping[str, DType]) -> list[Buffer]:
    """`dtypes` are the parameters' types in the model, by default the job's. ZeRO-3 gives each its own sub-groups."""

    def dtype(name: str) -> DType:
        return dtypes.get(name, job.precision)

    if job.stage < 3:
        return [GroupBuffer(placed, job, dtype(next(iter(placed.shares[0].shapes)))) for placed in groups]
    return [
        SubGroupBuffer(placed, layout)
        for placed in groups
        for _, same in groupby(placed.shares[0].shapes.items(), lambda item: dtype(item[0]))
        for layout in sub_groups(dict(same), placed.ranks, job.sub_group_size)
    ]
