"""The note that `prune --thin` leaves in a save's folder, so that the absent shards are not taken for damage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.checkpoint.manifest import THINNED_NAME, read_tail
from shardwright.checksums import crc32
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.huggingface.moe_blocks import MoeBlock
from shardwright.runs.saves import Save
from shardwright.serialization.safetensors import read_safetensors
from shardwright.serialization.weights import is_weights_file, read_weights
from shardwright.storage.documents import JsonFormat
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.transfer.sources import Slice, Stored
from shardwright.transfer.verifier import Record


@dataclass(frozen=True)
class Contents:
    """What the shards and the manifest said of the weights. Most of it is as in `Weights`.

    Attributes:
        trained_known: `frozen` has every parameter that was not trained.
        model: The job's record of the model.
        companions: The folders inside the save that may hold the model's config and tokenizer.
    """

    tied: dict[str, str] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    frozen_saved: bool | None = None
    trained_known: bool = False
    ambiguous: bool = False
    model: dict[str, Any] | None = None
    buffers_known: bool = True
    foreign: str | None = None
    published: bool = False
    companions: list[str] = field(default_factory=list)
    restored: dict[str, MoeBlock] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any({"", ".."} & set(name.split("/")) for name in self.companions):
            raise ValueError("it names a folder outside the save")


@dataclass(frozen=True)
class Thinned:
    """The file with the weights, its size and its CRC-32. Release 0.1 wrote no more than these.

    Attributes:
        keys: Those by which later saves knew this one.
        inside: The file is in the tag folder. Otherwise it is in the save's `path`.
        replaces_shards: The shards with the weights go too, and not only the optimizer's.
        shards: The `fingerprints` of all that it had.
        rounded_to: The type of the file's weights, if the save had them in a wider one.
    """

    weights: str
    size: int
    crc: int
    contents: Contents | None = None
    keys: tuple[str, ...] = ()
    step: int | None = None
    inside: bool = False
    replaces_shards: bool = False
    shards: tuple[int, ...] | None = None
    rounded_to: str | None = None

    def __post_init__(self) -> None:
        if "/" in self.weights:
            raise ValueError("it names a file in another folder")

    def encode(self) -> bytes:
        return _FORMAT.encode(self)

    def describes(self, save: Save, faulty: bool) -> bool:
        """Whether shards have gone, and no job has since written another save into the folder.

        Those that are left need not be `faulty`: an early ZeRO save without its optimizer looks like one of stage 0.
        """
        if self.shards is None:
            return faulty
        left = [shard for shard in save.shards() if not faulty or self._removes(save, shard)]
        return (faulty or len(left) < len(self.shards)) and {*fingerprints(left)} <= {*self.shards}

    def _removes(self, save: Save, shard: StoragePath) -> bool:
        role = save.role_of(shard)
        return bool(role and role.optimizer) or (self.replaces_shards and not is_weights_file(shard.name))

    def file(self, save: Save) -> StoragePath:
        return (save.folder if self.inside else save.path) / self.weights

    def record(self, save: Save) -> Record:
        return Record(self.file(save), 0, self.size, self.crc, self.weights)

    def tensors(self, save: Save) -> dict[str, Tensor]:
        """The file's tensors, checked as they are read: against its CRC, or a torch file's own."""
        if not self.weights.endswith(".safetensors"):
            return read_weights(self.file(save))
        whole, tensors = Stored(self.record(save)), read_safetensors(self.file(save))
        return {
            name: replace(tensor, source=Slice(whole, stored.record.start, stored.size))
            for name, tensor in tensors.items()
            if isinstance(stored := tensor.source, Stored)
        }


_FORMAT = JsonFormat(Thinned, "the note of a thinned save", "Copy it again.")


def fingerprints(shards: Iterable[StoragePath]) -> tuple[int, ...]:
    """A CRC-32 of each one's end."""
    found = []
    for shard in shards:
        with contextlib.suppress(DamagedError):  # another process is removing them
            found.append(crc32(read_tail(shard)))
    return tuple(found)


def read_thinned(save: Save) -> Thinned | None:
    """None if there is no such note, or none that this release understands."""
    try:
        return _FORMAT.read(save.folder / THINNED_NAME)
    except (DamagedError, UnsupportedError):
        return None
