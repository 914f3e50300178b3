"""Per-rank FSDP2 files for another world size: the first rank's pickles, with each DTensor cut anew."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.conventions import VERL_STEP, VERL_TRACKER
from shardwright.checkpoint.manifest import ManifestCheck
from shardwright.checkpoint.state import CheckpointState, Partitioning
from shardwright.checkpoint.write_plan import Expected, WritePlan, WriteRequest
from shardwright.errors import UnsupportedError
from shardwright.formats.ranks.files import CONFIG, SHARD, list_shards, model_folders, read_config, shard_name
from shardwright.formats.ranks.pieces import attributes, piece_of, share, subclass_of
from shardwright.formats.ranks.reader import whole_tensors
from shardwright.formats.state_dicts.trees import KeyPath
from shardwright.serialization.inert import Call, as_dict, is_dict
from shardwright.serialization.pickled_tensors import as_shape, as_view, pickled_tensor
from shardwright.serialization.torch_reader import interpreting, open_torch_file, zip_records
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, Shape, Source, Tensor, row_major_strides
from shardwright.transfer.outputs import LazyFiles
from shardwright.transfer.sources import Chain, Raw, Slice, checked_file, restricted

Makers = dict[str, Callable[[], Source]]
_WORLD_GROUP = "0"


def plan_ranks(source: CheckpointState, request: WriteRequest) -> WritePlan:
    """A step's folder becomes a run with that one step, and a model's folder stays one."""
    size, folder = request.world_size, source.folder
    assert size is not None
    if problem := source.optimizer.numbered is None and source.optimizer.groups and source.optimizer.state_problem:
        raise _refusal(folder, f"has an optimizer that cannot be cut by element: {problem}")
    files: Makers = dict(_others(folder, ""))
    meshes: set[Shape] = set()
    for model in model_folders(folder):
        prefix = "" if model == folder else f"{model.name}/"
        files |= {prefix + name: make for name, make in _model_files(model, size, meshes).items()}
    inside = folder.name if VERL_STEP.fullmatch(folder.name) else ""
    tracker: Makers = {VERL_TRACKER: partial(Raw, str(source.step).encode())} if inside else {}
    weights, trained = source.weights, source.optimizer
    tensors = {("", name): tensor for name, tensor in weights.tensors.items()}
    tensors |= {(key, name): tensor for name, state in trained.state.items() for key, tensor in state.items()}
    groups = [(set(group.shapes), group.step) for group in trained.groups]
    expected = Expected(Partitioning(size), source.step if inside else None, tensors, groups, None)
    keep = [f"FSDP2 on a device mesh of shape {list(mesh)}" for mesh in sorted(meshes)] + ["the same global batch"]
    added = size > (source.partitioning.world_size or size)
    notes = ["The added ranks get copies of the saved ranks' random generators."] * added
    return WritePlan(
        LazyFiles(LazyFiles(files).makers(inside) | tracker), expected, None, keep, notes, None, None, inside
    )


def _others(folder: StoragePath, prefix: str) -> Iterator[tuple[str, Callable[[], Source]]]:
    for entry in folder.iterdir():
        if entry.is_dir() and prefix.count("/") < 4:
            yield from _others(entry, f"{prefix}{entry.name}/")
        elif entry.is_file() and not SHARD.fullmatch(entry.name):
            yield prefix + entry.name, partial(_copy, entry)


def _copy(file: StoragePath) -> Source:
    own = zip_records(file) if file.name.endswith(".pt") else best_records(file.name, file, ManifestCheck())
    return restricted(checked_file(file, own), file.mode())


def _model_files(folder: StoragePath, size: int, meshes: set[Shape]) -> Makers:
    files: Makers = {}
    for kind, saved in list_shards(folder).items():
        cutter = None if kind == "extra_state" else _Cutter(saved, size, meshes)
        for rank in range(size):
            name = shard_name(kind, size, rank)
            files[name] = partial(cutter.file, rank, name) if cutter else partial(_copy, saved[rank % len(saved)])
    if config := read_config(folder):
        files[CONFIG] = partial(Raw, json.dumps(config | {"world_size": size}, indent=4).encode())
    return files


def _refusal(file: StoragePath, cause: str) -> UnsupportedError:
    advice = "Resume it on the ranks that saved it, or take its weights with `shardwright export`."
    return UnsupportedError(cause, file=file, advice=advice)


class _Place(NamedTuple):
    """One rank in the new mesh, whose last axis cuts the tensors."""

    mesh: Shape
    rank: int

    @property
    def coordinates(self) -> list[int]:
        return list(divmod(self.rank, self.mesh[-1]))[-len(self.mesh) :]


class _Cutter:
    """One state dict. A mesh with replicas keeps its number of shards, as verl's `fsdp_size` does, if there are more
    ranks than that and they divide by it.
    """

    def __init__(self, files: list[StoragePath], size: int, meshes: set[Shape]) -> None:
        self._first, self._size, self._old = files[0], size, len(files)
        self._whole = whole_tensors(files)
        with interpreting(self._first):
            self._saved, last = open_torch_file(files[0]).value, open_torch_file(files[-1]).value
            self._mesh = self._new_mesh(last)
        meshes.update([self._mesh] if self._mesh else [])

    def _new_mesh(self, last: Any) -> Shape:
        values = [value for _, value in _leaves(last, ())]
        pieces = [piece for value in values if (piece := piece_of(value, self._first, {}))]
        sliced = any((view := as_view(value)) and view.shape for value in values) and not pieces and self._old > 1
        if sliced or any(piece.coordinates is None for piece in pieces):
            raise _refusal(self._first, "is from FSDP1, whose flat slices of the optimizer's state cannot be cut anew")
        if not pieces:
            return ()
        mesh = tuple(last + 1 for last in pieces[0].coordinates or ())
        for piece in pieces:
            plain = [(cut.mesh_axis, cut.stride) for cut in piece.cuts] == [(len(mesh) - 1, 1)] and len(mesh) < 3
            if not plain or piece.coordinates != pieces[0].coordinates or math.prod(mesh) != self._old:
                raise _refusal(self._first, "is split by more than FSDP, as by tensor or expert parallelism")
        replicas, left = divmod(self._size, mesh[-1])
        return (replicas, mesh[-1]) if len(mesh) == 2 and replicas > 1 and not left else (self._size,)

    def file(self, rank: int, name: str) -> Source:
        with interpreting(self._first):
            value = self._recut(self._saved, (), _Place(self._mesh, rank), {})
        return torch_file(value, name.removesuffix(".pt"))

    def _recut(self, value: Any, path: KeyPath, place: _Place, made: dict[Any, Any]) -> Any:
        """`made` keeps tied tensors one, and the mesh one object."""
        if is_dict(value):
            entries = {key: self._recut(each, (*path, key), place, made) for key, each in as_dict(value).items()}
            return replace(value, entries=entries) if isinstance(value, Call) else entries
        if subclass_of(value) != "DTensor":
            return value
        whole, state = self._whole[path], attributes(value.args[3])
        spec, old = attributes(state["_spec"]), attributes(state["_spec"])["mesh"]
        axis = attributes(spec["placements"][-1])["dim"] % len(whole.shape)
        start, count = share(whole.shape[axis], place.mesh[-1], place.coordinates[-1])
        local = made.get(whole) or made.setdefault(whole, pickled_tensor(_narrowed(whole, axis, start, count)))
        changes = {
            "mesh": made.get(old) or made.setdefault(old, _new_mesh(old, place)),
            "placements": tuple(spec["placements"][-len(place.mesh) :]),
            "shard_order": tuple(
                replace(e, args=(e.args[0], (len(place.mesh) - 1,))) for e in spec.get("shard_order") or ()
            ),
            "_hash": None,
        }
        new = _changed(value.args[3], {"_local_tensor": local, "_spec": _with(state["_spec"], changes)})
        return replace(value, args=(*value.args[:3], new))


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, each in as_dict(value).items():
        yield from _leaves(each, (*path, key)) if is_dict(each) else [((*path, key), each)]


def _narrowed(tensor: Tensor, axis: int, start: int, count: int) -> Tensor:
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    row, length = math.prod(after) * tensor.dtype.itemsize, tensor.shape[axis]
    runs = (Slice(tensor.source, (index * length + start) * row, count * row) for index in range(math.prod(before)))
    return Tensor(tensor.dtype, (*before, count, *after), Chain(runs))


def _changed(state: Any, changes: Mapping[str, Any]) -> Any:
    """An object's pickled state, with new values for those attributes that it has."""
    if isinstance(state, tuple):
        return tuple(each and _changed(each, changes) for each in state)
    return {key: changes.get(key, value) for key, value in as_dict(state).items()}


