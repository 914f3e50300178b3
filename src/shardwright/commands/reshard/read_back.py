"""Reopens what was written, before it gets its name, and compares it with the source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardwright.checkpoint.state import ZeroState
from shardwright.errors import DamagedError, OutputError
from shardwright.formats.dcp.writer import DcpFiles
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.formats.deepspeed.writing.files import NativeFiles
from shardwright.formats.deepspeed.writing.groups import MASTER, ParameterGroup
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.serialization.pickled_tensors import as_number
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Chain, Slice, Stored
from shardwright.transfer.verifier import Record

_ZIP_END = 22  # the bytes of an archive's last record
_SAMPLE = 64  # bytes: whole elements of any type


def prove_native(
    folder: StoragePath,
    shown: object,
    source: ZeroState,
    groups: Sequence[ParameterGroup],
    job: TargetJob,
    files: NativeFiles,
) -> None:
    """The reader accepts only buffers that hold each element exactly once. The samples show that they are in place."""
    try:
        found = read_contents(folder)
        if found.defects:
            raise found.defects[0]
    except DamagedError as error:
        raise _unproven(shown, error.summary) from error
    facts = {
        "ranks, stage and step": (found.world_size, found.stage, found.model.step),
        "groups": [(set(g.shapes), as_number(g.scalars.get("step"))) for g in found.optimizer.groups],
        "ties": {alias: owner for alias, owner in found.weights.tied.items() if owner in source.optimizer.masters},
    }
    wanted = (
        (job.world_size, job.stage, source.model.step),
        [(set(group.shapes), as_number(group.scalars.get("step"))) for group in groups],
        {alias: owner for alias, owner in source.weights.tied.items() if owner in source.optimizer.masters},
    )
    for (what, value), expected in zip(facts.items(), wanted, strict=True):
        if value != expected:
            raise _unproven(shown, f"its {what} are not the source's")
    old = {(key, name): t for group in groups for key, by_name in group.tensors.items() for name, t in by_name.items()}
    old |= {(MASTER, name): source.weights.tensors[name] for name in [*files.module.frozen, *source.weights.buffers]}
    new = {(MASTER, name): tensor for name, tensor in found.weights.tensors.items()}
    new |= {(key, name): tensor for name, state in found.optimizer.state.items() for key, tensor in state.items()}
    _compare(old, new, shown)


def _compare(old: Mapping[tuple[str, str], Tensor], new: Mapping[tuple[str, str], Tensor], shown: object) -> None:
    for (key, name), tensor in old.items():
        other = new.get((key, name))
        if other is None or (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
            raise _unproven(shown, f"it lacks {key or 'the weight'} of {name}")
    if read(Chain(_samples(t) for t in old.values())) != read(Chain(_samples(new[key]) for key in old)):
        raise _unproven(shown, "its tensors are not the source's")


def _samples(tensor: Tensor) -> Source:
    size = min(_SAMPLE, tensor.nbytes)
    last = tensor.nbytes - size
    return Chain(Slice(tensor.source, start, size) for start in (0, last // 2 // _SAMPLE * _SAMPLE, last))


def prove_dcp(folder: StoragePath, shown: object, files: DcpFiles) -> None:
    """Each place that the metadata names must hold one whole archive, and each tensor's chunks must add up to it."""
    paths = {name: folder / name for name in {name for _, name, _, _ in files.stored}}
    ends: list[Source] = []
    left = dict(files.elements)
    for item, name, offset, length in files.stored:
        archive = Stored(Record(paths[name], offset, length, None, ""))
        ends += [Slice(archive, 0, 4), Slice(archive, length - _ZIP_END, 4)]
        for key in left.keys() & item.keys:
            left[key] -= item.value.numel
    if any(left.values()) or read(Chain(ends)) != b"PK\x03\x04PK\x05\x06" * len(files.stored):
        raise _unproven(shown, "its metadata does not match its data")


def _unproven(shown: object, why: str) -> OutputError:
    advice = "Nothing was kept. Check the disk and try again; if it recurs, report it as a bug in Shardwright."
    return OutputError(f"did not read back as it was written: {why}", file=shown, advice=advice, code="output-unproven")
