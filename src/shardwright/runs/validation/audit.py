"""Holds every byte of a save against its checksums: the zip's, by record, and the manifest's, by chunk."""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from shardwright.checksums import PartialCrc, crc32, crc32_combine
from shardwright.storage.paths import StoragePath
from shardwright.storage.sinks import Sink
from shardwright.transfer.communicator import Communicator
from shardwright.transfer.executor import CopyItem
from shardwright.transfer.sources import Chain, Stored
from shardwright.transfer.verifier import ChecksumVerifier, Record, Records

_UNSEEN = -1

#: The CRCs of whole cells, and the state of those that are partly read.
Seen = tuple[dict[int, int], dict[int, tuple[list[int], int]]]


class FileAudit:
    """One file, cut into cells wherever a record starts or ends.

    Records may overlap. A cell is summed once, and a record's CRC is made from those of its cells.
    """

    def __init__(self, file: StoragePath, records: Iterable[Record]) -> None:
        self.file, self.size = file, file.size()
        self.records = Records(file, (record for record in records if record.crc is not None))
        self.checked = bool(self.records)
        ends = {end for record in self.records for end in (record.start, record.start + record.size)}
        self._edges = array("q", sorted({0, self.size, *ends}))
        self._crcs = array("q", [_UNSEEN]) * (len(self._edges) - 1)
        self._begun: dict[int, PartialCrc] = {}
        self._lock = threading.Lock()

    def add(self, position: int, data: memoryview) -> None:
        cell = bisect_right(self._edges, position) - 1
        while data:
            start, stop = self._edges[cell], self._edges[cell + 1]
            piece, data = data[: stop - position], data[stop - position :]
            if len(piece) == stop - start:
                self._crcs[cell] = crc32(piece)
            elif self._crcs[cell] == _UNSEEN:
                with self._lock:
                    running = self._begun.get(cell) or self._begun.setdefault(cell, PartialCrc(stop - start))
                running.add(position - start, piece)
                with self._lock:
                    if running.complete:
                        self._crcs[cell] = running.crc
                        self._begun.pop(cell, None)
            position, cell = stop, cell + 1

    def seen(self) -> Seen:
        whole = {cell: crc for cell, crc in enumerate(self._crcs) if crc != _UNSEEN}
        return whole, {cell: running.state() for cell, running in self._begun.items()}

    def merge(self, seen: Seen) -> None:
        """Count what another process has read."""
        for cell, crc in seen[0].items():
            self._crcs[cell] = crc
        for cell, state in seen[1].items():
            running = self._begun.setdefault(cell, PartialCrc(self._edges[cell + 1] - self._edges[cell]))
            running.merge(*state)
            if running.complete:
                self._crcs[cell] = running.crc

    def unread(self) -> Iterator[tuple[int, int]]:
        for cell, crc in enumerate(self._crcs):
            if crc == _UNSEEN:
                start, size = self._edges[cell], self._edges[cell + 1] - self._edges[cell]
                gaps = self._begun[cell].gaps(0, size) if cell in self._begun else [(0, size)]
                yield from ((start + begin, start + end) for begin, end in gaps)

    def altered(self) -> list[Record]:
        """Once nothing is unread: the records that are not as they were saved."""
        return [record for record in self.records if self._crc(record) != record.crc]

    def _crc(self, record: Record) -> int:
        crc = 0
        for cell in range(bisect_left(self._edges, record.start), bisect_left(self._edges, record.start + record.size)):
            crc = crc32_combine(crc, self._crcs[cell], self._edges[cell + 1] - self._edges[cell])
        return crc


class Audit(ChecksumVerifier):
    """A verifier that goes on after a mismatch, and that knows of bytes which no tensor uses."""

    def __init__(self, files: Sequence[FileAudit]) -> None:
        super().__init__()
        self.files = {str(audit.file): audit for audit in files}

    def add(self, record: Record, offset: int, data: memoryview) -> None:
        if audit := self.files.get(str(record.file)):
            audit.add(record.start + offset, data)
        else:
            super().add(record, offset, data)

    def divide(self, comm: Communicator) -> None:
        """Add up what all processes have read so far. Each process keeps some of the files, to finish and to judge."""
        reports = comm.share({name: audit.seen() for name, audit in self.files.items()})
        del reports[comm.rank]
        ranks = comm.deal([audit.size for audit in self.files.values()])
        self.files = {name: self.files[name] for name, rank in zip(self.files, ranks, strict=True) if rank == comm.rank}
        for name, audit in self.files.items():
            for report in reports:
                audit.merge(report[name])

    def rest(self) -> list[CopyItem]:
        """The plan that reads what has not gone by: pickles, padding, headers and whatever has no name."""
        return [
            CopyItem(Chain(Stored(Record(audit.file, a, b - a, None, "")) for a, b in audit.unread()), Sink())
            for audit in self.files.values()
        ]
