"""The note that `prune --thin` leaves in a tag folder, so that the absent optimizer shards are not taken for damage."""

from __future__ import annotations

import json
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.runs.saves import Save
from shardwright.storage.paths import StoragePath
from shardwright.transfer.verifier import Record

NAME = "shardwright-thinned.json"
_VERSION = 1


class Thinned(NamedTuple):
    """The exported weights: a file in the save's `path`, with its size and CRC-32."""

    weights: str
    size: int
    crc: int

    def encode(self) -> bytes:
        return json.dumps({"version": _VERSION, **self._asdict()}).encode() + b"\n"

    def file(self, save: Save) -> StoragePath:
        return save.path / self.weights

    def record(self, save: Save) -> Record:
        return Record(self.file(save), 0, self.size, self.crc, self.weights)


def read_thinned(save: Save) -> Thinned | None:
    """None if there is no such note, or none that this release understands."""
    try:
        saved = json.loads((save.folder / NAME).read_bytes(4096))
        note = Thinned(*(saved[key] for key in Thinned._fields))
        valid = saved["version"] == _VERSION and [*map(type, note)] == [str, int, int] and "/" not in note.weights
    except (ShardwrightError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return note if valid else None
