"""A file to copy byte for byte, checked on the way against whatever checksums it has."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwright.containers.torch_reader import open_torch_file
from shardwright.errors import DamagedError
from shardwright.layouts.files import is_shard_name
from shardwright.runs import manifest
from shardwright.storage.places import Place
from shardwright.tensors import Source
from shardwright.transfer.ledger import Record
from shardwright.transfer.sources import Chain, Slice, Stored


@dataclass(eq=False)
class Copy:
    """One source's copy of a file.

    Attributes:
        records: The stretches that have checksums, in order.
        spares: Other sources' copies with the same checksums.
    """

    place: Place
    size: int
    records: list[Record]
    spares: list[Copy] = field(default_factory=list)

    @property
    def identity(self) -> object:
        return self.size, [record[1:4] for record in self.records]

    def source(self, place: Place | None = None) -> Source:
        """The file's bytes; or those of a supposed copy at `place`, held to this one's checksums."""
        place = place or self.place
        whole = Stored(Record(place, 0, self.size, None, ""))
        parts: list[Source] = []
        position = 0
        for record in self.records:
            parts += [Slice(whole, position, record.start - position), Stored(record._replace(file=place))]
            position = record.start + record.size
        return Chain([*parts, Slice(whole, position, self.size - position)])


def open_copy(place: Place, entry: manifest.Entry | None, chunk: int) -> Copy:
    """The manifest's checksums cover every byte. Without one, a shard's own cover all but its zip headers."""
    size = place.size()
    records: Iterable[Record] = ()
    if entry:
        if error := manifest.mismatch(entry, place):
            raise error
        starts = enumerate(range(0, size, chunk))
        records = (Record(place, at, min(chunk, size - at), entry.crc(n), f"chunk {n}") for n, at in starts)
    elif is_shard_name(place.name):
        records = (record for record in open_torch_file(place).records() if record.crc is not None)
    ordered = sorted((record for record in records if record.size), key=lambda record: record.start)
    if any(one.start + one.size > two.start for one, two in zip(ordered, ordered[1:], strict=False)):  # noqa: RUF007
        raise DamagedError("its records overlap", file=place, code="file-corrupt")
    return Copy(place, size, ordered)
