"""What ssh hosts and object stores have in common: paths that are only text, and answers worth remembering."""

from __future__ import annotations

import copy
import posixpath
from abc import abstractmethod
from typing import NamedTuple, TypeVar

from shardwright.errors import DamagedError
from shardwright.storage.header_cache import HeaderCache, identity
from shardwright.storage.paths import StoragePath

R = TypeVar("R", bound="RemotePath")


class RemoteStat(NamedTuple):
    """`version` changes when the file does."""

    is_dir: bool
    size: int
    version: str
    permissions: int = 0o777


class RemotePath(StoragePath):
    """A place remembers its entry, and a listing gives its children theirs. Make a new place to look again."""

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

    @property
    def entry(self) -> RemoteStat | None:
        if not self._entry:
            self._entry = [self._stat()]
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
        for name, entry in sorted(self._list().items()):
            if name not in ("", ".", "..") and "/" not in name:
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

    def _changed(self) -> DamagedError:
        advice = "Wait until the job or the copy has finished with it, then try again."
        return DamagedError("changed while it was being read", file=self, advice=advice, code="file-changed")
