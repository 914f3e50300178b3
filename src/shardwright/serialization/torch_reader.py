"""Opens a `torch.save` file, zip or legacy, reading only its pickle."""

from __future__ import annotations

import contextlib
import hashlib
import struct
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.serialization import unpickler
from shardwright.serialization.inert import Global, Storage
from shardwright.serialization.pickled_tensors import storage_dtype
from shardwright.serialization.zip_directory import DirectoryError, find_directory, parse_directory
from shardwright.storage.parallel import REQUESTS, ahead
from shardwright.storage.paths import StoragePath, VirtualFile
from shardwright.tensors import Source
from shardwright.transfer.sources import Stored
from shardwright.transfer.verifier import ChecksumVerifier, Record, Records

_ZIP_START = b"PK\x03\x04"
_ZEROED = 512  # a sector of zeros at the end is no chance
_ARCHIVE_END = 2048
_FEW_MEMBERS = 32
_NEAR = 8 << 10  # headers this close together come in one request
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class TorchFile:
    """The pickled value of a file, with every class left inert and every tensor left on disk.

    Attributes:
        value: See `inert`.
        checksummed: False for the legacy container, and for a zip written with CRC-32 switched off.
        saved_as: The file's stem when it was saved, where the container records it.
    """

    value: Any = None
    checksummed = False
    saved_as: str | None = None

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self._storages: dict[str, Storage] = {}

    def records(self) -> Iterator[Record]:
        """Everything that the file stores, but for the container's own headers."""
        raise NotImplementedError

    def _record(self, key: str) -> Record:
        raise NotImplementedError

    def _storage(self, saved: Any) -> Any:
        if saved[0] == "module":  # the legacy container notes the source code of each nn.Module class
            return saved[1]
        tag, kind, key, _device, numel, *view = saved
        if tag != "storage" or not isinstance(kind, Global) or type(key) is not str or type(numel) is not int:
            raise ValueError("not a storage")
        if any(view):
            raise ValueError("a view of a storage, which torch stopped writing in 0.4")
        return self._storages.setdefault(key, Storage(kind, numel, partial(self._open, key)))

    def _open(self, key: str) -> Source:
        record, storage = self._record(key), self._storages[key]
        dtype = storage_dtype(storage.kind)
        if dtype and record.size != storage.numel * dtype.itemsize:
            raise DamagedError(f"record {record.name} has not the size that the pickle gives it", file=self.path)
        return Stored(record)


def open_torch_file(path: StoragePath) -> TorchFile:
    with interpreting(path):
        if not is_zip(path):
            return _LegacyFile(path)
        file = ZipFile(path)
        file.load(file.pickle())
        return file


def zip_records(path: StoragePath) -> list[Record]:
    """What a `torch.save` zip stores, without interpreting its pickle. Empty for a whole file of another kind."""
    head = path.read(0, min(path.size(), 64))
    refuse_stand_ins(path, head)
    with interpreting(path), contextlib.suppress(unpickler.PickleLimitError):
        return list(ZipFile(path).records()) if head.startswith(_ZIP_START) else []
    return []


def check_ends(path: StoragePath) -> None:
    """Raise if a file is plainly not whole. For a zip, that takes its two ends alone."""
    if is_zip(path):
        _directory(path, path.size())
    else:
        open_torch_file(path)


def _directory(path: StoragePath, size: int) -> tuple[int, int]:
    try:
        found = find_directory(path, size)
    except DirectoryError as error:
        raise _broken(path) from error
    if found is None:
        raise _cut(path)
    return found


@contextlib.contextmanager
def interpreting(path: StoragePath) -> Iterator[None]:
    """Blame the file for a value of the wrong type or size, wherever in the block it turns up."""
    try:
        yield
    except ShardwrightError:
        raise
    except unpickler.PickleLimitError as error:
        advice = "Save large client state as tensors, or in a file of its own."
        cause = f"its pickle is past the limit: it has {error}"
        raise UnsupportedError(cause, file=path, advice=advice, code="over-limit") from error
    except unpickler.PickleError as error:
        raise DamagedError(f"its pickle is damaged: {error}", file=path, code="file-corrupt") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        detail = f"it has no entry {str(error)[:100]}" if isinstance(error, KeyError) else str(error)[:200]
        raise DamagedError(f"does not hold what it should: {detail}", file=path, code="file-corrupt") from error


def is_zip(path: StoragePath) -> bool:
    head = path.read(0, min(path.size(), 64))
    if head.startswith(_ZIP_START) or (head.startswith(b"\x80") and _LEGACY_MAGIC in head):
        return head.startswith(_ZIP_START)
    refuse_stand_ins(path, head)
    if len(head) < 32 and head[:1] in (b"P", b"\x80"):
        raise _cut(path)
    raise DamagedError("is not a torch.save file, or its start was overwritten", file=path, code="file-corrupt")


