"""A PyTorch Distributed Checkpoint: `torch.save` archives end to end in `.distcp` files, found by `.metadata`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from shardwright.containers import pickler
from shardwright.containers.inert import Call, Global, as_dict, is_dict
from shardwright.containers.pickled_tensors import as_view, pickled_shape, pickled_tensor
from shardwright.containers.torch_writer import torch_file
from shardwright.tensors import Shape, Source, Tensor
from shardwright.transfer.sources import Chain, Raw, Slice

METADATA = ".metadata"
#: A rank loads whole chunks and keeps its rows of each, so this bounds its memory and what it reads in vain.
CHUNK = 32 << 20
FILE = 1 << 30

_PACKAGE = "torch.distributed.checkpoint"
Path = tuple[str | int, ...]


class Item(NamedTuple):
    """One archive: some rows of a tensor, or with no `offsets` any other value."""

    value: Any
    offsets: Shape | None
    keys: list[str]  # tied weights share their bytes

    def source(self) -> Source:
        return torch_file(self.value if self.offsets is None else pickled_tensor(self.value))


class DcpFiles:
    """The files from which `dcp.load` fills a state dict of this form. Leaves are Tensors or inert values.

    Attributes:
        stored: Each archive, with the name of its file, its offset and its length.
        elements: Each tensor's size, by its key.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._paths: dict[str, Path] = {}
        self._described: dict[str, Call] = {}
        self.stored: list[tuple[Item, str, int, int]] = []
        self.elements: dict[str, int] = {}
        number = offset = 0
        for item in self._items(state):
            length = item.source().size
            if offset and offset + length > FILE:
                number, offset = number + 1, 0
            self.stored.append((item, f"__{number}_0.distcp", offset, length))
            offset += length

    def files(self) -> dict[str, Callable[[], Source]]:
        by_file: dict[str, list[Item]] = {}
        for item, name, _, _ in self.stored:
            by_file.setdefault(name, []).append(item)
        files: dict[str, Callable[[], Source]] = {name: partial(_joined, items) for name, items in by_file.items()}
        metadata = Raw(pickler.dumps(self._metadata())[0])
        return files | {METADATA: lambda: metadata}

    def _items(self, state: Mapping[str, Any]) -> list[Item]:
        items: list[Item] = []
        chunked: dict[int, list[Item]] = {}
        for path, value in list(_leaves((), dict(state))):
            key = ".".join(map(str, path))
            self._paths[key] = path
            if not isinstance(value, Tensor):
                self._described[key] = _object("metadata", "BytesStorageMetadata", None)
                items.append(Item(value, None, [key]))
                continue
            if id(value) not in chunked:
                chunked[id(value)] = [Item(chunk, offsets, []) for offsets, chunk in _chunks(value)]
                items += chunked[id(value)]
            for item in chunked[id(value)]:
                item.keys.append(key)
            self.elements[key] = value.numel
            self._described[key] = _describe(value, chunked[id(value)])
        return items

    def _metadata(self) -> Call:
        places = {}
        for item, name, offset, length in self.stored:
            for key in item.keys:
                index = {"fqn": key, "index": None} | (
                    {} if item.offsets is None else {"offset": pickled_shape(item.offsets)}
                )
                where = {"relative_path": name, "offset": offset, "length": length}
                places[_object("metadata", "MetadataIndex", index)] = _object("filesystem", "_StorageInfo", where)
        state = {"state_dict_metadata": self._described, "planner_data": self._paths, "storage_data": places}
        return _object("metadata", "Metadata", state | {"storage_meta": None, "version": "1.0.0"})


def _joined(items: list[Item]) -> Source:
    return Chain(item.source() for item in items)


def _leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """As torch flattens a state dict: through every dict, and through lists that hold dicts or tensors."""
    if is_dict(value):
        for key, each in as_dict(value).items():
            yield from _leaves((*path, str(key)), each)
    elif isinstance(value, list) and _has_leaves(value):
        for index, each in enumerate(value):
            yield from _leaves((*path, index), each)
    else:
        yield path, view.tensor() if (view := as_view(value)) else value


def _has_leaves(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_leaves, value))
    return is_dict(value) or isinstance(value, Tensor) or as_view(value) is not None


def _chunks(tensor: Tensor) -> Iterator[tuple[Shape, Tensor]]:
    """Runs of rows, since FSDP shards the first axis."""
    if tensor.nbytes <= CHUNK:
        yield (0,) * len(tensor.shape), tensor
        return
    rows, *rest = tensor.shape
    row = math.prod(rest) * tensor.dtype.itemsize
    step = max(CHUNK // row, 1)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        chunk = Tensor(tensor.dtype, (count, *rest), Slice(tensor.source, start * row, count * row))
        yield (start, *(0 for _ in rest)), chunk


def _describe(tensor: Tensor, items: list[Item]) -> Call:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", tensor.dtype.name), strided, False, contiguous, False)
    boxes = [{"offsets": pickled_shape(i.offsets or ()), "sizes": pickled_shape(i.value.shape)} for i in items]
    state = {
        "properties": _object("metadata", "TensorProperties", properties),
        "size": pickled_shape(tensor.shape),
        "chunks": [_object("metadata", "ChunkStorageMetadata", box) for box in boxes],
    }
    return _object("metadata", "TensorStorageMetadata", state)


def _object(module: str, name: str, state: Any) -> Call:
    return Call(Global(f"{_PACKAGE}.{module}", name), new=True, state=state)
