"""Reads of one file that lie near each other, joined into runs or served from a block that is kept."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from shardwright.storage.paths import StoragePath
from shardwright.transfer.budget import memory_budget
from shardwright.transfer.verifier import ChecksumVerifier, Record

#: Its position in the file, its record, and its target.
Piece = tuple[int, Record, memoryview]

P = TypeVar("P", bound=Piece)


def joined(pieces: Iterable[P], gap: int, most: int) -> Iterator[tuple[list[P], int]]:
    """Runs of up to `most` bytes, each with where it ends. `pieces` are in order of position."""
    run: list[P] = []
    end = 0
    for piece in pieces:
        stop = piece[0] + len(piece[2])
        if run and (piece[0] > end + gap or stop > run[0][0] + most):
            yield run, end
            run = []
        end = max(end, stop) if run else stop
        run.append(piece)
    if run:
        yield run, end


def scatter(run: list[P], data: memoryview, verifier: ChecksumVerifier) -> None:
    """Hand out the bytes of a run, with one entry in the verifier for each record among them."""
    base = run[0][0]
    spans: dict[Record, list[int]] = {}
    last, span = None, [0, 0]
    for position, record, out in run:
        start = position - base
        stop = start + len(out)
        out[:] = data[start:stop]
        if record is not last:
            last, span = record, spans.setdefault(record, [start, stop])
        if stop > span[1]:
            span[1] = stop
    for record, (start, stop) in spans.items():
        verifier.add(record, base + start - record.start, data[start:stop])


BLOCK = 8 << 10


class Blocks:
    """A bounded cache of small blocks, shared by a transfer's threads, for plans of very many tiny reads.

    Cut for a thousand ranks, a small tensor gives each a few bytes, and the next rank wants the bytes that follow.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[StoragePath, int, int], memoryview] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def memory(self) -> int:
        return len(self._held) * BLOCK

    @cached_property
    def _room(self) -> int:
        return memory_budget(distant=False) // 2

    def read_into(self, record: Record, offset: int, out: memoryview) -> None:
        """Bytes of a record, which the caller has still to enter in the verifier."""
        while True:
            within = offset % BLOCK
            begin = offset - within
            key = record.file, record.start + begin, min(BLOCK, record.size - begin)
            data = (self._held.get(key) or self._load(key))[within : within + len(out)]
            out[: len(data)] = data
            if len(data) == len(out):
                return
            offset, out = begin + BLOCK, out[len(data) :]

    def _load(self, key: tuple[StoragePath, int, int]) -> memoryview:
        file, position, size = key
        data = memoryview(file.read(position, size))
        with self._lock:
            self._held[key] = data
            if self.memory > self._room:
                self._held.popitem(last=False)
        return data
