"""Reopens what was written, before it gets its name, and compares it with the source."""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.checkpoint.format import Format
from shardwright.checkpoint.write_plan import Expected
from shardwright.errors import DamagedError, OutputError
from shardwright.storage.paths import StoragePath, VirtualFile
from shardwright.tensors import Source, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Chain, Slice

_SAMPLE = 64  # bytes: whole elements of any type


def read_back(folder: StoragePath, format: Format, expected: Expected, shown: object) -> None:
    """Raise unless `folder` holds what was planned. `shown` is the output's name, for errors.

    A reader accepts only files that hold each element exactly once. The samples show that they are in place.
    """
    try:
        found = format.read(folder)
        if found.defects:
            raise found.defects[0]
    except DamagedError as error:
        raise _unproven(shown, error.summary) from error
    trained = {name for names, _ in expected.groups for name in names}
    step = None if expected.step is None else found.step
    facts = {
        "ranks, stage and step": ((found.partitioning, step), (expected.partitioning, expected.step)),
        "groups": ([(set(group.shapes), group.step) for group in found.optimizer.groups], list(expected.groups)),
        "ties": ({alias: owner for alias, owner in found.weights.tied.items() if owner in trained}, expected.tied),
    }
    for what, (value, wanted) in facts.items():
        if wanted is not None and value != wanted:
            raise _unproven(shown, f"its {what} are not the source's")
    tensors = {("", name): tensor for name, tensor in found.weights.tensors.items()}
    tensors |= {(key, name): tensor for name, state in found.optimizer.state.items() for key, tensor in state.items()}
    _compare(expected.tensors, tensors, shown)


def in_memory(name: str, source: Source) -> StoragePath:
    """A small file of the plan, as if it had been written."""
    data = memoryview(read(source))

    def read_into(offset: int, out: memoryview) -> None:
        out[:] = data[offset : offset + len(out)]

    return VirtualFile(name, name, len(data), read_into)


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


def _unproven(shown: object, why: str) -> OutputError:
    advice = "Nothing was kept. Check the disk and try again; if it recurs, report it as a bug in Shardwright."
    return OutputError(f"did not read back as it was written: {why}", file=shown, advice=advice, code="output-unproven")
