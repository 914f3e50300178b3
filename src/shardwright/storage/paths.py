"""A file or folder to read from, wherever it is."""

from __future__ import annotations

import errno
import io
import os
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from shardwright.errors import DamagedError, NotFoundError, ShardwrightError, UnsupportedError
from shardwright.storage.header_cache import HeaderCache, identity
from shardwright.storage.mounts import Mount, mount_of

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

#: The most that `read_bytes` takes into memory unless told otherwise.
SMALL_FILE = 256 << 20

# A path that leads to nothing we could use. Any other failure is the disk's, and must not pass for an absent file.
_LEADS_NOWHERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM}

DOTS = ("", ".", "..")

T = TypeVar("T")


class UnreachableError(ShardwrightError):
    """A host or a store does not answer. That says nothing about its files, so it must never be reported as damage."""


class DeniedError(ShardwrightError):
    """A disk, a host or a store refuses a read for lack of permission."""


class StoragePath(ABC):
    """A file or folder to read, on any kind of storage: the part of `pathlib.Path` that a checkpoint needs.

    Failures are ShardwrightErrors. Two paths are equal if their `str` is.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoragePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> StoragePath: ...

    @abstractmethod
    def __truediv__(self, name: str) -> StoragePath: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def iterdir(self) -> list[StoragePath]:
        """What this folder holds, sorted by name."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise. Safe to call from several threads."""

    @property
    def distant(self) -> bool:
        """Whether each request waits, so that it pays to make few and large ones, and many at once."""
        return False

    @property
    def buffers_replies(self) -> bool:
        """Whether a driver gives replies memory of their own, so that `view` costs no more than `read_into`."""
        return False

    @property
    def costly_requests(self) -> bool:
        """Whether one thread of a driver's serves all requests, and spends milliseconds on each."""
        return False

    @property
    def layers(self) -> list[StoragePath]:
        """The paths that this one is made of: itself, unless it is a union."""
        return [self]

    def require_unchanged(self) -> None:  # noqa: B027 (where each read checks that, there is nothing to do)
        """Raise if the file has been replaced since it was first seen."""

    def _changed(self) -> DamagedError:
        advice = "Wait until the job or the copy has finished with it, then try again."
        return DamagedError("changed while it was being read", file=self, advice=advice, code="file-changed")

    def not_found(self) -> ShardwrightError:
        """The error for a path from the user that is neither a file nor a folder."""
        return NotFoundError("does not exist", file=self, advice="Check the path.")

    def mode(self, levels: int = 0) -> int:
        """The permissions that a copy of this file may have: what it and `levels` folders above it allow to others."""
        mode, folder = self._permissions() | 0o700, self
        for _ in range(levels):
            folder = folder.parent
            above = folder._permissions()
            mode &= 0o700 | (0o070 if above & 0o010 else 0) | (0o007 if above & 0o001 else 0)
        return mode & 0o666

    def _permissions(self) -> int:
        return 0o777  # where the storage has none

    def read(self, offset: int, size: int) -> bytes:
        return bytes(StoragePath.view(self, offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        """As `read`, for bulk data, which is worth not copying again."""
        buffer = memoryview(bytearray(size))
        self.read_into(offset, buffer)
        return buffer

    def read_bytes(self, limit: int = SMALL_FILE) -> bytes:
        """The whole of a small file."""
        size = self.size()
        if size > limit:
            raise UnsupportedError(
                f"has {size:,} bytes, and the limit for a file of its kind is {limit:,}",
                file=self,
                advice="Check that this is the right file.",
                code="over-limit",
            )
        return self.read(0, size)

    def open(self) -> io.BufferedReader:
        """A seekable stream, for libraries that want one."""
        return io.BufferedReader(_Stream(self))


class _Normal(str):
    """A path that is spelled as pathlib would spell it."""


class LocalPath(StoragePath):
    """A path on a mounted filesystem.

    No descriptor is kept between reads, so any number of shards can be open. Instead each read checks
    that the file is still the one that the first read saw.
    """

    def __init__(self, path: str | os.PathLike[str], headers: HeaderCache | None = None) -> None:
        self._text = str(path) if isinstance(path, _Normal) else str(Path(path))
        self._seen: tuple[int, int] | None = None
        self._identity: object = None
        self._mount: Mount | None = None
        self._headers = headers or HeaderCache()

    @cached_property
    def path(self) -> Path:
        return Path(self._text)

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)  # as the base class has it, but in one call: this runs for each piece that is read

    def __repr__(self) -> str:
        return f"LocalPath({self._text!r})"

    @property
    def name(self) -> str:
        name = self._text.rpartition("/")[2]
        return self._named().name if name in DOTS else name

    @property
    def parent(self) -> LocalPath:
        return LocalPath(self._named().parent, self._headers)

    def _named(self) -> Path:
        return self._call(self.path.resolve) if self.path.name in ("", "..") else self.path

    def __truediv__(self, name: str) -> LocalPath:
        """pathlib is slow, and a save of a thousand ranks is listed several times."""
        if "/" in name or name in DOTS or self._text.endswith((".", "/")):
            return LocalPath(self.path / name, self._headers)
        return LocalPath(_Normal(f"{self._text}/{name}"), self._headers)

    @property
    def distant(self) -> bool:
        if self._mount is None:
            try:
                self._mount = mount_of(self._text, os.stat(self._text))
            except (OSError, ValueError):
                return False
        return self._mount.distant

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def _mode(self) -> int:
        def look() -> int:
            try:
                return os.stat(self._text).st_mode
            except ValueError:  # a null byte
                return 0
            except OSError as error:
                if error.errno in _LEADS_NOWHERE:
                    return 0
                raise

        return self._call(look)

    def _permissions(self) -> int:
        return stat.S_IMODE(self._mode())

    def not_found(self) -> ShardwrightError:
        try:
            os.stat(self._text)
        except PermissionError as error:
            return self._failure(error)
        except (OSError, ValueError):
            dead = os.path.islink(self._text)
            cause = f"is a link to {os.readlink(self._text)}, which does not exist" if dead else "does not exist"
        else:
            cause = "is neither a file nor a folder"
        return NotFoundError(cause, file=self, advice="Check the path.")

    def iterdir(self) -> list[StoragePath]:
        return [self / name for name in sorted(self._call(lambda: os.listdir(self._text)))]

    def size(self) -> int:
        """NFS answers `stat` from a cache that can be a minute old, and asks the server when a file is opened."""
        if self._seen and self.distant:  # the next read finds out if it has changed
            return self._seen[0]
        return self._call(lambda: self._read(0, memoryview(b""))[0])

    def _read(self, offset: int, out: memoryview) -> tuple[int, int]:
        """Returns the file's size, and how much of `out` was filled."""
        try:
            descriptor = os.open(self._text, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hold us up
        except PermissionError:
            if out:
                raise
            return self._checked_size(os.stat(self._text)), 0
        try:
            done, start = 0, time.perf_counter()
            while done < len(out) and (count := os.preadv(descriptor, [out[done:]], offset + done)):
                done += count
            seconds, status = time.perf_counter() - start, os.fstat(descriptor)
            self._mount = mount_of(self._text, status)
            if done:
                self._mount.note_read(seconds)
            return self._checked_size(status), done
        finally:
            os.close(descriptor)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._seen and self.distant and offset + len(out) <= self._seen[0]:
            self._headers.read_into(self._identity, self._seen[0], offset, out, self._fetch)
        else:
            self._fetch(offset, out)

    def _fetch(self, offset: int, out: memoryview) -> None:
        if self._call(lambda: self._read(offset, out)[1]) < len(out):
            raise DamagedError(f"is cut short: it ends before byte {offset + len(out):,}", file=self, code="file-cut")

    def _checked_size(self, status: os.stat_result) -> int:
        if not stat.S_ISREG(status.st_mode):
            raise DamagedError("is not a regular file", file=self, code="not-a-file")
        now = (status.st_size, status.st_mtime_ns)
        if self._seen is None:
            self._identity = identity(self._text, status.st_size, (status.st_ino, now, status.st_ctime_ns))
            self._seen = now
        elif self._seen != now:
            raise self._changed()
        return status.st_size

    def _call(self, request: Callable[[], T]) -> T:
        """A handle that NFS has declared stale is worth one more try, which looks the name up afresh."""
        try:
            try:
                return request()
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                return request()
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> ShardwrightError:
        if isinstance(error, FileNotFoundError):
            cause = "is a link to a file that is gone" if os.path.islink(self._text) else "is missing"
            return DamagedError(cause, file=self, code="file-missing")
        advice = "Check its permissions and the disk that holds it."
        kind = DeniedError if isinstance(error, PermissionError) else ShardwrightError
        return kind(f"cannot be read: {error.strerror}", file=self, advice=advice, code="unreadable")


def local(path: StoragePath) -> Path:
    """The `pathlib.Path` of something that the caller knows to be on a mounted filesystem."""
    if not isinstance(path, LocalPath):
        raise TypeError(f"{path} is not local")
    return path.path


class VirtualFile(StoragePath):
    """A file that is in no folder, and whose bytes a function gives: a peer's file, or a stretch of another."""

    def __init__(self, shown: str, name: str, size: int, read_into: Callable[[int, memoryview], None]) -> None:
        self._shown, self._name, self._size, self._read_into = shown, name, size, read_into

    def __str__(self) -> str:
        return self._shown

    @property
    def name(self) -> str:
        return self._name

    @property
    def parent(self) -> StoragePath:
        raise NotFoundError("is in no folder", file=self)

    def __truediv__(self, name: str) -> StoragePath:
        raise NotFoundError("is not a folder", file=self)

    def is_dir(self) -> bool:
        return False

    def is_file(self) -> bool:
        return True

    def iterdir(self) -> list[StoragePath]:
        return []

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, out: memoryview) -> None:
        self._read_into(offset, out)


class _Stream(io.RawIOBase):
    def __init__(self, path: StoragePath) -> None:
        self._place, self._size, self._position = path, path.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)[: max(self._size - self._position, 0)]
        self._place.read_into(self._position, out)
        self._position += len(out)
        return len(out)
