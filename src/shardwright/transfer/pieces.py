"""Reads of one file that lie near each other, joined into runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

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
