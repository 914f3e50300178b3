"""Several processes that share one command's work, each with a part of the plan."""

from __future__ import annotations

import contextlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import reduce
from operator import xor
from typing import Any, TypeVar

from shardwright.checksums import crc32_combine
from shardwright.errors import ShardwrightError
from shardwright.storage.sinks import Sink
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Slice, Stored, Summed
from shardwright.transfer.verifier import ChecksumVerifier

T = TypeVar("T")


class Communicator:
    """`exchange` gives each process every process's value, in rank order. The default is a team of one."""

    def __init__(self, rank: int = 0, size: int = 1, exchange: Callable[[Any], list[Any]] = lambda x: [x]) -> None:
        self.rank, self.size, self._exchange = rank, size, exchange
        self._failed = False

    def share(self, value: T) -> list[T]:
        """All call this at the same point. It raises if any of them has failed instead."""
        replies = self._exchange((None, value))
        self._raise_first([error for error, _ in replies])
        return [value for _, value in replies]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Nobody leaves the block until all have finished it, and then all raise the same error, or none does."""
        try:
            yield
        except ShardwrightError as error:
            if self._failed or self.size == 1:
                raise
            self._raise_first([failure for failure, _ in self._exchange((error, None))])
        else:
            self.share(None)

    def _raise_first(self, errors: list[ShardwrightError | None]) -> None:
        if error := next(filter(None, errors), None):
            self._failed = True
            raise error

    def deal(self, sizes: Sequence[int]) -> list[int]:
        """A rank for each piece of work, the largest first to whoever has least. The same on every rank."""
        loads = [(0, rank) for rank in range(self.size)]
        ranks = [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            load, ranks[index] = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], ranks[index]))
        return ranks


#: Set only by the command line, under a launcher. A library call inside a training job works alone.
COMMUNICATOR: ContextVar[Communicator] = ContextVar("team", default=Communicator())  # noqa: B039 (a team of one has no state)


def reduce_checksums(verifier: ChecksumVerifier, comm: Communicator, partial: bool) -> list[str]:
    """Check each record that some rank read in part. Returns the files with unchecked bytes, on every rank.

    The ranks' partial CRCs are XORed together. Bytes that an even number of them read have then cancelled out,
    like those that none read, so one rank reads those and no others.
    """
    records = {(str(record.file), *record[1:]): (record, running) for record, running in verifier.partial_crcs()}
    reports = comm.share({key: (running.crc, running.gaps(0, running.size)) for key, (_, running) in records.items()})
    unproven = {str(file) for file in verifier.unchecked}
    for key, (record, _) in records.items():
        readers = [rank for rank, report in enumerate(reports) if key in report]
        if readers[record.start // 64 % len(readers)] != comm.rank or any(not reports[r][key][1] for r in readers):
            continue  # another's turn, or checked already by one that read it all
        # Coverage changes parity at the ends of each reader's gaps, and of the record.
        ends = Counter(end for rank in readers for gap in [(0, record.size), *reports[rank][key][1]] for end in gap)
        ends.update((0, record.size))
        edges = sorted(end for end, count in ends.items() if count % 2)
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        if partial and 2 * sum(stop - start for start, stop in spans) > record.size:
            unproven.add(key[0])
            continue
        raw = Stored(record._replace(crc=None))
        parts = [Summed(Slice(raw, start, stop - start)) for start, stop in spans]
        run(CopyItem(part, Sink()) for part in parts)
        crcs = [
            crc32_combine(part.running.crc, 0, record.size - stop) for part, (_, stop) in zip(parts, spans, strict=True)
        ]
        verifier.check(record, reduce(xor, [*crcs, *(reports[rank][key][0] for rank in readers)]))
    return sorted(set().union(*comm.share(unproven)))