def refuse_stand_ins(path: StoragePath, head: bytes) -> None:
    """Raise if a file's first bytes show that its contents never arrived."""
    if not head:
        raise DamagedError("is empty", file=path, code="file-empty")
    if head.startswith(b"version https://git-lfs"):
        advice = "Fetch the real file with `git lfs pull`."
        raise DamagedError("is a Git LFS pointer, not the file itself", file=path, advice=advice, code="lfs-pointer")
    if not any(head):
        raise DamagedError("starts with zeros: its data never reached the disk", file=path, code="file-zeroed")


def _cut(path: StoragePath) -> DamagedError:
    size = path.size()
    if size >= _ZEROED and not any(path.read(size - _ZEROED, _ZEROED)):
        return DamagedError("ends in zeros: its last part never reached the disk", file=path, code="file-zeroed")
    cause = f"is cut short: its {size:,} bytes stop before the end of the archive"
    return DamagedError(cause, file=path, code="file-cut")


def _broken(path: StoragePath) -> DamagedError:
    return DamagedError("its zip directory does not match its contents", file=path, code="file-corrupt")


def _big_endian(path: StoragePath) -> UnsupportedError:
    advice = "Load it and save it again with torch on a little-endian machine."
    return UnsupportedError("was saved on a big-endian machine", file=path, advice=advice)


