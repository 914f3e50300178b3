"""A DCP folder's `.metadata`: which values it holds, how tensors are cut into chunks, and where each is stored."""

from __future__ import annotations

import gc
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.state_dicts.trees import KeyPath
from shardwright.serialization import unpickler
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.serialization.torch_reader import interpreting, refuse_stand_ins
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, DType, Shape
from shardwright.text import abbreviate

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
DATA_FILE = re.compile(r"__(\d{1,6})_\d+\.distcp")
#: What each rank writes in place of `.metadata` under `use_collectives=False`.
RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
#: A chunk takes about 68 operations, and a job has one for each tensor on each rank.
MAX_OPERATIONS = 80_000_000
_ZSTD = "stream.zstd/1"


class Span(NamedTuple):
    """Where one item lies."""

    file: str
    offset: int
    length: int
    compressed: bool = False


class Chunk(NamedTuple):
    """A box of a tensor, which starts at `offsets`."""

    offsets: Shape
    shape: Shape
    span: Span


@dataclass(frozen=True)
class TensorEntry:
    dtype: DType
    shape: Shape
    chunks: tuple[Chunk, ...]
    sharded: bool = False  # even if all chunks but one are empty


@dataclass
class Metadata:
    """Each value by its path in the saved state dict. What is not a tensor has an item to itself.

    Attributes:
        spans: Every item, by its file, repeats and empty chunks included.
        by_ranks: A job wrote it, so that the numbers in the files' names are ranks.
    """

    file: StoragePath
    entries: dict[KeyPath, TensorEntry | Span] = field(default_factory=dict)
    spans: dict[str, list[Span]] = field(default_factory=dict)
    by_ranks: bool = False


def read_metadata(folder: StoragePath) -> Metadata:
    files = [folder / METADATA]
    if not files[0].is_file():
        ranks = {int(m[1]): entry for entry in folder.iterdir() if (m := RANK_METADATA.fullmatch(entry.name))}
        writers = [int(m[1]) for entry in folder.iterdir() if (m := DATA_FILE.fullmatch(entry.name))]
        files = [folder / f"__{rank}.metadata" for rank in range(max([*ranks, *writers]) + 1)] if ranks else files
    metadata, collecting = Metadata(files[0]), gc.isenabled()
    gc.disable()  # millions of objects, and no cycles among them
    try:
        for file in files:
            _add(metadata, file)
    finally:
        if collecting:
            gc.enable()
    return metadata


def _add(metadata: Metadata, file: StoragePath) -> None:
    if not file.is_file():
        advice = "It is written last, so the save never finished, or a copy left out hidden files. Copy it again."
        raise DamagedError("is missing", file=file, advice=advice, code="file-missing")
    data = file.read_bytes(unpickler.MAX_BYTES)
    refuse_stand_ins(file, data[:64])
    with interpreting(file):
        try:
            saved = _fields(unpickler.loads_table(data, MAX_OPERATIONS))
        except unpickler.PickleLimitError as error:
            advice = "Load it in a smaller job, and save it again there."
            raise UnsupportedError(f"has {error}", file=file, advice=advice, code="over-limit") from error
        metadata.by_ranks = saved.get("storage_meta") is not None
        spans = {}
        for index, where in as_dict(saved["storage_data"]).items():
            offset, span = _fields(index).get("offset"), _span(_fields(where), file)
            spans[_fields(index)["fqn"], None if offset is None else as_shape(offset)] = span
            metadata.spans.setdefault(span.file, []).append(span)
        paths = saved.get("planner_data")
        for key, described in as_dict(saved["state_dict_metadata"]).items():
            is_tensor = described.target.name == "TensorStorageMetadata"
            entry = _tensor(key, _fields(described), spans, file) if is_tensor else spans[key, None]
            path = _path(key, paths.get(key) if isinstance(paths, dict) else None)
            metadata.entries[path] = _merged(metadata.entries.get(path), entry)


def _path(key: str, saved: Any) -> KeyPath:
    """A state dict that was flat to begin with, as Megatron's is, has its optimizer's keys under a prefix."""
    path = tuple(saved or (key,))
    if len(path) > unpickler.MAX_DEPTH or not all(isinstance(part, str | int) for part in path):
        raise ValueError("a key's path is not made of names and numbers")
    prefixed = re.fullmatch(r"((?:chained_\d+\.)?optimizer)\.(.*)", key) if len(path) == 1 else None
    return ("optimizer", key.removeprefix("optimizer.")) if prefixed else path


def _merged(earlier: TensorEntry | Span | None, entry: TensorEntry | Span) -> TensorEntry | Span:
    """Ranks that save alone each list their own chunks, and each save what all of them have."""
    if not isinstance(earlier, TensorEntry) or not isinstance(entry, TensorEntry):
        return earlier or entry
    known = {chunk[:2] for chunk in earlier.chunks}
    return TensorEntry(
        earlier.dtype, earlier.shape, (*earlier.chunks, *(c for c in entry.chunks if c[:2] not in known))
    )


def _fields(value: Any) -> dict[Any, Any]:
    return as_dict(value.state)


def _span(where: Mapping[str, Any], file: StoragePath) -> Span:
    transforms = where.get("transform_descriptors") or []
    if unknown := [each if isinstance(each, str) else "?" for each in transforms if each != _ZSTD or transforms[1:]]:
        cause = f"holds data that was transformed ({abbreviate(unknown)}), which Shardwright cannot read"
        raise UnsupportedError(cause, file=file.parent, advice="Save it again without that extension.")
    name, (offset, length) = where["relative_path"], as_shape((where["offset"], where["length"]))
    if "/" in name or not name.endswith(DATA_SUFFIX):
        raise ValueError(f"the name {name!r} is not that of a data file beside it")
    return Span(name, offset, length, bool(transforms))


def _tensor(key: str, fields: Mapping[str, Any], spans: Mapping[Any, Span], file: StoragePath) -> TensorEntry:
    properties = fields["properties"].state
    name = (properties[0] if isinstance(properties, tuple) else properties["dtype"]).name
    if name not in DTYPES:
        raise UnsupportedError(f"holds {key} as {name}, which Shardwright cannot read", file=file.parent)
    boxes = [(as_shape(_fields(each)["offsets"]), as_shape(_fields(each)["sizes"])) for each in fields["chunks"]]
    if any((key, offsets) not in spans for offsets, shape in boxes if 0 not in shape):
        raise ValueError(f"a chunk of {key} is stored nowhere")
    chunks = tuple(Chunk(offsets, shape, spans[key, offsets]) for offsets, shape in boxes if 0 not in shape)
    return TensorEntry(DTYPES[name], as_shape(fields["size"]), chunks, len(boxes) > 1)
