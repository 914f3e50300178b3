"""Where a job puts each parameter: its flat buffers, and each rank's part of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from shardwright.formats.deepspeed.flat import FlatGroup, round_robin
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.formats.deepspeed.zero3 import SubGroup, sub_groups
from shardwright.serialization.inert import Call, Global, ordered_dict
from shardwright.tensors import DType, Shape, Source, Tensor
from shardwright.transfer.sources import Slice

_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_ALIGNMENT = 16  # bytes, under `parameter_alignment`


class Buffer(ABC):
    """One flat buffer of group `number`. `shapes` is in flat order."""

    def __init__(self, number: int, group: ParameterGroup, shapes: Mapping[str, Shape]) -> None:
        self.number, self.group, self.shapes = number, group, shapes
        self._sources = {key: {name: found[name].source for name in shapes} for key, found in group.tensors.items()}

    def part(self, key: str, rank: int) -> Tensor:
        """A rank's partition of the masters or of one state, with its padding."""
        dtype = self._dtype(key)
        source = self._part(key, rank)
        return Tensor(dtype, (source.size // dtype.itemsize,), source)

    def _dtype(self, key: str) -> DType:
        return self.group.tensors[key][next(iter(self.shapes))].dtype

    @abstractmethod
    def _part(self, key: str, rank: int) -> Source: ...


class GroupBuffer(Buffer):
    """Stages 1 and 2: a whole group."""

    def __init__(self, number: int, group: ParameterGroup, job: TargetJob, dtype: DType) -> None:
        names = round_robin(list(group.shapes), job.world_size) if job.round_robin else group.shapes
        super().__init__(number, group, {name: group.shapes[name] for name in names})
        step = _ALIGNMENT // dtype.itemsize if job.aligned else 1
        gaps = [-math.prod(shape) % step for shape in self.shapes.values()]
        self.layout = FlatGroup(self.shapes, job.world_size, [*gaps[:-1], 0])
        self._whole = {key: self.layout.join(found, self._dtype(key).itemsize) for key, found in self._sources.items()}
        # DeepSpeed's slice maps ignore round robin unless there are gaps, and so must ours: `order` relies on it.
        self._mapped = self.layout if any(self.layout.gaps) else FlatGroup(group.shapes, job.world_size)

    def _part(self, key: str, rank: int) -> Source:
        size = self.layout.partition * self._dtype(key).itemsize
        return Slice(self._whole[key], rank * size, size)

    def slice_map(self, rank: int) -> Call:
        """This group's entry in a rank's `param_slice_mappings`, which `ds_to_universal` reads."""
        low, entries = rank * self.layout.partition, dict[str, Any]()
        for name, shape in self.group.shapes.items():
            offset = self._mapped.offsets[name]
            start, stop = max(offset, low), min(offset + math.prod(shape), low + self.layout.partition)
            if start < stop:
                entries[name] = Call(_FRAGMENT, new=True, state={"numel": stop - start, "start": start - low})
        return ordered_dict(entries)


class SubGroupBuffer(Buffer):
    """Stage 3: one sub-group."""

    def __init__(self, number: int, group: ParameterGroup, layout: SubGroup) -> None:
        super().__init__(number, group, layout.shapes)
        self.layout = layout

    def _part(self, key: str, rank: int) -> Source:
        return self.layout.join(self._sources[key], self._dtype(key).itemsize, rank)


def buffers_for(groups: Sequence[ParameterGroup], job: TargetJob, dtypes: Mapping[str, DType]) -> list[Buffer]:
    """`dtypes` are the parameters' types in the model. ZeRO-3 gives each type its own sub-groups."""
    if job.stage < 3:
        return [
            GroupBuffer(number, group, job, dtypes[next(iter(group.shapes))]) for number, group in enumerate(groups)
        ]
    return [
        SubGroupBuffer(number, group, layout)
        for number, group in enumerate(groups)
        for _, names in groupby(group.shapes, dtypes.get)
        for layout in sub_groups({name: group.shapes[name] for name in names}, job.world_size, job.sub_group_size)
    ]
