"""Joins the state dicts that ranks saved by themselves into one of whole tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.checkpoint.format import ShardReport
from shardwright.errors import DamagedError
from shardwright.formats.ranks.pieces import Piece, joined, piece_of
from shardwright.formats.state_dicts.contents import Parts
from shardwright.formats.state_dicts.trees import KeyPath, Tree, inert, nested, open_file, tree_of
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import View, as_number
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.text import format_ranks, pluralize
from shardwright.transfer.joins import concatenate

#: Each value of a state dict, as each rank's file has it.
Leaves = dict[KeyPath, dict[StoragePath, Any]]


def require_files(files: Sequence[StoragePath], kind: str, report: ShardReport) -> None:
    """`files` are those of all ranks, in order."""
    names = report.files_by_rank[kind] = [file.name if file.is_file() else None for file in files]
    if absent := [rank for rank, name in enumerate(names) if name is None]:
        cause = f"is missing. Of {pluralize(len(files), 'rank')}, there is no such file for {format_ranks(absent)}"
        advice = "If the job had no shared filesystem, the rest is on its other nodes: gather it."
        raise DamagedError(cause, file=files[absent[0]], advice=advice, code="shards-missing")


def read_model(files: Sequence[StoragePath], report: ShardReport, thorough: bool) -> Parts:
    """Where ranks differ in a buffer, the first rank's is taken, as DCP takes one."""
    leaves = _read(files, "model", report, thorough)
    sharded = [".".join(map(str, path)) for path, values in leaves.items() if _is_sharded(values)]
    with interpreting(files[0].parent):
        for path, values in leaves.items():
            shapes = {value.shape for value in values.values() if isinstance(value, Tensor)}
            if len(shapes) > 1 and not str(path[-1]).endswith("_flat_param"):
                raise ValueError(f"the ranks hold {path[-1]} in different shapes, and do not say how they join")
        return Parts(nested(_joined(leaves)), parameters=sharded or None, world_size=len(files))


def add_optimizer(parts: Parts, files: Sequence[StoragePath], report: ShardReport, thorough: bool) -> None:
    leaves = _read(files, "optimizer", report, thorough)
    # FSDP1's own optimizer holds each rank's slice of the flattened parameter.
    parts.flat = bool(parts.parameters) and not any(map(_is_sharded, leaves.values()))
    with interpreting(files[0].parent):
        counts = [values for path, values in leaves.items() if path[-1] == "step" and len(values) > 1]
        for values in [max(counts, key=len)] if counts else []:
            require_one_step({file: as_number(inert(value)) for file, value in values.items()})
        for path, values in leaves.items() if parts.flat else ():
            slices = [value for value in values.values() if isinstance(value, Tensor) and len(value.shape) == 1]
            if slices and path[-1] != "step":
                leaves[path] = {files[0]: concatenate(slices, 0)}
        parts.optimizers.append(nested(_joined(leaves)))


def whole_tensors(files: Sequence[StoragePath]) -> dict[KeyPath, Tensor]:
    """The sharded tensors of one state dict."""
    leaves = _read(files, "", ShardReport(), False)
    with interpreting(files[0].parent):
        return _joined({path: values for path, values in leaves.items() if _is_sharded(values)})


def require_one_step(steps: dict[StoragePath, Any]) -> None:
    (first, step), *others = steps.items()
    for file, other in others:
        if other != step:
            cause = f"is from another save than {first.name}: its step is {other}, not {step}"
            advice = "Bring together the files of one save, or use an earlier checkpoint."
            raise DamagedError(cause, file=file, advice=advice, code="shards-mixed")


def _read(files: Sequence[StoragePath], kind: str, report: ShardReport, thorough: bool) -> Leaves:
    require_files(files, kind, report)
    leaves: Leaves = {}
    faults = []
    opened = opening_ahead(lambda file: open_file(file, report, thorough), files, 16)  # their pickles are long
    for file in files:
        try:
            with interpreting(file):
                for path, value in _leaves(as_dict(opened(file).value), (), file, {}):
                    leaves.setdefault(path, {})[file] = value
        except DamagedError as error:
            faults.append(error)
    if faults:
        report.faults += faults
        raise faults[0]
    return leaves


def _leaves(saved: Tree, path: KeyPath, file: StoragePath, made: dict[View, Tensor]) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in saved.items():
        if is_dict(value):
            yield from _leaves(as_dict(value), (*path, key), file, made)
        else:
            yield (*path, key), piece_of(value, file, made) or tree_of(value, file, made)


def _is_sharded(values: dict[StoragePath, Any]) -> bool:
    return any(isinstance(value, Piece) for value in values.values())


def _joined(leaves: Leaves) -> dict[KeyPath, Any]:
    made: dict[tuple[Piece, ...], Tensor] = {}  # tied names have the same pieces
    whole = {}
    for path, values in leaves.items():
        if _is_sharded(values):
            key = tuple(values.values())
            whole[path] = made.get(key) or made.setdefault(key, joined(".".join(map(str, path)), values))
        else:
            whole[path] = next(iter(values.values()))
    return whole
