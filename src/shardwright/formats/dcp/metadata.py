"""A DCP folder's `.metadata`: which values it holds, how tensors are cut into chunks, and where each is stored."""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.dcp.files import DATA_FILE, METADATA, RANK_METADATA
from shardwright.formats.dcp.folding import Box, FoldingPickle, fields
from shardwright.formats.dcp.index import Index, Span
from shardwright.formats.state_dicts.trees import KeyPath
from shardwright.serialization import unpickler
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.serialization.torch_reader import interpreting, refuse_stand_ins
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, DType, Shape

#: A chunk takes about 200 bytes, and a job has one for each tensor on each rank.
MAX_BYTES = 1 << 30
#: Of those that are run one by one. Most chunks take none, and one that is spelled unusually up to 70.
MAX_OPERATIONS = 80_000_000


@dataclass(frozen=True, eq=False)
class Layout:
    """How a tensor is cut. All that are cut alike share one.

    Attributes:
        boxes: Its chunks, but for empty ones.
        sharded: Several ranks had a part, even if all but one are empty.
    """

    shape: Shape
    boxes: tuple[Box, ...]
    sharded: bool


class TensorEntry(NamedTuple):
    """One tensor. `rows` has, for each of its boxes, the row of `key` in the index."""

    key: str
    dtype: DType
    layout: Layout
    rows: Sequence[int]


@dataclass
class Metadata:
    """Each value by its path in the saved state dict. What is not a tensor has an item to itself.

    Attributes:
        by_ranks: A job wrote it, so that the numbers in the files' names are ranks.
    """

    file: StoragePath
    entries: dict[KeyPath, TensorEntry | Span] = field(default_factory=dict)
    index: Index = field(default_factory=Index)
    by_ranks: bool = False


class _Described(NamedTuple):
    """A tensor, as far as the files that were read describe it."""

    dtype: DType
    shape: Shape
    boxes: list[Box]


def read_metadata(folder: StoragePath) -> Metadata:
    files = [folder / METADATA]
    if not files[0].is_file():
        ranks = {int(m[1]): entry for entry in folder.iterdir() if (m := RANK_METADATA.fullmatch(entry.name))}
        writers = [int(m[1]) for entry in folder.iterdir() if (m := DATA_FILE.fullmatch(entry.name))]
        files = [folder / f"__{rank}.metadata" for rank in range(max([*ranks, *writers]) + 1)] if ranks else files
    metadata = Metadata(files[0])
    values: dict[KeyPath, tuple[str, _Described | None]] = {}
    for file in files:
        with interpreting(file):
            saved = _unpickled(file, metadata.index)
            metadata.by_ranks, paths = saved.get("storage_meta") is not None, saved.get("planner_data")
            for key, each in as_dict(saved["state_dict_metadata"]).items():
                tensor = _described(key, fields(each), file) if each.target.name == "TensorStorageMetadata" else None
                path = _path(key, paths.get(key) if isinstance(paths, dict) else None)
                _, earlier = values.setdefault(path, (key, tensor))
                if earlier and tensor and earlier is not tensor:
                    _merge(earlier, tensor, key)
    layouts: dict[tuple[Shape, tuple[Box, ...]], tuple[Layout, list[int]]] = {}
    with interpreting(files[0]):
        for path, (key, tensor) in values.items():
            metadata.entries[path] = _entry(key, tensor, metadata.index, layouts)
    return metadata


def _unpickled(file: StoragePath, index: Index) -> dict[Any, Any]:
    if not file.is_file():
        advice = "It is written last, so the save never finished, or a copy left out hidden files. Copy it again."
        raise DamagedError("is missing", file=file, advice=advice, code="file-missing")
    refuse_stand_ins(file, file.read(0, min(file.size(), 64)))
    try:
        if file.size() > MAX_BYTES:
            raise unpickler.PickleLimitError(f"more than {MAX_BYTES >> 20:,} MiB")
        return fields(FoldingPickle(file, index).read(MAX_OPERATIONS))
    except unpickler.PickleLimitError as error:
        advice = "Load it in a smaller job, and save it again there."
        raise UnsupportedError(f"has {error}", file=file, advice=advice, code="over-limit") from error


def _path(key: str, saved: Any) -> KeyPath:
    """A state dict that was flat to begin with, as Megatron's is, has its optimizer's keys under a prefix."""
    path = tuple(saved or (key,))
    if len(path) > unpickler.MAX_DEPTH or not all(isinstance(part, str | int) for part in path):
        raise ValueError("a key's path is not made of names and numbers")
    prefixed = re.fullmatch(r"((?:chained_\d+\.)?optimizer)\.(.*)", key) if len(path) == 1 else None
    return ("optimizer", key.removeprefix("optimizer.")) if prefixed else path


def _described(key: str, saved: dict[Any, Any], file: StoragePath) -> _Described:
    properties = saved["properties"].state
    name = (properties[0] if isinstance(properties, tuple) else properties["dtype"]).name
    if name not in DTYPES:
        raise UnsupportedError(f"holds {key} as {name}, which Shardwright cannot read", file=file.parent)
    return _Described(DTYPES[name], as_shape(saved["size"]), saved["chunks"])


def _merge(earlier: _Described, tensor: _Described, key: str) -> None:
    """Ranks that save alone each list their own chunks, and each save what all of them have."""
    if earlier[:2] != tensor[:2]:
        raise ValueError(f"{key} has another type or shape than on the first rank")
    earlier.boxes.extend([box for box in tensor.boxes if box not in earlier.boxes])


def _entry(
    key: str,
    tensor: _Described | None,
    index: Index,
    layouts: dict[tuple[Shape, tuple[Box, ...]], tuple[Layout, list[int]]],
) -> TensorEntry | Span:
    """`layouts` are those seen so far, each with the places of its boxes."""
    rows = index.by_place(key)
    try:
        if tensor is None:
            return index.span(key, rows[index.place(None)])
        if (cut := (tensor.shape, tuple(tensor.boxes))) not in layouts:
            boxes = tuple(box for box in tensor.boxes if 0 not in box.shape)
            layouts[cut] = Layout(tensor.shape, boxes, len(tensor.boxes) > 1), [index.place(b.offsets) for b in boxes]
        layout, places = layouts[cut]
        return TensorEntry(key, tensor.dtype, layout, array("I", map(rows.__getitem__, places)))
    except KeyError:
        raise ValueError(f"a part of {key} is stored nowhere") from None
