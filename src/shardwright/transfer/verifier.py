"""Which stored bytes have been read, and whether they match their checksums."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from operator import methodcaller
from typing import NamedTuple

from shardwright.checksums import PartialCrc, crc32
from shardwright.errors import DamagedError
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath

# So little that reading it to complete a check costs no more than the seek did.
_TRIFLE = 64 << 10


class Record(NamedTuple):
    """A stretch of a file that has one checksum, or none."""

    file: StoragePath
    start: int
    size: int
    crc: int | None
    name: str


class Records(Sequence[Record]):
    """One file's records, as rows of numbers: there can be a million in a checkpoint."""

    _UNCHECKED = -1

    def __init__(self, file: StoragePath, records: Iterable[Record] = ()) -> None:
        self._file, self._rows = file, array("q")
        self._names: list[str] = []
        for _, start, size, crc, name in records:
            self._rows.extend((start, size, self._UNCHECKED if crc is None else crc))
            self._names.append(sys.intern(name))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        name, row = self._names[index], 3 * (index % len(self))
        start, size, crc = self._rows[row : row + 3]
        return Record(self._file, start, size, None if crc == self._UNCHECKED else crc, name)


class ChecksumVerifier:
    """Checks each record once all of its bytes have gone by. Shared by the threads of a transfer.

    Attributes:
        unchecked: Files that gave bytes which no checksum covers.
    """

    def __init__(self) -> None:
        self.unchecked: set[StoragePath] = set()
        self._unproven: set[StoragePath] = set()  # since the last `require_unchanged`
        self._partial_crcs: dict[Record, PartialCrc] = {}
        self._fresh: dict[Record, int] = {}  # for records read since the last `remainders`: what was covered before

    def add(self, record: Record, offset: int, data: memoryview) -> None:
        if record.crc is None:
            if record.name:
                self.unchecked.add(record.file)
            if record.name or len(data) < record.size:
                self._unproven.add(record.file)
        elif len(data) == record.size:
            self.check(record, crc32(data))
        else:
            running = self._partial_crcs.get(record) or self._partial_crcs.setdefault(record, PartialCrc(record.size))
            self._fresh.setdefault(record, running.covered)
            running.add(offset, data)
            if running.complete:
                self.check(record, running.crc)

    def check(self, record: Record, crc: int) -> None:
        if crc != record.crc:
            record.file.require_unchanged()
            raise DamagedError(
                f"was altered after it was saved: record {record.name} has checksum {crc:08x}, not {record.crc:08x}",
                file=record.file,
                code="checksum-mismatch",
            )

    def remainders(self, partial: bool) -> Iterator[tuple[Record, int, int]]:
        """The stretches (record, start, stop) still to read before the records just used can be checked.

        With `partial`, a record is left unchecked if finishing it would more than double what was read of it.
        """
        fresh, self._fresh = self._fresh, {}
        for record, before in fresh.items():
            running = self._partial_crcs[record]
            if not partial or running.size - running.covered <= max(running.covered - before, _TRIFLE):
                for start, stop in running.gaps(0, running.size):
                    yield record, start, stop
            else:
                self._unproven.add(record.file)

    def require_unchanged(self) -> None:
        """Where no checksum would show it, a file that was replaced meanwhile has given parts of two."""
        files, self._unproven = self._unproven, set()
        list(map(opening_ahead(methodcaller("require_unchanged"), files), files))

    def partial_crcs(self) -> Iterable[tuple[Record, PartialCrc]]:
        """The records that were read in pieces."""
        return self._partial_crcs.items()

    def unchecked_files(self) -> list[str]:
        """Files from which some bytes were used without a check."""
        partly = {record.file for record, running in self._partial_crcs.items() if not running.complete}
        return sorted({str(file) for file in self.unchecked | partly})
