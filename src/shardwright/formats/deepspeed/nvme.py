"""ZeRO-3 with NVMe offload: the optimizer files hold empty tensors, and the data is in raw swap files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.files import SWAP_FOLDER, Shards, missing_files, unknown_layout
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import ZERO3_MASTERS, OptimizerFiles
from shardwright.formats.deepspeed.zero3 import SubGroup
from shardwright.serialization.inert import Call, dig
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Tensor
from shardwright.transfer.sources import Stored
from shardwright.transfer.verifier import Record

_ID = re.compile(r"[\w-]{1,200}")


def swap_in(files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]], shards: Shards, model: ModelFile) -> bool:
    """Put each swap file in the place of the empty tensor that stands for it. False if none was swapped out."""
    first, swaps = files.first, _SwapFiles(shards, model, len(files.places))
    for index, (buffer, members) in enumerate(zip(files.buffers, shapes, strict=False)):
        numel = SubGroup(members, len(files.places)).partition
        pickled = first.states[index] if len(first.states) == len(files.buffers) else {}
        swap_id = _swap_id(first.wrapper[ZERO3_MASTERS][index])
        buffer.masters = [swaps.tensor(part, rank, swap_id, numel) for rank, part in enumerate(buffer.masters)]
        for key, parts in buffer.states.items():
            swap_id = _swap_id(pickled.get(key))
            parts[:] = [part and swaps.tensor(part, rank, swap_id, numel) for rank, part in enumerate(parts)]
    if swaps.absent:
        raise missing_files(shards.folder, "swap file", swaps.absent)
    return swaps.used


def _swap_id(pickled: Any) -> str | None:
    """The `ds_id` attribute of a pickled tensor, which names its swap file."""
    name = dig(pickled.args[-1], "ds_id") if isinstance(pickled, Call) and pickled.args else None
    return str(name) if name is not None and _ID.fullmatch(str(name)) else None


class _SwapFiles:
    def __init__(self, shards: Shards, model: ModelFile, world_size: int) -> None:
        self._shards, self._root, self._world_size = shards, shards.folder / SWAP_FOLDER, world_size
        self._mp_size = model.state.get("mp_world_size", 1)
        self.absent: list[str] = []
        self.used = False

    def tensor(self, part: Tensor, rank: int, swap_id: str | None, numel: int) -> Tensor:
        """Small tensors are never swapped, and stay as they are."""
        if part.numel or not numel:
            return part
        if swap_id is None:
            if self._root.is_dir():
                raise unknown_layout(self._root, "swap files from a release that did not record which is which")
            return part
        self.used = True
        file = self._find(rank, f"{swap_id}.tensor.swp")
        if file is None:
            return part
        size = numel * part.dtype.itemsize  # the file goes on to a whole number of disk blocks
        if file.size() < size:
            raise DamagedError(f"is cut short: it has {file.size():,} of {size:,} bytes", file=file, code="file-cut")
        return Tensor(part.dtype, (numel,), Stored(Record(file, 0, size, None, swap_id)))

    def _find(self, rank: int, name: str) -> StoragePath | None:
        """Folders are numbered by global rank. Early releases had none, so their ranks overwrote each other."""
        split_by_tensor = not self._shards.sequence_parallel
        folder = f"rank{rank * self._mp_size + self._shards.mp_rank if split_by_tensor else rank:02}"
        if (file := self._root / folder / name).is_file():
            return file
        if (file := self._root / name).is_file():
            if self._world_size * self._mp_size > 1:
                raise unknown_layout(self._root, "swap files of several ranks, copied over each other into one folder")
            return file
        self.absent.append(f"{SWAP_FOLDER}/{folder}/{name}")
        return None
