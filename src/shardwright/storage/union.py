"""Several folders seen as one, such as the same folder on nodes with their own disks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from shardwright.storage.paths import StoragePath

T = TypeVar("T")
A = TypeVar("A")


class UnionPath(StoragePath):
    """A folder in which a name is looked up in each layer in turn. The first layer names the whole.

    `chosen` overrides that lookup: by relative path, the copy that stands for a file, or None to hide it.
    """

    def __init__(self, layers: Sequence[StoragePath], chosen: Mapping[str, StoragePath | None] | None = None) -> None:
        self._layers, self._chosen = list(layers), chosen or {}

    @property
    def layers(self) -> list[StoragePath]:
        return self._layers

    @property
    def distant(self) -> bool:
        return any(layer.distant for layer in self.layers)

    def __str__(self) -> str:
        return str(self.layers[0])

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def parent(self) -> StoragePath:
        return UnionPath([layer.parent for layer in self.layers])

    def __truediv__(self, name: str) -> StoragePath:
        if file := self._chosen.get(name):
            return file
        folder = self._below(name)
        is_file = in_parallel(lambda child: child.is_file(), folder.layers)
        return folder.layers[is_file.index(True)] if any(is_file) else folder

    def _below(self, name: str) -> UnionPath:
        start = f"{name}/"
        inside = {path.removeprefix(start): file for path, file in self._chosen.items() if path.startswith(start)}
        return UnionPath([layer / name for layer in self.layers], inside)

    def is_dir(self) -> bool:
        return any(layer.is_dir() for layer in self.layers)

    def is_file(self) -> bool:
        return False

    def iterdir(self) -> list[StoragePath]:
        copies: dict[str, list[StoragePath]] = {}
        for entries in in_parallel(lambda layer: layer.iterdir() if layer.is_dir() else [], self.layers):
            for entry in entries:
                copies.setdefault(entry.name, []).append(entry)
        found = (self._chosen[name] if name in self._chosen else self._first(copies[name]) for name in sorted(copies))
        return list(filter(None, found))

    def _first(self, copies: list[StoragePath]) -> StoragePath:
        if all(copy.is_dir() for copy in copies):
            return self._below(copies[0].name)
        return next((copy for copy in copies if copy.is_file()), copies[0])

    def size(self) -> int:
        return self.layers[0].size()

    def read_into(self, offset: int, out: memoryview) -> None:
        self.layers[0].read_into(offset, out)


def in_parallel(ask: Callable[[T], A], items: Sequence[T]) -> list[A]:
    """`ask(item)` for each item, in the time that the slowest host takes to answer."""
    if len(items) < 2:
        return [*map(ask, items)]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, items))
