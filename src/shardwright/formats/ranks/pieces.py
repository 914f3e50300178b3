"""One rank's part of a tensor, as a pickled DTensor or ShardedTensor describes it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.errors import UnsupportedError
from shardwright.formats.state_dicts.copies import agreed, checksums
from shardwright.formats.state_dicts.trees import tiled
from shardwright.serialization.inert import Call, Global, as_dict
from shardwright.serialization.pickled_tensors import View, as_shape, as_view, is_tensor
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, DType, Shape, Tensor


class Cut(NamedTuple):
    """How one axis of a device mesh cuts a tensor. `stride` is `_StridedShard`'s split factor."""

    mesh_axis: int
    axis: int
    stride: int


class Piece(NamedTuple):
    """What one rank holds. A ShardedTensor has offsets, and a DTensor has `cuts` and a place in the mesh instead."""

    dtype: DType
    shape: Shape
    boxes: tuple[tuple[Shape, Tensor], ...]
    cuts: tuple[Cut, ...] = ()
    coordinates: Shape | None = None


def attributes(value: Any) -> dict[str, Any]:
    """Of an object or of its pickled state, with slots or without."""
    state = value.state if isinstance(value, Call) else value
    return as_dict(state[0]) | as_dict(state[1]) if isinstance(state, tuple) else as_dict(state)


def subclass_of(value: Any) -> str | None:
    """The name of a pickled tensor's class, if it is not torch's own."""
    wrapped = is_tensor(value) and value.target.name.startswith("_rebuild_from_type")
    kind = value.args[1] if wrapped else value.target if isinstance(value, Call) and value.new else None
    return kind.name if isinstance(kind, Global) else None


def piece_of(value: Any, file: StoragePath, made: dict[View, Tensor]) -> Piece | None:
    """None for what is not sharded. `made` gives tied names one Tensor."""

    def local(saved: Any) -> Tensor:
        if (view := as_view(saved)) is None:
            raise _unknown(file, "shards that are not plain tensors")
        return made.get(view) or made.setdefault(view, view.tensor())

    kind = subclass_of(value)
    if kind not in ("DTensor", "ShardedTensor"):
        return None
    state = value.state if value.new else value.args[3]
    if kind == "ShardedTensor":
        shards, whole = [attributes(shard) for shard in state[0]], attributes(state[1])
        boxes = tuple((as_shape(attributes(s["metadata"])["shard_offsets"]), local(s["tensor"])) for s in shards)
        return Piece(DTYPES[whole["tensor_properties"].state[0].name], as_shape(whole["size"]), boxes)
    tensor, spec = local(attributes(state)["_local_tensor"]), attributes(attributes(state)["_spec"])
    coordinates = attributes(spec["mesh"]).get("_coordinate_on_dim")
    if coordinates is None:
        raise _unknown(file, "a DTensor that does not record this rank's place in its mesh")
    shape = as_shape(spec["tensor_meta"].args[0])
    return Piece(tensor.dtype, shape, (((), tensor),), _cuts(spec, len(shape), file), as_shape(coordinates))


def _cuts(spec: Mapping[str, Any], axes: int, file: StoragePath) -> tuple[Cut, ...]:
    cuts = []
    for mesh_axis, placement in enumerate(spec["placements"]):
        kind, fields = placement.target.name, attributes(placement)
        if kind in ("Shard", "_StridedShard"):
            stride = fields.get("split_factor", fields.get("sf")) if kind == "_StridedShard" else 1
            cuts.append(Cut(mesh_axis, fields["dim"] % axes, as_shape([stride])[0]))
        elif kind != "Replicate":
            raise _unknown(file, f"a DTensor with the placement {kind}")
    orders = [list(entry.args[1]) for entry in spec.get("shard_order") or ()]
    if any(order != sorted(order) for order in orders) and all(cut.stride == 1 for cut in cuts):
        raise _unknown(file, "a DTensor with a shard order of its own")
    return tuple(cuts)


def _unknown(file: StoragePath, what: str) -> UnsupportedError:
    advice = "Load it in the job that wrote it, and save it with torch.distributed.checkpoint."
    return UnsupportedError(f"holds {what}, which Shardwright cannot read", file=file, advice=advice)


def share(length: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the length of a rank's part, as `torch.chunk` cuts."""
    each = -(-length // ranks)
    start = min(rank * each, length)
    return start, min(each, length - start)


def joined(name: str, pieces: Mapping[StoragePath, Piece]) -> Tensor:
    """The whole tensor. Replicas whose checksums are not the same are compared as they are read."""
    first = next(iter(pieces.values()))
    # A mesh's own fields change with each release of torch, but its ranks' coordinates span it.
    mesh = [max(axis) + 1 for axis in zip(*(piece.coordinates or () for piece in pieces.values()), strict=True)]
    copies: dict[tuple[Shape, Shape], dict[StoragePath, Tensor]] = {}
    for file, piece in pieces.items():
        if (piece.dtype, piece.shape, piece.cuts) != (first.dtype, first.shape, first.cuts):
            raise ValueError(f"{name} is another tensor in {file.name} than on the first rank")
        for offsets, tensor in piece.boxes:
            start = offsets if piece.coordinates is None else _offsets(piece, piece.coordinates, mesh, file)
            copies.setdefault((start, tensor.shape), {})[file] = tensor
    boxes = []
    for (offsets, _), by_file in copies.items():
        tensors = list(by_file.values())
        sums = {checksums(tensor.source) for tensor in tensors} if tensors[1:] and tensors[0].numel else {True}
        cause = f"has another {name} than its replica {next(iter(by_file)).name}"
        boxes.append((offsets, tensors[0] if len(sums) == 1 and all(sums) else agreed(tensors, cause, list(by_file))))
    return tiled(name, first.dtype, first.shape, boxes)


def _offsets(piece: Piece, coordinates: Shape, mesh: Sequence[int], file: StoragePath) -> Shape:
    """FSDP's strided cut is made of what tensor parallelism, on a later axis of the mesh, has left."""
    offsets, sizes = [0] * len(piece.shape), list(piece.shape)
    for cut in sorted(piece.cuts, key=lambda cut: cut.stride):
        later = [mesh[each.mesh_axis] for each in piece.cuts if each.axis == cut.axis and each > cut]
        if cut.stride not in (1, math.prod(later)):
            raise _unknown(file, "a DTensor whose shards are interleaved")
        start, sizes[cut.axis] = share(sizes[cut.axis], mesh[cut.mesh_axis], coordinates[cut.mesh_axis])
        offsets[cut.axis] += start
    return tuple(offsets)
