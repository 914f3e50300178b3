"""Reads a DCP folder whose state dict has the keys of `get_state_dict`: "model", and perhaps "optimizer"."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.state import CheckpointState, Header, OptimizerGroup, OptimizerState, Partitioning, Weights
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.formats.dcp.metadata import LEFT_OUT, METADATA, Span, TensorEntry, read_metadata
from shardwright.serialization.inert import as_dict, dig
from shardwright.serialization.pickled_tensors import as_tensor, pickled_tensor
from shardwright.serialization.torch_reader import interpreting, open_archive
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.joins import concatenate
from shardwright.transfer.sources import Zeros
from shardwright.transfer.verifier import Record


class _Folder:
    """Opens each archive once, and keeps what it stores for the audit."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder, self.entries = folder, read_metadata(folder)
        self.records: dict[StoragePath, list[Record]] = {}
        self._files: dict[str, StoragePath] = {}
        self._values: dict[Span, Any] = {}
        self._tensors: dict[TensorEntry, Tensor] = {}  # tied weights are stored once

    def faults(self) -> Iterator[ShardwrightError]:
        """The data files that are absent, or shorter than the metadata has them."""
        ends: dict[str, int] = {}
        for entry in self.entries.values():
            for span in [entry] if isinstance(entry, Span) else [chunk.span for chunk in entry.chunks]:
                ends[span.file] = max(ends.get(span.file, 0), span.offset + span.length)
        for name, end in sorted(ends.items()):
            file = self.folder / name
            if not file.is_file():
                advice = "If the job had no shared filesystem, it is on another node: copy it here."
                yield DamagedError("is missing", file=file, advice=advice, code="shards-missing")
            elif (size := file.size()) < end:
                cause = f"is cut short: it has {size:,} bytes, and {METADATA} has data up to byte {end:,}"
                yield DamagedError(cause, file=file, code="file-cut" if size else "file-empty")

    def state_dict(self) -> dict[Any, Any]:
        """Nested as it was saved, but that a list is a dict by index. Its leaves are Tensors or inert values."""
        state: dict[Any, Any] = {}
        for (*parents, key), entry in self.entries.items():
            node = state
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = self._value(entry) if isinstance(entry, Span) else self._tensor(entry)
        return state

    def _value(self, span: Span) -> Any:
        if span not in self._values:
            file = self._files.setdefault(span.file, self.folder / span.file)
            archive = open_archive(file, span.offset, span.length)
            self._values[span] = archive.value
            self.records.setdefault(file, []).extend(archive.records())
        return self._values[span]

    def _tensor(self, entry: TensorEntry) -> Tensor:
        if not entry.chunks and not math.prod(entry.shape):
            return Tensor(entry.dtype, entry.shape, Zeros(0))
        if entry not in self._tensors:
            parts = {}
            for chunk in entry.chunks:
                with interpreting(self.folder / chunk.span.file):
                    part = parts[chunk.offsets] = as_tensor(self._value(chunk.span))
                    if (part.dtype, part.shape) != (entry.dtype, chunk.shape):
                        raise ValueError(f"a chunk is not the one that {METADATA} describes")
            whole = self._tensors[entry] = _tiled(parts, 0)
            if whole.shape != entry.shape:
                raise ValueError(f"the chunks of a tensor of shape {entry.shape} do not fill it")
        return self._tensors[entry]


def _tiled(parts: Mapping[Shape, Tensor], axis: int) -> Tensor:
    """The tensor that boxes make up, given where each starts. They must leave no gap and must not overlap."""
    if axis == len(next(iter(parts))):
        return next(iter(parts.values()))
    slabs: dict[int, dict[Shape, Tensor]] = {}
    for offsets, part in sorted(parts.items(), key=lambda item: item[0]):
        slabs.setdefault(offsets[axis], {})[offsets] = part
    joined = [_tiled(slab, axis + 1) for slab in slabs.values()]
    if list(slabs) != list(accumulate((each.shape[axis] for each in joined[:-1]), initial=0)):
        raise ValueError("the chunks of a tensor leave a gap or overlap")
    return joined[0] if len(joined) == 1 else concatenate(joined, axis)


def validate(folder: StoragePath) -> ShardReport:
    report = ShardReport()
    try:
        opened = _Folder(folder)
        report.faults += opened.faults()
        if not report.faults:
            with interpreting(folder / METADATA):
                saved = opened.state_dict()
                report.records |= opened.records
                report.state = _interpret(folder, saved)
            report.header = report.state.header
    except ShardwrightError as error:
        report.faults.append(error)
    return report


def read_state(folder: StoragePath) -> CheckpointState:
    report = validate(folder)
    if report.state is None:
        raise report.faults[0]
    return report.state


def _interpret(folder: StoragePath, saved: dict[Any, Any]) -> CheckpointState:
    model = saved.pop("model", None)
    if not isinstance(model, dict):
        cause = f'holds a state dict with no "model" ({abbreviate(saved)}), which Shardwright cannot read'
        raise UnsupportedError(
            cause, file=folder, advice="Load it in the job that wrote it, and save the weights there."
        )
    weights = Weights(buffers_known=False)
    for name, value in model.items():
        if isinstance(value, Tensor):
            weights.tensors[name] = value
        else:
            weights.extras[name] = _inert(value)
    if isinstance(left_out := saved.pop(LEFT_OUT, None), list):
        weights.missing, weights.frozen_saved = [*map(str, left_out)], None if left_out else False
    optimizer = _optimizer(saved.pop("optimizer", None), weights.tensors)
    owners = {tensor: name for name, tensor in optimizer.masters.items()}
    for name, tensor in weights.tensors.items():
        if owners.setdefault(tensor, name) != name:
            weights.tied[name] = owners[tensor]
        elif optimizer.groups and name not in optimizer.masters:
            (weights.frozen if tensor.dtype.is_float else weights.buffers).add(name)
    rest = {key: _inert(value) for key, value in saved.items()}
    step = rest.pop("step") if type(rest.get("step")) is int else None
    header = Header(folder / METADATA, step, scheduler=rest.pop("lr_scheduler", None), client_state=rest)
    return CheckpointState(folder, header, Partitioning(), weights, optimizer)


def _optimizer(saved: Any, tensors: Mapping[str, Tensor]) -> OptimizerState:
    groups = _inert(dig(saved, "param_groups"))
    if not isinstance(groups, list) or any(name not in tensors for group in groups for name in group["params"]):
        return OptimizerState(state_problem='it has none under "optimizer", by the names of the model')
    optimizer = OptimizerState()
    for group in groups:
        names = group.pop("params")
        scalars: dict[str, Any] = {}
        for name in names:
            optimizer.masters[name], optimizer.state[name] = tensors[name], {}
            for key, value in as_dict(dig(saved, "state", name)).items():
                if key != "step" and isinstance(value, Tensor) and value.shape == tensors[name].shape:
                    optimizer.state[name][key] = value
                elif isinstance(value, Tensor) and value.numel > 1:
                    optimizer.state_problem = f"its state {key!r} has not one value for each element"
                else:
                    scalars.setdefault(key, _inert(value))
        optimizer.groups.append(OptimizerGroup({name: tensors[name].shape for name in names}, group, scalars))
    return optimizer


def _inert(value: Any) -> Any:
    """A part of the state dict as a pickle would hold it."""
    if isinstance(value, Tensor):
        return pickled_tensor(value)
    if not isinstance(value, dict):
        return value
    if value and set(value) == set(range(len(value))):
        return [_inert(value[index]) for index in range(len(value))]
    return {key: _inert(each) for key, each in value.items()}
