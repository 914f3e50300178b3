"""Tensors that were stored more than once: tied weights, and the shards of replicas."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence

from shardwright.errors import DamagedError
from shardwright.storage.sinks import Sink
from shardwright.tensors import Source, Tensor
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.joins import Agreed, Interleaved
from shardwright.transfer.sources import Chain, Slice, Stored

_HEAD = re.compile(r"(.*\.)?((lm_)?head|output|embed_out|decoder|embed_tokens)\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(\w*embed\w*|wte|shared)\.weight")


def checksums(source: Source) -> Hashable:
    """Equal for two sources that are made alike of records with equal checksums. None if that cannot be told."""
    if isinstance(source, Stored):
        return None if source.record.crc is None else (source.size, source.record.crc)
    if isinstance(source, Slice):
        return (inner := checksums(source.source)) and (source.offset, source.size, inner)
    if isinstance(source, Chain | Interleaved):
        parts = tuple(map(checksums, source.parts))
        return (type(source), parts) if all(parts) else None
    return None


def agreed(copies: Sequence[Tensor], cause: str, files: Sequence[object]) -> Tensor:
    """The first copy, compared with the others as it is read."""

    def differs(index: int) -> Exception:
        run([CopyItem(each.source, Sink()) for each in (copies[0], copies[index])])  # damage names its own file
        advice = "Bring together the files of one save, or use an earlier checkpoint."
        return DamagedError(cause, file=files[index], advice=advice, code="replicas-differ")

    return Tensor(copies[0].dtype, copies[0].shape, Agreed([each.source for each in copies], differs))


def tie(tensors: dict[str, Tensor], trained: Collection[str], folder: object) -> dict[str, str]:
    """Each alias and its owner. In `tensors`, they get one Tensor.

    Equal checksums only suggest a tie, so the two copies are compared whenever the weight is read.
    """
    owners = {tensors[name]: name for name in trained}
    tied = {name: owners[t] for name, t in tensors.items() if owners.setdefault(t, name) != name and t.numel}
    for alias, owner in _stored_twice({n: t for n, t in tensors.items() if n not in tied}, trained).items():
        both = agreed([tensors[owner], tensors[alias]], f"{alias} is not {owner}, as it seemed", [folder] * 2)
        tied = {name: owner if old == alias else old for name, old in tied.items()} | {alias: owner}
        tensors |= dict.fromkeys([owner, *(name for name in tied if tied[name] == owner)], both)
    return tied


def _stored_twice(tensors: Mapping[str, Tensor], trained: Collection[str]) -> dict[str, str]:
    """Output layers that equal an embedding and are not trained apart from it."""
    found: dict[str, str] = {}
    embeddings = list(filter(_EMBEDDING.fullmatch, tensors))
    for alias, tensor in tensors.items():
        if alias in trained or alias in found.values() or not _HEAD.fullmatch(alias):
            continue
        for owner in embeddings:
            other = tensors[owner]
            alike = owner != alias and owner not in found and (other.dtype, other.shape) == (tensor.dtype, tensor.shape)
            if alike and (sums := checksums(tensor.source)) and sums == checksums(other.source):
                found[alias] = owner
                break
    return found
