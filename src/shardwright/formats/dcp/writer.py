"""Writes a PyTorch Distributed Checkpoint, with the keys that `get_state_dict` gives."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from shardwright.checkpoint.batches import advise, consequences, saved_batch
from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState, OptimizerGroup, Partitioning
from shardwright.checkpoint.write_plan import Expected, WritePlan, WriteRequest
from shardwright.formats.dcp.files import METADATA
from shardwright.formats.state_dicts.contents import LEFT_OUT
from shardwright.formats.state_dicts.trees import KeyPath
from shardwright.serialization import pickler
from shardwright.serialization.inert import Call, Global, as_dict, is_dict
from shardwright.serialization.pickled_tensors import as_view, pickled_shape, pickled_tensor
from shardwright.serialization.torch_reader import interpreting
from shardwright.serialization.torch_writer import torch_file
from shardwright.tensors import FP32, Shape, Source, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.outputs import LazyFiles
from shardwright.transfer.sources import Chain, Raw, Slice

#: A rank loads whole chunks and keeps its rows of each, so this bounds its memory and what it reads in vain.
CHUNK = 32 << 20
FILE = 1 << 30

_PACKAGE = "torch.distributed.checkpoint"


class WriteItem(NamedTuple):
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
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._paths: dict[str, KeyPath] = {}
        self._described: dict[str, Call] = {}
        self.stored: list[tuple[WriteItem, str, int, int]] = []
        number = offset = 0
        for item in self._items(state):
            length = item.source().size
            if offset and offset + length > FILE:
                number, offset = number + 1, 0
            self.stored.append((item, f"__{number}_0.distcp", offset, length))
            offset += length

    def files(self) -> dict[str, Callable[[], Source]]:
        by_file: dict[str, list[WriteItem]] = {}
        for item, name, _, _ in self.stored:
            by_file.setdefault(name, []).append(item)
        files: dict[str, Callable[[], Source]] = {name: partial(_joined, items) for name, items in by_file.items()}
        metadata = Raw(pickler.dumps(self._metadata())[0])
        return files | {METADATA: lambda: metadata}

    def _items(self, state: Mapping[str, Any]) -> list[WriteItem]:
        items: list[WriteItem] = []
        chunked: dict[int, list[WriteItem]] = {}
        for path, value in list(_leaves((), dict(state))):
            key = ".".join(map(str, path))
            self._paths[key] = path
            if not isinstance(value, Tensor):
                self._described[key] = _object("metadata", "BytesStorageMetadata", None)
                items.append(WriteItem(value, None, [key]))
                continue
            if id(value) not in chunked:
                chunked[id(value)] = [WriteItem(chunk, offsets, []) for offsets, chunk in _chunks(value)]
                items += chunked[id(value)]
            for item in chunked[id(value)]:
                item.keys.append(key)
            self._described[key] = _describe(value, chunked[id(value)])
        return items

    def _metadata(self) -> Call:
        paths = {}
        for item, name, offset, length in self.stored:
            for key in item.keys:
                index = {"fqn": key, "index": None} | (
                    {} if item.offsets is None else {"offset": pickled_shape(item.offsets)}
                )
                where = {"relative_path": name, "offset": offset, "length": length}
                paths[_object("metadata", "MetadataIndex", index)] = _object("filesystem", "_StorageInfo", where)
        state = {"state_dict_metadata": self._described, "planner_data": self._paths, "storage_data": paths}
        return _object("metadata", "Metadata", state | {"storage_meta": None, "version": "1.0.0"})


def _joined(items: list[WriteItem]) -> Source:
    return Chain(item.source() for item in items)


def _leaves(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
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


def _describe(tensor: Tensor, items: list[WriteItem]) -> Call:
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


#: `dcp.load` fails on a setting that the job has and the files lack. DeepSpeed's Adam and older torch lack these.
#: torch's AdamW sets `decoupled_weight_decay` again as it loads.
_ADAM = dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable", "decoupled_weight_decay"), False)
_ADAM_CHOICES = dict.fromkeys(("foreach", "fused"))


def plan_dcp(source: CheckpointState, request: WriteRequest) -> WritePlan:
    """The request's world size serves only to advise on the batch: the files suit any."""
    require_recuttable(source)
    header, weights, trained = source.header, source.weights, source.optimizer
    with interpreting(header.file):
        state = state_dicts(source)
        files = DcpFiles(state)
        batch = saved_batch(header, request.micro_batch)
        expected = expected_of(source)
    new_batch = advise(batch, request.world_size) if batch and request.world_size else None
    notes = list(trained.notes)
    if batch and new_batch and (change := consequences(batch, new_batch)):
        notes.append(change)
    if weights.frozen_saved is False or weights.missing:
        notes.append("The source lacks its frozen weights. Leave them out of the state dict that you load into.")
    if any(not group.settings.keys() - {"step"} for group in trained.groups):
        notes.append("This is an elastic save, with no optimizer settings. Load only the optimizer's `state`.")
    if header.client_state:
        notes.append(f"The client's own state stays behind: {abbreviate(header.client_state)}.")
    keep = ["the same optimizer groups, in the same order", "fp32 parameters, with a MixedPrecisionPolicy for 16 bits"]
    return WritePlan(LazyFiles(files.files()), expected, None, keep, notes, batch, new_batch)


def state_dicts(source: CheckpointState) -> dict[str, Any]:
    header, weights, trained, names = source.header, source.weights, source.optimizer, own_names(source)
    state = {
        "model": {names[name]: value for name, value in (weights.tensors | weights.extras).items()},
        "optimizer": {
            "state": {
                names[name]: scalars | trained.scalars.get(name, {}) | trained.state.get(name, {})
                for group in trained.groups
                for scalars in [_scalars(group)]
                for name in group.shapes
            },
            "param_groups": [
                _settings(group) | {"params": [names[name] for name in weights.tensors if name in group.shapes]}
                for group in trained.groups
            ],
        },
        "step": header.step,
    }
    if header.scheduler is not None:
        state["lr_scheduler"] = header.scheduler
    if weights.frozen_saved is False or weights.missing:
        state[LEFT_OUT] = [names[name] for name in weights.missing]
    return state


def expected_of(source: CheckpointState) -> Expected:
    weights, trained, names = source.weights, source.optimizer, own_names(source)
    tensors = {("", names[name]): tensor for name, tensor in weights.tensors.items()}
    tensors |= {(key, names[name]): t for name, named in trained.state.items() for key, t in named.items()}
    tied = {names[alias]: names[owner] for alias, owner in weights.tied.items() if owner in trained.masters}
    groups = [({names[name] for name in group.shapes}, group.step) for group in trained.groups]
    return Expected(Partitioning(), source.step, tensors, groups, tied)


def _scalars(group: OptimizerGroup) -> dict[str, Any]:
    """torch keeps `step` as a tensor for each parameter, where DeepSpeed's optimizers keep a number."""
    scalars = {key: value for key, value in group.scalars.items() if value is not None}
    if (step := group.step) is not None:
        scalars["step"] = Tensor(FP32, (), Raw(struct.pack("<f", step)))
    return scalars


def _settings(group: OptimizerGroup) -> dict[str, Any]:
    settings = {key: value for key, value in group.settings.items() if key != "step"}
    return _ADAM | _ADAM_CHOICES | settings if "betas" in settings else settings
