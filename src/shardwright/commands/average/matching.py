"""Which tensors of several models go together, and their means."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from shardwright.errors import ModelMismatchError, UnsupportedError
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.text import abbreviate
from shardwright.transfer.joins import Agreed
from shardwright.transfer.means import has_a_mean, mean
from shardwright.transfer.sources import Deferred

#: Weights that are integers are quantized, and the mean of their scales would go with no source's.
_QUANTIZED = re.compile(r"(weight|weight_packed|_blocks)$")
_ONE_MODEL = "Only checkpoints of one model can be averaged. To leave tensors out, give --exclude."


class Member(NamedTuple):
    """One source's tensors. Tied names have the same one."""

    path: StoragePath
    tensors: Mapping[str, Tensor]
    coefficient: float


def means(
    members: Sequence[Member], ties: Mapping[str, str], wanted: Callable[[str], bool], to_be_narrowed: bool
) -> dict[str, Tensor]:
    """For every name that some member has. It is an error if a `wanted` one is not the same tensor in all.

    `ties` are those that the model's config declares.
    """
    found: dict[str, Tensor] = {}
    absent: dict[StoragePath, list[str]] = {}
    for names in _tied_groups(members, ties):
        held = [_own(member, names) for member in members]
        try:
            tensor = _combined(names[0], members, held, to_be_narrowed)
        except ModelMismatchError as error:
            if any(map(wanted, names)):
                if all(held):
                    raise
                absent.setdefault(members[held.index(None)].path, []).append(names[0])
            tensor = _unreadable(next(filter(None, reversed(held))), error)
        found |= dict.fromkeys(names, tensor)
    for path, names in absent.items():
        other = next(member.path for member in members if names[0] in member.tensors)
        raise ModelMismatchError(f"has no {abbreviate(names)}, unlike {other}", file=path, advice=_ONE_MODEL)
    return found


def _tied_groups(members: Sequence[Member], declared: Mapping[str, str]) -> list[list[str]]:
    """Names go together if any member ties them, or leaves one out for loading to tie."""
    groups = {name: [name] for member in members for name in member.tensors}
    pairs = [pair for pair in declared.items() if any(pair[0] not in member.tensors for member in members)]
    for member in members:
        owners: dict[Tensor, str] = {}
        pairs += [(name, owners.setdefault(tensor, name)) for name, tensor in member.tensors.items() if tensor.numel]
    for alias, owner in pairs:
        if alias in groups and owner in groups and groups[alias] is not groups[owner]:
            joined = groups[owner] + groups[alias]
            groups |= dict.fromkeys(joined, joined)
    return list({id(group): group for group in groups.values()}.values())


def _own(member: Member, names: Sequence[str]) -> Tensor | None:
    """A file may have a copy under each tied name. Reading fails if they differ."""
    copies = {member.tensors[name]: name for name in names if name in member.tensors}
    if len(copies) < 2:
        return next(iter(copies), None)
    first, listed = next(iter(copies)), list(copies.values())
    cause = f"has different tensors for {abbreviate(listed)}, which another source ties"
    error = ModelMismatchError(cause, file=member.path, advice=_ONE_MODEL)
    if any((each.dtype, each.shape) != (first.dtype, first.shape) for each in copies):
        raise error
    return replace(first, source=Agreed([each.source for each in copies], lambda _: error))


def _combined(name: str, members: Sequence[Member], held: Sequence[Tensor | None], to_be_narrowed: bool) -> Tensor:
    tensors = [each for each in held if each]
    if len(tensors) < len(held):
        raise ModelMismatchError(f"has no {name}", file=members[held.index(None)].path, advice=_ONE_MODEL)
    last, exact = tensors[-1], not has_a_mean(tensors[-1].dtype)
    quantized = exact and (last.dtype.is_float or bool(_QUANTIZED.search(name)))
    for member, each in zip(members, tensors, strict=True):
        if each.shape != last.shape or _kind(each) != _kind(last) or (quantized and each.dtype != last.dtype):
            here, there = (f"{tensor.dtype.name} {list(tensor.shape)}" for tensor in (each, last))
            if _kind(each) == _kind(last) and each.shape != last.shape:
                here, there = (f"of shape {list(tensor.shape)}" for tensor in (each, last))
            cause = f"its {name} is {here}, and that of {members[-1].path} is {there}"
            raise ModelMismatchError(cause, file=member.path, advice=_ONE_MODEL)
    if not exact:
        return mean(tensors, [member.coefficient for member in members], to_be_narrowed=to_be_narrowed)
    if not quantized:
        return last

    def differs(index: int) -> Exception:
        cause = f"its {name} is quantized, and is not the same as in {members[0].path}"
        return UnsupportedError(cause, file=members[index].path, advice="Average first, and quantize the result.")

    return replace(last, source=Agreed([each.source for each in tensors], differs))


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return has_a_mean(tensor.dtype), tensor.dtype.is_float


def _unreadable(tensor: Tensor, error: Exception) -> Tensor:
    """Holds the place of a tensor that has no mean, and that the patterns are to leave out."""

    def fail() -> NoReturn:
        raise error

    return replace(tensor, source=Deferred(tensor.nbytes, fail))