class ZipFile(TorchFile):
    """A `torch.save` file in the zip container. It has no value until it is loaded."""

    def __init__(self, path: StoragePath) -> None:
        super().__init__(path)
        self._size = path.size()
        try:
            self.saved_as, self._members = parse_directory(path.read(*_directory(path, self._size)))
        except DirectoryError as error:
            raise _broken(self.path) from error
        self._starts: dict[int, int] = {}  # of a member's data, by where its local header is
        self.checksummed = any(crc for _, crc, _, _ in self._members.values())
        if "data.pkl" not in self._members:
            raise _broken(self.path)
        if self._size_of("data.pkl") > unpickler.MAX_BYTES:
            raise unpickler.PickleLimitError(f"more than {unpickler.MAX_BYTES >> 20} MiB")
        if "byteorder" in self._members and self._size_of("byteorder") == len("big"):
            self._read("byteorder")
            raise _big_endian(path)

    def pickle(self) -> bytes:
        return self._read("data.pkl")

    def interpret(self, pickle: bytes) -> None:
        self.value = unpickler.loads(pickle, self._storage)[0]

    def load(self, pickle: bytes) -> None:
        """Interpret the pickle, for a caller that goes on to the tensors."""
        self.interpret(pickle)
        if self.path.distant and len(self._headers) <= _FEW_MEMBERS:  # now, while many files are opened at once
            self._look_ahead(0)

    @property
    def needed(self) -> set[str]:
        """The members for the storages that the value refers to."""
        return {f"data/{key}" for key in self._storages}

    def require(self, members: set[str]) -> None:
        if not members <= self._members.keys():
            raise _broken(self.path)

    def records(self) -> Iterator[Record]:
        """Less the empty ones, of which ZeRO-3 saves one for each parameter on every rank."""
        self.require(self.needed)
        return (self._member(name) for name, (_, crc, size, _) in self._members.items() if size or crc)

    def _record(self, key: str) -> Record:
        return self._member(f"data/{key}")

    def _size_of(self, name: str) -> int:
        return self._members[name][2]

    def _read(self, name: str) -> bytes:
        record = self._locate(name)
        data = self.path.read(record.start, record.size)
        ChecksumVerifier().add(record, 0, memoryview(data))
        return data

    def _member(self, name: str) -> Record:
        member = self._members.get(name)
        if member and member[2] and member[3] not in self._starts and name.startswith("data/") and self.path.distant:
            self._look_ahead(member[3])
        return self._locate(name)

    def _locate(self, name: str) -> Record:
        if name not in self._members:
            raise _broken(self.path)
        compressed, crc, size, header = self._members[name]
        if compressed:
            advice = "Use the file as it was saved, or load it and save it again with torch."
            raise UnsupportedError("has been compressed since it was saved", file=self.path, advice=advice)
        start = self._starts.get(header) or self._data_after(header)
        if start + size > self._size:
            raise _broken(self.path)
        return Record(self.path, start, size, crc if self.checksummed else None, name)

    def _data_after(self, header: int) -> int:
        """The directory does not know a local header's padding."""
        if header + _LOCAL_HEADER.size > self._size:
            raise _broken(self.path)
        signature, *lengths = _LOCAL_HEADER.unpack(self.path.read(header, _LOCAL_HEADER.size))
        if signature != _ZIP_START:
            raise _broken(self.path)
        start: int = header + _LOCAL_HEADER.size + sum(lengths)
        return start

    @cached_property
    def _headers(self) -> list[int]:
        """Where the local headers of the tensors' data are."""
        return sorted(at for name, (_, _, size, at) in self._members.items() if size and name.startswith("data/"))

    def _look_ahead(self, header: int) -> None:
        """Read the local headers from this one on, many at once. A damaged one is reported when it is asked for."""

        def find(headers: tuple[int, ...]) -> dict[int, int]:
            with contextlib.suppress(DamagedError):
                return {each: self._data_after(each) for each in headers}
            return {}

        wanted = (at for at in self._headers[bisect_left(self._headers, header) :][:REQUESTS] if at not in self._starts)
        groups = [tuple(near) for _, near in groupby(wanted, lambda at: at // _NEAR)]
        for found in map(ahead(find, groups), groups):
            self._starts |= found


class _Archive(ZipFile):
    """A zip that is a stretch of a larger file. Its records are those of that file."""

    def __init__(self, file: StoragePath, start: int, size: int) -> None:
        self._file, self._start = file, start
        # A save has an archive for each chunk, so all but the tensor data is fetched in two reads.
        head = file.read(start, min(size, _ARCHIVE_END))
        tail = head if len(head) == size else file.read(start + size - _ARCHIVE_END, _ARCHIVE_END)

        def read_into(at: int, out: memoryview) -> None:
            if at + len(out) <= len(head):
                out[:] = head[at : at + len(out)]
            elif size - len(tail) <= at <= size - len(out):
                out[:] = tail[at - size :][: len(out)]
            else:
                file.read_into(start + at, out)

        super().__init__(VirtualFile(str(file), file.name, size, read_into))

    def _member(self, name: str) -> Record:
        record = super()._member(name)
        return record._replace(file=self._file, start=self._start + record.start)


def open_archive(file: StoragePath, start: int, size: int) -> TorchFile:
    """Open the `torch.save` zip that takes up `size` bytes of a file, from `start` on."""
    with interpreting(file):
        archive = _Archive(file, start, size)
        archive.load(archive.pickle())
        return archive


class _LegacyFile(TorchFile):
    """Five pickles, then each storage as a count of elements and its bytes."""

    def __init__(self, path: StoragePath) -> None:
        super().__init__(path)
        size = path.size()
        (_magic, _version, system, self.value, keys), position = self._pickles(size)
        if not system["little_endian"]:
            raise _big_endian(path)
        self._records: dict[str, Record] = {}
        for key in keys:
            storage = self._storages[key]
            dtype = storage_dtype(storage.kind)
            if dtype is None or storage.numel < 0:
                raise ValueError(f"a storage of the unknown type {storage.kind}")
            record = self._records[key] = Record(path, position + 8, storage.numel * dtype.itemsize, None, key)
            if record.start + record.size > size:
                raise _cut(path)
            # FastPersist counts bytes here, where torch counts elements.
            if int.from_bytes(path.read(position, 8), "little") not in (storage.numel, record.size):
                raise ValueError(f"storage {key} has not the size that the pickle gives it")
            position = record.start + record.size
        if self._records.keys() != self._storages.keys():
            raise ValueError("its list of storages is incomplete")

    def _pickles(self, size: int) -> tuple[list[Any], int]:
        """Nothing says where the pickles end, so read more until they do."""
        length = 1 << 18
        while True:
            data = self.path.read(0, min(length, size))
            values, position = [], 0
            try:
                for _ in range(5):
                    value, position = unpickler.loads(data, self._storage, position)
                    values.append(value)
                return values, position
            except unpickler.PickleCutError as error:
                if length >= size:
                    raise _cut(self.path) from error
                if length >= unpickler.MAX_BYTES:
                    raise unpickler.PickleLimitError(f"more than {unpickler.MAX_BYTES >> 20} MiB") from error
                length *= 4

    def records(self) -> Iterator[Record]:
        return iter(self._records.values())

    def _record(self, key: str) -> Record:
        return self._records[key]


Fact = TypeVar("Fact")

_MAX_PICKLES = 32  # a pickle names its rank's device, so a save has one for each GPU of a node


class Outline(NamedTuple):
    """What one file stores, and its stem when it was saved."""

    saved_as: str | None
    records: Records


class Outliner(Generic[Fact]):
    """Lists what many `torch.save` files store, and finds the same faults as opening each would.

    Under ZeRO-3 every rank saves a long pickle, and most are the same, so each distinct one is interpreted once.
    `pick` takes a plain fact from a file's value. The pickle of `opened` is not interpreted a second time.
    """

    def __init__(self, pick: Callable[[Any], Fact], opened: TorchFile | None = None) -> None:
        self._pick = pick
        self._opened = opened if isinstance(opened, ZipFile) else None
        self._known: dict[bytes, tuple[set[str], Fact]] = {}
        self._interpreting = threading.Lock()  # files that are read at once must not all do so

    def read(self, path: StoragePath) -> tuple[Outline, Fact]:
        with interpreting(path):
            if not is_zip(path):
                legacy = open_torch_file(path)
                return Outline(None, Records(path, legacy.records())), self._pick(legacy.value)
            file = ZipFile(path)
            pickle = file.pickle()
            digest = hashlib.sha256(pickle).digest()
            with self._interpreting:
                needed, fact = known = self._known.get(digest) or self._interpret(file, pickle)
                if len(self._known) < _MAX_PICKLES:
                    self._known[digest] = known
            file.require(needed)
            return Outline(file.saved_as, Records(path, file.records())), fact

    def _interpret(self, file: ZipFile, pickle: bytes) -> tuple[set[str], Fact]:
        if self._opened and self._opened.path == file.path and self._opened.pickle() == pickle:
            file = self._opened
        else:
            file.interpret(pickle)
        return file.needed, self._pick(file.value)
