"""ZeRO-3: each parameter is cut into one equal piece for each rank, and a rank's pieces lie end to end."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate

from shardwright.formats.deepspeed.contents import ZeroOptimizerState
from shardwright.formats.deepspeed.files import mixed
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.formats.deepspeed.optimizer_files import OptimizerFiles
from shardwright.formats.deepspeed.shares import is_mine
from shardwright.serialization.pickled_tensors import as_tensor
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Source, Tensor
from shardwright.transfer.sources import Chain, Slice, Stored, Striped, Zeros
from shardwright.transfer.stripes import Cut, Partition
from shardwright.transfer.verifier import Record


def piece_numel(shape: Shape, world_size: int) -> int:
    return -(-math.prod(shape) // world_size)


def piece(source: Source, itemsize: int, world_size: int, rank: int) -> Source:
    """A rank's piece of one parameter, padded with zeros."""
    size = piece_numel((source.size // itemsize,), world_size) * itemsize
    start = min(rank * size, source.size)
    real = Slice(source, start, min(size, source.size - start))
    return real if real.size == size else Chain([real, Zeros(size - real.size)])


@dataclass(frozen=True)
class SubGroup:
    """The arithmetic of one flat buffer, in elements."""

    shapes: Mapping[str, Shape]
    world_size: int

    @property
    def partition(self) -> int:
        """The same on every rank."""
        return self._starts[-1]

    def split(self, partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        """Tensors by name, from each rank's buffer. Padding is uninitialised memory, and is left out."""
        dtype, parts = partitions[0].dtype, [part.source for part in partitions]
        tensors, offset = {}, 0
        for name, shape in self.shapes.items():
            stripe = piece_numel(shape, self.world_size) * dtype.itemsize
            tensors[name] = Tensor(dtype, shape, Striped(parts, offset, stripe, math.prod(shape) * dtype.itemsize))
            offset += stripe
        return tensors

    def join(self, sources: Mapping[str, Source], itemsize: int, rank: int) -> Source:
        """One rank's buffer, from each parameter's bytes: `split` backwards."""
        return Partition(Cut(sources, self._names, self._starts, itemsize, self.world_size), rank)

    @cached_property
    def _names(self) -> list[str]:
        return list(self.shapes)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((piece_numel(shape, self.world_size) for shape in self.shapes.values()), initial=0))


def sub_groups(shapes: Mapping[str, Shape], world_size: int, sub_group_size: float) -> list[SubGroup]:
    """How DeepSpeed divides one group of one dtype: a sub-group closes once its pieces reach `sub_group_size`."""
    if sub_group_size >= SubGroup(shapes, world_size).partition:
        return [SubGroup(shapes, world_size)]
    members: list[dict[str, Shape]] = []
    filled = sub_group_size
    for name, shape in shapes.items():
        if filled >= sub_group_size:
            members.append({})
            filled = 0
        members[-1][name] = shape
        filled += piece_numel(shape, world_size)
    return [SubGroup(each, world_size) for each in members]


def read_zero3(files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]]) -> ZeroOptimizerState:
    groups = [SubGroup(each, len(files.places)) for each in shapes]
    return files.cut(
        shapes,
        lambda index, _rank, numel: numel == groups[index].partition,
        lambda index, parts: groups[index].split(parts),
    )


def read_frozen(first: ModelFile, paths: Sequence[StoragePath]) -> dict[str, Tensor]:
    """Frozen parameters, of which each rank's model file has a piece. `places` are those files, by rank."""
    shapes = shapes_of(first.state.get("frozen_param_shapes"))
    dtypes = {name: as_tensor(value).dtype for name, value in first.fragments.items()}
    mine = (path for rank, path in enumerate(paths) if rank and is_mine(rank, len(paths)))
    opened = opening_ahead(ModelFile, mine, 16)  # their pickles are long

    @cache
    def find(rank: int) -> None:
        path = paths[rank]
        model = opened(path) if rank else first
        if model.step != first.step:
            raise mixed(path, "step", model.step, first.step, first.path)
        with interpreting(path):
            fragments = model.fragments
            for name, found in pieces.items():
                fragment = as_tensor(fragments[name])
                here = (fragment.dtype.name, fragment.numel)
                wanted = (dtypes[name].name, piece_numel(shapes[name], len(paths)))
                if here != wanted:
                    raise mixed(path, f"piece of {name}", here, wanted, first.path)
                found.put(rank, fragment.source)

    pieces: dict[str, _Pieces] = {name: _Pieces(paths, name, find) for name in shapes if name in dtypes}
    for rank in range(len(paths) if pieces else 0):
        if is_mine(rank, len(paths)):
            find(rank)
    tensors = {}
    for name, found in pieces.items():
        shape, width = shapes[name], dtypes[name].itemsize
        stripe = piece_numel(shape, len(paths)) * width
        tensors[name] = Tensor(dtypes[name], shape, Striped(found, 0, stripe, math.prod(shape) * width))
    return tensors


class _Pieces(Sequence[Source]):
    """Where one frozen parameter's pieces are, as rows of numbers: there can be a million in a checkpoint.

    `find` makes sure that a rank's piece has been `put`.
    """

    _UNCHECKED = -1

    def __init__(self, paths: Sequence[StoragePath], name: str, find: Callable[[int], None]) -> None:
        self._places, self._name, self._find = paths, f"of {name}", find
        self._rows = array("q", [0]) * (3 * len(paths))
        self._unusual: dict[int, Source] = {}

    def put(self, rank: int, source: Source) -> None:
        if isinstance(source, Slice) and isinstance(source.source, Stored) and source.size == source.source.size:
            record = source.source.record
            crc = self._UNCHECKED if record.crc is None else record.crc
            self._rows[3 * rank : 3 * rank + 3] = array("q", (record.start, record.size, crc))
        else:
            self._unusual[rank] = source

    def __len__(self) -> int:
        return len(self._rows) // 3

    def __getitem__(self, rank: int) -> Source:  # type: ignore[override]
        self._find(rank)
        if rank in self._unusual:
            return self._unusual[rank]
        path, (start, size, crc) = self._places[rank], self._rows[3 * rank : 3 * rank + 3]
        return Stored(Record(path, start, size, None if crc == self._UNCHECKED else crc, self._name))
