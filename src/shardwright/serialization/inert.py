"""What a pickle's classes, functions and objects become: records that do nothing and can be written back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardwright.tensors import Source


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True)
class Call:
    """An object that a pickle would make by calling `target`, with all that the pickle then does to it."""

    target: Any
    args: tuple[Any, ...] = field(default=(), repr=False)
    new: bool = False  # made by `target.__new__`, not by a plain call
    kwargs: dict[str, Any] | None = field(default=None, repr=False)
    state: Any = field(default=None, repr=False)  # for `__setstate__`, or the attributes
    items: list[Any] | None = field(default=None, repr=False)  # appended, as to a list
    entries: dict[Any, Any] | None = field(default=None, repr=False)  # assigned, as to a dict


@dataclass(eq=False, slots=True)
class Storage:
    """The bytes behind one or more tensors. Tensors that share a storage in the file share this object."""

    kind: Global  # as in torch.FloatStorage
    numel: int
    open: Callable[[], Source] = field(repr=False)  # finds the bytes; reads none


ORDERED_DICT = Global("collections", "OrderedDict")


def ordered_dict(entries: dict[Any, Any]) -> Call:
    return Call(ORDERED_DICT, entries=entries)


def as_dict(value: Any) -> dict[Any, Any]:
    """The entries of a dict of any class. None counts as empty."""
    if isinstance(value, Call):
        return value.entries or {}
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise TypeError(f"found a {type(value).__name__} where a dict belongs")
    return value


def is_dict(value: Any) -> bool:
    if isinstance(value, Call):
        return value.entries is not None or value.target == ORDERED_DICT
    return isinstance(value, dict)


def as_int(value: Any) -> int:
    """A whole number, or the value of an enum that holds one."""
    if isinstance(value, Call) and len(value.args) == 1:
        value = value.args[0]
    if not isinstance(value, int):
        raise TypeError(f"found a {type(value).__name__} where a whole number belongs")
    return value


def dig(value: Any, *keys: str) -> Any:
    """The value under nested keys, or None if any level is absent or is no dict."""
    for key in keys:
        value = as_dict(value).get(key) if is_dict(value) else None
    return value


def all_parts(value: Any) -> Iterator[Any]:
    """The value and all that is inside it, each once."""
    seen, left = set(), [value]
    while left:
        part = left.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            left += parts_of(part)


def parts_of(value: Any) -> list[Any]:
    """The values directly inside a value."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Call):
        inside = [value.target, *value.args, value.kwargs, value.state, *(value.items or ())]
        return inside + parts_of(value.entries)
    return []
