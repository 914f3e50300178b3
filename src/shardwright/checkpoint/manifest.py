"""The manifest: what one save consists of, and the checksums to prove it. docs/manifest.md has the format."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from shardwright.checksums import crc32
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.documents import require_version
from shardwright.storage.paths import StoragePath

#: The manifest's name, in the tag folder.
NAME = "shardwright.json"
VERSION = 1
CHUNK = 8 << 20
#: A zip file's last bytes hold its records' CRCs, so they tell one save's shard from another's.
TAIL = 64 << 10

_UNFINISHED = re.compile(re.escape(SCRATCH_MARK) + "save-([0-9a-f]{32})")
_HEX = re.compile("(?:[0-9a-f]{8})*")


class FileEntry(NamedTuple):
    """One file.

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
class Manifest:
    """The same on every disk of the job, and so lists files that only other disks may hold.

    Attributes:
        id: 32 hex digits that no other save has.
        created: Seconds since 1970, by rank 0's clock.
        files: What is in the tag folder, by relative path.
        beside: The framework's own files, by their path from the folder that has `latest`.
    """

    id: str
    step: int
    world_size: int
    created: float
    files: Mapping[str, FileEntry]
    beside: Mapping[str, FileEntry] = field(default_factory=dict)
    framework: str = "engine"
    chunk: int = CHUNK

    def encode(self) -> bytes:
        document = {"version": VERSION, **vars(self)}
        for key in ("files", "beside"):
            document[key] = {name: entry._asdict() for name, entry in sorted(getattr(self, key).items())}
        return json.dumps(document, indent=1).encode() + b"\n"


def decode(data: bytes, file: object) -> Manifest:
    """Parse and validate a manifest. Unknown keys are ignored."""
    try:
        document = json.loads(data)
        version = _typed(document, "version", int)
        require_version(version, VERSION, file, code="manifest-version")
        chunk, world_size = _typed(document, "chunk", int), _typed(document, "world_size", int)
        if not chunk or not world_size or not re.fullmatch("[0-9a-f]{32}", _typed(document, "id", str)):
            raise ValueError("its id, chunk size or world size is not valid")
        files, beside = (
            {name: _entry(name, entry, chunk, world_size) for name, entry in _typed(document, key, dict).items()}
            for key in ("files", "beside")
        )
        step, created = _typed(document, "step", int), float(_typed(document, "created", int, float))
        framework = _typed(document, "framework", str)
        return Manifest(document["id"], step, world_size, created, files, beside, framework, chunk)
    except (ValueError, RecursionError) as error:
        advice = "Copy it again from where it was written. Deleting it leaves an ordinary DeepSpeed checkpoint."
        raise DamagedError(f"is not a manifest: {error}", file=file, advice=advice, code="manifest-damaged") from error


def _typed(document: Any, key: str, *kinds: type) -> Any:
    value: Any = document.get(key) if isinstance(document, dict) else None
    if type(value) not in kinds or (isinstance(value, int | float) and not 0 <= value < 2**63):
        raise ValueError(f"its {key!r} is missing or not valid")
    return value


def _entry(name: str, document: Any, chunk: int, world_size: int) -> FileEntry:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"the name {name!r} leads outside the save")
    size, rank, tail = (_typed(document, key, int) for key in ("size", "rank", "tail"))
    crcs = _typed(document, "crcs", str)
    if len(crcs) != 8 * -(-size // chunk) or not _HEX.fullmatch(crcs) or rank >= world_size:
        raise ValueError(f"the checksums or the rank of {name!r} are not valid")
    return FileEntry(size, rank, crcs, tail)


def read(folder: StoragePath) -> Manifest | None:
    """A tag folder's manifest, or None if it has none. It may be out of date: see `mismatches`."""
    file = folder / NAME
    return decode(file.read_bytes(), file) if file.is_file() else None


def mismatch(entry: FileEntry, file: StoragePath) -> ShardwrightError | None:
    """Why `file` is not the one that was saved, judged by its size and last bytes alone, or why it cannot be read."""
    try:
        size = file.size()
        if size != entry.size:
            code = "file-cut" if size < entry.size else "file-replaced"
            return DamagedError(f"has {size:,} bytes, and the manifest says {entry.size:,}", file=file, code=code)
        if crc32(file.read(max(size - TAIL, 0), min(size, TAIL))) != entry.tail:
            return DamagedError("is not the file that the manifest describes", file=file, code="file-replaced")
    except ShardwrightError as error:
        return error
    return None


def differs(entry: FileEntry, file: StoragePath) -> bool:
    """As `mismatch`, but a file that cannot be read raises: it is no evidence that the manifest is out of date."""
    error = mismatch(entry, file)
    if error and not isinstance(error, DamagedError):
        raise error
    return error is not None


def mismatches(manifest: Manifest, folder: StoragePath) -> dict[str, ShardwrightError]:
    """The quick check of a tag folder: files that are missing, cut or replaced, and shards that are not listed.

    A save made without Shardwright writes over the shards and leaves the manifest. This notices it.
    """
    found = {name: mismatch(entry, folder / name) for name, entry in manifest.files.items()}
    for file in folder.iterdir():
        if is_shard_name(file.name) and file.name not in found:
            found[file.name] = DamagedError("is not in the manifest", file=file, code="file-unlisted")
    return {name: error for name, error in found.items() if error}


def unfinished_name(save_id: str) -> str:
    """The hidden folder, beside `latest`, in which a save is written until it is whole."""
    return f"{SCRATCH_MARK}save-{save_id}"


def unfinished(root: StoragePath) -> dict[str, StoragePath]:
    """The saves into `root` that are being written or were interrupted, by id."""
    matches = ((_UNFINISHED.fullmatch(entry.name), entry) for entry in (root.iterdir() if root.is_dir() else ()))
    return {match[1]: entry for match, entry in matches if match}
