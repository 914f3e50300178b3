"""The manifest: the files of one save, with their checksums. docs/reference.md has the format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from shardwright.checksums import PartialCrc, crc32
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.storage.documents import JsonFormat
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.transfer.sources import Chain, Stored
from shardwright.transfer.verifier import Record

#: In a tag folder: the manifest, the note that `prune --thin` leaves, and a mirrored save's origin.
NAME, THINNED_NAME, ORIGIN_NAME = OWN_FILES = (
    "shardwright.json",
    "shardwright-thinned.json",
    "shardwright-origin.json",
)
CHUNK = 8 << 20
#: A zip file's last bytes hold its records' CRCs, so they tell one save's shard from another's.
TAIL = 64 << 10

_HEX = re.compile("(?:[0-9a-f]{8})*")


@dataclass(frozen=True, slots=True)
class FileEntry:
    """One file's size and checksums.

    Attributes:
        rank: The rank that wrote it.
        crcs: The CRC-32 of each chunk, as eight hex digits each.
        tail: The CRC-32 of its last `TAIL` bytes.
    """

    size: int
    rank: int
    crcs: str
    tail: int

    def crc(self, chunk: int) -> int:
        return int(self.crcs[8 * chunk : 8 * chunk + 8], 16)


@dataclass(frozen=True)
class Lineage:
    """Where a save stands among the others of its folder, each given by its key: see `key_of`.

    Attributes:
        follows: The saves that it continues, its parent last. Empty after a fresh start.
        abandoned: Those that the run went back from, each by the key that it has without a manifest.
        unrelated: Likewise those that another run had left in the folder.
    """

    follows: tuple[str, ...] = ()
    abandoned: tuple[str, ...] = ()
    unrelated: tuple[str, ...] = ()


def key_of(save_id: str) -> str:
    """The short form of an id, by which a lineage names a save."""
    return save_id[:12]


@dataclass(frozen=True)
class Manifest:
    """The record of one save. It is the same on every disk of the job, and so lists files that only others may hold.

    Attributes:
        id: 32 hex digits that no other save has.
        created: Seconds since 1970, by rank 0's clock.
        files: What is in the tag folder, by relative path.
        beside: The auxiliary files, by their path from the folder that has `latest`.
        lineage: None in the manifests of release 0.1.
        tags: Those of all the engines that were saved together.
        made_by: "job" or "reshard".
        recorded: What only the live job knew, by topic. Each topic has a version of its own.
    """

    id: str
    step: int
    world_size: int
    created: float
    files: dict[str, FileEntry]
    beside: dict[str, FileEntry] = field(default_factory=dict)
    framework: str = "engine"
    chunk: int = CHUNK
    lineage: Lineage | None = None
    tags: tuple[str, ...] = ()
    made_by: str = "job"
    recorded: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{32}", self.id) or not _in_range(
            self.step, self.created, self.world_size - 1, self.chunk - 1
        ):
            raise ValueError("its id, step, time, world size or chunk size is not valid")
        for name, entry in (*self.files.items(), *self.beside.items()):
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
                raise ValueError(f"the name {name!r} leads outside the save")
            counted = len(entry.crcs) == 8 * -(-entry.size // self.chunk) and _HEX.fullmatch(entry.crcs)
            if not counted or not _in_range(entry.size, entry.tail) or not 0 <= entry.rank < self.world_size:
                raise ValueError(f"the checksums or the rank of {name!r} are not valid")

    def encode(self) -> bytes:
        return _FORMAT.encode(
            replace(self, files=dict(sorted(self.files.items())), beside=dict(sorted(self.beside.items())))
        )

    def entries(self, tag: str) -> dict[str, FileEntry]:
        """Every file, by its path from the folder that has `latest`."""
        return self.beside | {f"{tag}/{name}": entry for name, entry in self.files.items()}

    def records(self, entry: FileEntry, file: StoragePath) -> list[Record]:
        """A file's chunks, each with the checksum that it was saved with."""
        spans = ((at, min(self.chunk, entry.size - at)) for at in range(0, entry.size, self.chunk))
        return [Record(file, at, size, entry.crc(at // self.chunk), f"at byte {at:,}") for at, size in spans]

    def source(self, entry: FileEntry, file: StoragePath) -> Source:
        """A file's bytes, checked against the manifest as they are read."""
        return Chain(map(Stored, self.records(entry, file)))


def _in_range(*numbers: float) -> bool:
    return all(0 <= number < 2**63 for number in numbers)


_FORMAT = JsonFormat(
    Manifest,
    "a manifest",
    "Copy it again from where it was written. Deleting it leaves an ordinary DeepSpeed checkpoint.",
    damaged="manifest-damaged",
    too_new="manifest-version",
)
decode = _FORMAT.decode


def read(folder: StoragePath) -> Manifest | None:
    """A tag folder's manifest, or None if it has none. It may be out of date: see `is_stale`."""
    return _FORMAT.read(folder / NAME)


class EntryBuilder:
    """Makes a file's entry from its bytes, which may come in any order and from several threads."""

    def __init__(self, size: int) -> None:
        self._size, self._tail_start = size, max(size - TAIL, 0)
        self._chunks = [PartialCrc(min(CHUNK, size - start)) for start in range(0, size, CHUNK)]
        self._tail = PartialCrc(size - self._tail_start)

    def add(self, start: int, data: memoryview) -> None:
        self._tail.add(max(start - self._tail_start, 0), data[max(self._tail_start - start, 0) :])
        while data:
            index, offset = divmod(start, CHUNK)
            count = CHUNK - offset
            self._chunks[index].add(offset, data[:count])
            start, data = start + count, data[count:]

    def entry(self, rank: int) -> FileEntry:
        if not all(chunk.complete for chunk in self._chunks):
            raise RuntimeError("a file was not written in full")
        return FileEntry(self._size, rank, "".join(f"{chunk.crc:08x}" for chunk in self._chunks), self._tail.crc)


def read_tail(file: StoragePath) -> bytes:
    """A file's last `TAIL` bytes, or all of a shorter one."""
    size = file.size()
    return file.read(max(size - TAIL, 0), min(size, TAIL))


def mismatch(entry: FileEntry, file: StoragePath) -> ShardwrightError | None:
    """Why `file` is not the one that was saved, judged by its size and last bytes, or why it cannot be read.

    A JSON file is compared whole: people edit those, and an edit must not pass for damage when the rest is read.
    """
    try:
        size = file.size()
        if size != entry.size:
            code = "file-cut" if size < entry.size else "file-replaced"
            return DamagedError(f"has {size:,} bytes, and the manifest says {entry.size:,}", file=file, code=code)
        whole = file.name.endswith(".json") and len(entry.crcs) == 8
        start, crc = (0, entry.crc(0)) if whole else (max(size - TAIL, 0), entry.tail)
        if crc32(file.read(start, size - start)) != crc:
            return DamagedError("is not the file that the manifest describes", file=file, code="file-replaced")
    except ShardwrightError as error:
        return error
    return None


def unlisted(shard: StoragePath) -> DamagedError:
    return DamagedError("is not in the manifest", file=shard, code="file-unlisted")


class ManifestCheck(NamedTuple):
    """How the files that are there compare with a save's manifest.

    Attributes:
        manifest: None unless there is one that describes the shards.
        mismatches: Those that are cut, replaced or unreadable, and shards that it does not list, by path from `latest`.
        stale: It describes none of the shards: a save made without Shardwright has replaced them and left it.
        damage: Why the manifest itself cannot be read.
    """

    manifest: Manifest | None = None
    mismatches: Mapping[str, ShardwrightError] = {}
    stale: bool = False
    damage: ShardwrightError | None = None

    def vouches_for(self, name: str) -> FileEntry | None:
        """The entry of an auxiliary file that has passed the quick check."""
        return self.manifest.beside.get(name) if self.manifest and name not in self.mismatches else None


def mismatches(
    manifest: Manifest, tag: str, files: Mapping[str, StoragePath], shards: Collection[str]
) -> dict[str, ShardwrightError]:
    """The quick check of `files`, which are by path from `latest`. `shards` are those that the manifest must list."""
    entries = manifest.entries(tag)
    listed = [name for name in files if name in entries]
    entry_of = {files[name]: entries[name] for name in listed}
    check = opening_ahead(lambda file: mismatch(entry_of[file], file), entry_of)
    found = {name: check(files[name]) for name in listed}
    found |= {name: unlisted(files[name]) for name in shards if name not in entries}
    return {name: error for name, error in found.items() if error}


def is_stale(shards: Iterable[ShardwrightError | None]) -> bool:
    """Whether a manifest is out of date, given each shard's mismatch. A file that cannot be read is no evidence."""
    stale = False
    for error in shards:
        if not isinstance(error, DamagedError):
            return False
        stale = True
    return stale
