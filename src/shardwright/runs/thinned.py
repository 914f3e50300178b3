"""The note that `prune --thin` leaves in a tag folder, so that the absent optimizer shards are not taken for damage."""

from __future__ import annotations

from dataclasses import dataclass

from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.runs.saves import Save
from shardwright.storage.documents import JsonFormat
from shardwright.storage.paths import StoragePath
from shardwright.transfer.verifier import Record


@dataclass(frozen=True)
class Thinned:
    """The exported weights: a file in the save's `path`, with its size and CRC-32."""

    weights: str
    size: int
    crc: int

    def __post_init__(self) -> None:
        if "/" in self.weights:
            raise ValueError("it names a file in another folder")

    def encode(self) -> bytes:
        return _FORMAT.encode(self)

    def file(self, save: Save) -> StoragePath:
        return save.path / self.weights

    def record(self, save: Save) -> Record:
        return Record(self.file(save), 0, self.size, self.crc, self.weights)


_FORMAT = JsonFormat(Thinned, "the note of a thinned save", "Copy it again.")


def read_thinned(save: Save) -> Thinned | None:
    """None if there is no such note, or none that this release understands."""
    try:
        return _FORMAT.read(save.folder / THINNED_NAME)
    except (DamagedError, UnsupportedError):
        return None
