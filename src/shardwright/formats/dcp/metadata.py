"""A DCP folder's `.metadata`: which values it holds, how tensors are cut into chunks, and where each is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.serialization import unpickler
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.serialization.torch_reader import interpreting, refuse_stand_ins
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, DType, Shape
from shardwright.text import abbreviate

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
#: A key that `reshard` adds if the source lacks its frozen weights: their names, as far as they are known.
LEFT_OUT = "weights_left_out"

KeyPath = tuple[str | int, ...]


class Span(NamedTuple):
    """Where one archive lies."""

    file: str
    offset: int
    length: int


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


def read_metadata(folder: StoragePath) -> dict[KeyPath, TensorEntry | Span]:
    """Each value by its path in the saved state dict. What is not a tensor has an archive to itself."""
    file = folder / METADATA
    if not file.is_file():
        advice = "It is written last, so the save never finished, or a copy left out hidden files. Copy it again."
        raise DamagedError("is missing", file=file, advice=advice, code="file-missing")
    data = file.read_bytes(unpickler.MAX_BYTES)
    refuse_stand_ins(file, data[:64])
    with interpreting(file):
        saved = _fields(unpickler.loads(data, _no_storage)[0])
        spans = {}
        for index, where in as_dict(saved["storage_data"]).items():
            offset = _fields(index).get("offset")
            spans[_fields(index)["fqn"], None if offset is None else as_shape(offset)] = _span(_fields(where), file)
        paths, entries = as_dict(saved.get("planner_data")), {}
        for key, described in as_dict(saved["state_dict_metadata"]).items():
            is_tensor = described.target.name == "TensorStorageMetadata"
            entries[tuple(paths.get(key, (key,)))] = (
                _tensor(key, _fields(described), spans, file) if is_tensor else spans[key, None]
            )
        return entries


def _no_storage(_saved: Any) -> Any:
    raise ValueError("it has tensor data of its own")


def _fields(value: Any) -> dict[Any, Any]:
    return as_dict(value.state)


def _span(where: Mapping[str, Any], file: StoragePath) -> Span:
    if transforms := where.get("transform_descriptors"):
        cause = f"holds data that was transformed ({abbreviate(transforms)}), which Shardwright cannot read"
        raise UnsupportedError(cause, file=file.parent, advice="Save it again without that extension.")
    name, (offset, length) = where["relative_path"], as_shape((where["offset"], where["length"]))
    if "/" in name or not name.endswith(DATA_SUFFIX):
        raise ValueError(f"the name {name!r} is not that of a data file beside it")
    return Span(name, offset, length)


def _tensor(key: str, fields: Mapping[str, Any], spans: Mapping[Any, Span], file: StoragePath) -> TensorEntry:
    properties = fields["properties"].state
    name = (properties[0] if isinstance(properties, tuple) else properties["dtype"]).name
    if name not in DTYPES:
        raise UnsupportedError(f"holds {key} as {name}, which Shardwright cannot read", file=file.parent)
    boxes = [(as_shape(_fields(each)["offsets"]), as_shape(_fields(each)["sizes"])) for each in fields["chunks"]]
    chunks = tuple(Chunk(offsets, shape, spans[key, offsets]) for offsets, shape in boxes if math.prod(shape))
    return TensorEntry(DTYPES[name], as_shape(fields["size"]), chunks)
