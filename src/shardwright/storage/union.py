"""Several folders seen as one: the pieces of a checkpoint on nodes with their own disks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardwright.storage.paths import StoragePath

T = TypeVar("T")
A = TypeVar("A")


class UnionPath(StoragePath):
    """A name is looked up in each layer in turn. The first layer names the whole."""

    def __init__(self, layers: Sequence[StoragePath]) -> None:
        self._layers = list(layers)

    @property
    def layers(self) -> list[StoragePath]:
        return self._layers

    def __str__(self) -> str:
        return str(self.layers[0])

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def parent(self) -> StoragePath:
        return UnionPath([layer.parent for layer in self.layers])

    def __truediv__(self, name: str) -> StoragePath:
        children = [layer / name for layer in self.layers]
        is_file = in_parallel(lambda child: child.is_file(), children)
        return children[is_file.index(True)] if any(is_file) else UnionPath(children)

    def is_dir(self) -> bool:
        return any(layer.is_dir() for layer in self.layers)

    def is_file(self) -> bool:
        return False

    def copies(self) -> dict[str, list[StoragePath]]:
        """Each name in this folder, with every layer's entry for it."""
        found: dict[str, list[StoragePath]] = {}
        for entries in in_parallel(lambda layer: layer.iterdir() if layer.is_dir() else [], self.layers):
            for entry in entries:
                found.setdefault(entry.name, []).append(entry)
        return dict(sorted(found.items()))

    def iterdir(self) -> list[StoragePath]:
        return [
            UnionPath([layer / name for layer in self.layers])
            if all(entry.is_dir() for entry in entries)
            else next((entry for entry in entries if entry.is_file()), entries[0])
            for name, entries in self.copies().items()
        ]

    def size(self) -> int:
        return self.layers[0].size()

    def read_into(self, offset: int, out: memoryview) -> None:
        self.layers[0].read_into(offset, out)


def in_parallel(ask: Callable[[T], A], items: Sequence[T]) -> list[A]:
    """Each host's answer, in the time that the slowest takes."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, items))
