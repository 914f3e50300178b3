"""Saved state dicts as trees, and the tensors that boxes make up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from shardwright.checkpoint.format import ShardReport
from shardwright.errors import UnsupportedError
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import View, as_view, is_tensor, pickled_tensor
from shardwright.serialization.torch_reader import TorchFile, interpreting, open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DType, Shape, Tensor
from shardwright.transfer.joins import concatenate
from shardwright.transfer.sources import Zeros
from shardwright.transfer.verifier import Records

Tree = dict[Any, Any]
KeyPath = tuple[str | int, ...]


def open_file(path: StoragePath, report: ShardReport, thorough: bool) -> TorchFile:
    """If `thorough`, the report gets the file's records."""
    file = open_torch_file(path)
    if thorough:
        with interpreting(path):
            report.records[path] = Records(path, file.records())
    return file


def tree_of(value: Any, file: StoragePath, made: dict[View, Tensor] | None = None) -> Any:
    """A pickled state dict of whole tensors. Names that share their bytes get one Tensor."""
    made = {} if made is None else made
    if is_dict(value):
        return {key: tree_of(each, file, made) for key, each in as_dict(value).items()}
    if view := as_view(value):
        return made.get(view) or made.setdefault(view, view.tensor())
    if is_tensor(value):
        advice = "Load it in the job that wrote it, and save whole, plain tensors there."
        raise UnsupportedError("holds a kind of tensor that Shardwright cannot read", file=file, advice=advice)
    return value


def nested(leaves: Mapping[KeyPath, Any]) -> Tree:
    """The tree that has these paths. A list becomes a dict by index."""
    tree: Tree = {}
    for (*parents, key), value in leaves.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return tree


def dotted(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves, by dotted name. A module's extra state is one leaf."""
    for key, value in tree.items():
        if isinstance(value, dict) and not str(key).endswith("_extra_state"):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def inert(value: Any) -> Any:
    """A part of a tree as a pickle would hold it."""
    if isinstance(value, Tensor):
        return pickled_tensor(value)
    if not isinstance(value, dict):
        return value
    if value and set(value) == set(range(len(value))):
        return [inert(value[index]) for index in range(len(value))]
    return {key: inert(each) for key, each in value.items()}


def tiled(name: str, dtype: DType, shape: Shape, boxes: Sequence[tuple[Shape, Tensor]]) -> Tensor:
    """The tensor that boxes make up, given where each starts. They must leave no gap and must not overlap."""
    parts = {offsets: box for offsets, box in boxes if box.numel}
    if not parts and 0 in shape:
        return Tensor(dtype, shape, Zeros(0))
    fit = all(len(offsets) == len(box.shape) == len(shape) for offsets, box in parts.items())
    whole = _joined(parts, 0) if fit and 0 < len(parts) == sum(bool(box.numel) for _, box in boxes) else None
    if whole is None or (whole.dtype, whole.shape) != (dtype, shape):
        raise ValueError(f"the chunks of {name} leave a gap or overlap in its shape {list(shape)}")
    return whole


def _joined(parts: Mapping[Shape, Tensor], axis: int) -> Tensor | None:
    if axis == len(next(iter(parts))):
        return next(iter(parts.values()))
    slabs: dict[int, dict[Shape, Tensor]] = {}
    for offsets in sorted(parts):
        slabs.setdefault(offsets[axis], {})[offsets] = parts[offsets]
    joined = [each for slab in slabs.values() if (each := _joined(slab, axis + 1))]
    if list(slabs) != list(accumulate((each.shape[axis] for each in joined), initial=0))[:-1]:
        return None
    if len({(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in joined}) > 1:
        return None
    return joined[0] if len(joined) == 1 else concatenate(joined, axis)
