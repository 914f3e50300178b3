"""What ssh hosts and object stores have in common: paths that are only text, and answers worth remembering."""

from __future__ import annotations

import copy
import posixpath
from abc import abstractmethod
from typing import NamedTuple, TypeVar

from shardwright.errors import DamagedError
from shardwright.storage.header_cache import HeaderCache, identity
from shardwright.storage.paths import DOTS, StoragePath

R = TypeVar("R", bound="RemotePath")


class RemoteStat(NamedTuple):
    """`version` changes when the file does."""

    is_dir: bool
    size: int
    version: str
    permissions: int = 0o777


class _Answers(NamedTuple):
    """Both by path."""

    stats: dict[str, RemoteStat | None]
    listings: dict[str, dict[str, RemoteStat | None]]


class RemotePath(StoragePath):
    """A place remembers its entry, and a listing gives its children theirs. Make a new place to look again."""

    _answers: _Answers | None = None  # shared by the paths that come from one address, after `ask_once`

    def __init__(self, path: str, headers: HeaderCache | None = None) -> None:
        self.path = path
        self._entry: list[RemoteStat | None] = []  # empty until asked
        self._headers = headers or HeaderCache()
        self._identity: object = None
        self._text = ""

    def __str__(self) -> str:
        self._text = self._text or self._shown()
        return self._text

    @property
    def distant(self) -> bool:
        return True

    @abstractmethod
    def _shown(self) -> str: ...

    @abstractmethod
    def _stat(self) -> RemoteStat | None: ...

    @abstractmethod
    def _list(self) -> dict[str, RemoteStat | None]: ...

    @abstractmethod
    def _fetch(self, offset: int, out: memoryview) -> None: ...

    def at(self: R, path: str) -> R:
        """Another path on the same host or store."""
        other = copy.copy(self)
        RemotePath.__init__(other, path, self._headers)
        return other

    def ask_once(self) -> None:
        """From now on the paths made from this one share their answers, and a listing says which names are absent."""
        self._answers = _Answers({}, {})

    @property
    def entry(self) -> RemoteStat | None:
        if not self._entry:
            folder, name = posixpath.split(self.path)
            stats, listings = self._answers or _Answers({}, {})
            if self.path not in stats:
                stats[self.path] = (
                    listings[folder].get(name) if folder in listings and name not in DOTS else self._stat()
                )
            self._entry = [stats[self.path]]
        return self._entry[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self: R) -> R:
        return self.at(posixpath.dirname(self.path))

    def __truediv__(self: R, name: str) -> R:
        return self.at(posixpath.join(self.path, name))

    def is_dir(self) -> bool:
        return self.entry is not None and self.entry.is_dir

    def is_file(self) -> bool:
        return self.entry is not None and not self.entry.is_dir

    def _permissions(self) -> int:
        return self.entry.permissions if self.entry else 0

    def iterdir(self) -> list[StoragePath]:
        children: list[StoragePath] = []
        listings = self._answers.listings if self._answers else {}
        if self.path not in listings:
            listings[self.path] = self._list()
        for name, entry in sorted(listings[self.path].items()):
            if name not in DOTS and "/" not in name:
                child = self / name
                child._entry = [entry]
                children.append(child)
        return children

    def size(self) -> int:
        if self.entry is None:
            raise DamagedError("is missing", file=self, code="file-missing")
        if self.entry.is_dir:
            raise DamagedError("is not a regular file", file=self, code="not-a-file")
        return self.entry.size

    def read_into(self, offset: int, out: memoryview) -> None:
        stop = offset + len(out)
        if not out:
            return
        if stop > self.size():
            raise DamagedError(f"is cut short: it ends before byte {stop:,}", file=self, code="file-cut")
        assert self.entry is not None
        self._identity = self._identity or identity(self.path, self.entry.size, self.entry.version)
        self._headers.read_into(self._identity, self.entry.size, offset, out, self._fetch)
