"""The note that `prune --thin` leaves in a tag folder, so that the absent optimizer shards are not taken for damage."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.runs.saves import Save
from shardwright.serialization.safetensors import read_safetensors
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
    """

    tied: dict[str, str] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    frozen_saved: bool | None = None
    trained_known: bool = False
    ambiguous: bool = False
    model: dict[str, Any] | None = None


@dataclass(frozen=True)
class Thinned:
    """The exported weights: a file in the save's `path`, with its size and CRC-32. Release 0.1 wrote no `contents`."""

    weights: str
    size: int
    crc: int
    contents: Contents | None = None

    def __post_init__(self) -> None:
        if "/" in self.weights:
            raise ValueError("it names a file in another folder")

    def encode(self) -> bytes:
        return _FORMAT.encode(self)

    def file(self, save: Save) -> StoragePath:
        return save.path / self.weights

    def record(self, save: Save) -> Record:
        return Record(self.file(save), 0, self.size, self.crc, self.weights)

    def tensors(self, save: Save) -> dict[str, Tensor]:
        """The file's tensors, checked against its CRC as they are read."""
        whole, tensors = Stored(self.record(save)), read_safetensors(self.file(save))
        return {
            name: replace(tensor, source=Slice(whole, stored.record.start, stored.size))
            for name, tensor in tensors.items()
            if isinstance(stored := tensor.source, Stored)
        }


_FORMAT = JsonFormat(Thinned, "the note of a thinned save", "Copy it again.")


def read_thinned(save: Save) -> Thinned | None:
    """None if there is no such note, or none that this release understands."""
    try:
        return _FORMAT.read(save.folder / THINNED_NAME)
    except (DamagedError, UnsupportedError):
        return None