def _with(value: Call, changes: Mapping[str, Any]) -> Call:
    return replace(value, state=_changed(value.state, changes))


def _new_mesh(old: Call, place: _Place) -> Call:
    """A job takes the files only if this equals its own mesh. Releases of torch have different ones of these fields."""
    fields, shape, ranks = attributes(old), place.mesh, tuple(range(math.prod(place.mesh)))
    lost_axis = len(as_shape(fields["_coordinate_on_dim"])) > len(shape)
    numbers = Raw(struct.pack(f"<{len(ranks)}i", *ranks))
    changes = {
        "mesh": pickled_tensor(Tensor(DTYPES["int32"], shape, numbers)),
        "_rank_map": pickled_tensor(Tensor(DTYPES["int32"], (len(ranks),), numbers)),
        "_flatten_mesh_list": ranks,
        "_flatten_rank_map": ranks,
        "_coordinate_on_dim": type(fields["_coordinate_on_dim"])(place.coordinates),
        "_rank": place.rank,
        "_hash": None,
    }
    if layout := fields.get("_layout"):
        strides = row_major_strides(shape)
        axes = [
            _with(axis, {"shape": (size,) * (size > 1), "stride": (stride,) * (size > 1)})
            for axis, size, stride in zip(attributes(layout).get("axes", ()), shape, strides, strict=False)
        ]
        changes["_layout"] = _with(layout, {"axes": tuple(axes), "shape": shape, "stride": strides})
    for key in ("mesh_dim_names", "_mesh_dim_names"):
        changes[key] = fields.get(key) and fields[key][-len(shape) :]
    if len(shape) == 1:
        groups = fields.get("_dim_group_infos") or ()
        changes["_dim_group_infos"] = [
            (tag, list(ranks), _WORLD_GROUP if lost_axis else n) for tag, _, n in groups[-1:]
        ]
        changes |= {"_dim_group_names": [_WORLD_GROUP]} if lost_axis else {}
    return _with(old, changes)
