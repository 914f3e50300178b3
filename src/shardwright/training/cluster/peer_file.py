"""A file that another rank offers, as a place."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from shardwright.errors import NotFoundError
from shardwright.storage.places import Place


class PeerFile(Place):
    def __init__(self, shown: str, path: str, size: int, read_into: Callable[[int, memoryview], None]) -> None:
        self._shown, self._path, self._size, self._read_into = shown, path, size, read_into

    def __str__(self) -> str:
        return self._shown

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> Place:
        raise NotFoundError("is offered without its folder", file=self)

    def __truediv__(self, name: str) -> Place:
        raise NotFoundError("is not a folder", file=self)

    def is_dir(self) -> bool:
        return False

    def is_file(self) -> bool:
        return True

    def iterdir(self) -> list[Place]:
        return []

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, out: memoryview) -> None:
        self._read_into(offset, out)
