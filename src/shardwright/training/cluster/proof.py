"""Checks every byte of a pool's shards, each copy by a rank that has it on its own disk."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable

from shardwright.containers.torch_reader import open_torch_file
from shardwright.errors import DamagedError
from shardwright.layouts.files import is_shard_name
from shardwright.runs.manifest import Entry
from shardwright.storage.places import Place
from shardwright.storage.sinks import Sink
from shardwright.tensors import Source
from shardwright.text import some
from shardwright.training import phases
from shardwright.training.cluster.pool import Pool
from shardwright.transfer.executor import Move, run
from shardwright.transfer.ledger import Record
from shardwright.transfer.sources import Chain, Stored


def as_saved(file: Place, entry: Entry, chunk: int) -> Source:
    """A file's bytes, checked against the manifest as they are read."""
    starts = enumerate(range(0, entry.size, chunk))
    return Chain(
        Stored(Record(file, at, min(chunk, entry.size - at), entry.crc(i), f"at byte {at:,}")) for i, at in starts
    )


def prove(pool: Pool, wanted: Callable[[str], bool] = lambda name: True) -> bool:
    """Collective. Drops bad copies from the pool, and says whether there were any. Raises if a file has no good one."""
    listed = pool.manifest.files if pool.manifest else {}
    inside = {name: name.removeprefix(f"{pool.tag}/") for name in pool.copies if name.startswith(f"{pool.tag}/")}
    names = [n for n, short in inside.items() if (short in listed or is_shard_name(short)) and n not in pool.proven]
    names = list(filter(wanted, names))
    copies = [(index, name) for name in names for index in pool.copies[name]]
    copies = [(index, name) for index, name in copies if not pool.pieces[index].mirror or index == pool.copies[name][0]]
    mine = [copy for turn, copy in enumerate(copies) if _checker(pool, *copy, turn) == pool.job.rank]

    def check() -> tuple[dict[tuple[int, str], DamagedError], set[str]]:
        failures, unchecked = {}, set()
        for index, name in mine:
            file = pool.copy(index, name)
            try:
                if pool.manifest and inside[name] in listed:
                    sources = [as_saved(file, listed[inside[name]], pool.manifest.chunk)]
                else:
                    sources = [Stored(record) for record in open_torch_file(file).records()]
                with phases.phase(f"checking {file}") as phase:
                    if run([Move(source, Sink()) for source in sources], progress=phase.progress).unchecked:
                        unchecked.add(inside[name])
            except DamagedError as error:
                failures[index, name] = error
        return failures, unchecked

    reports = pool.channel.run(check, f"checking {pool.folder}")
    failures = {copy: error for found, _ in reports for copy, error in found.items()}
    for (_, name), error in failures.items():
        if all((index, name) in failures for index in pool.copies[name]):
            raise error
    for index, name in failures:
        del pool.pieces[index].files[name]
    pool.refresh()
    for (index, _), error in failures.items():
        where = f"rank {pool.pieces[index].ranks[0]}'s disk"
        pool.job.say(f"Using another copy in place of the one on {where}: {error.summary}", logging.WARNING)
    if unchecked := sorted({name for _, found in reports for name in found}):
        pool.job.say(f"Unchecked, because they were saved without checksums: {some(unchecked)}.", logging.WARNING)
    pool.proven.update(names)
    return bool(failures)


def _checker(pool: Pool, index: int, name: str, turn: int) -> int:
    """The rank that is about to load the file, if it can, so that the load finds it in the page cache."""
    ranks = pool.pieces[index].ranks
    owner = re.search(r"zero_pp_rank_(\d+)_mp_rank_00_", name)
    return int(owner[1]) if owner and int(owner[1]) in ranks else ranks[-1 - turn % len(ranks)]
