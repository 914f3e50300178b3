"""Checksums of records that several processes each read a part of."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from operator import xor

from shardwright.checksums import crc32_combine
from shardwright.storage.sinks import Sink
from shardwright.transfer.executor import Move, run
from shardwright.transfer.ledger import Ledger
from shardwright.transfer.sources import Slice, Stored, Summed
from shardwright.transfer.team import Team


def settle(ledger: Ledger, team: Team, partial: bool) -> list[str]:
    """Check each record that some rank read in part. Returns the files with unchecked bytes, on every rank.

    The ranks' partial CRCs are XORed together. Bytes that an even number of them read have then cancelled out,
    like those that none read, so one rank reads those and no others.
    """
    records = {(str(record.file), *record[1:]): (record, tally) for record, tally in ledger.tallies()}
    reports = team.share({key: (tally.crc, tally.gaps(0, tally.size)) for key, (_, tally) in records.items()})
    unproven = {str(file) for file in ledger.unchecked}
    for key, (record, _) in records.items():
        readers = [rank for rank, report in enumerate(reports) if key in report]
        if readers[record.start // 64 % len(readers)] != team.rank or any(not reports[r][key][1] for r in readers):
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
        run(Move(part, Sink()) for part in parts)
        crcs = [
            crc32_combine(part.tally.crc, 0, record.size - stop) for part, (_, stop) in zip(parts, spans, strict=True)
        ]
        ledger.check(record, reduce(xor, [*crcs, *(reports[rank][key][0] for rank in readers)]))
    return sorted(set().union(*team.share(unproven)))
