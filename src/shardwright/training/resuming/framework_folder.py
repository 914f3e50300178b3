"""The folder that a framework is told to resume from: the save's own, or a view if it lacks or must change a file."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator

from shardwright.checkpoint import conventions
from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.batches import Batch, saved_batch
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.resume_files import Changes, changes_for
from shardwright.cluster.scratch_folder import scratch_view
from shardwright.cluster.union import DistributedSave
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import Sink
from shardwright.text import format_ranks
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Stored


@contextlib.contextmanager
def framework_folder(
    union: DistributedSave, batch: Batch | None = None, *, files: bool = True, hidden: Collection[str] = ()
) -> Iterator[str]:
    """Collective on entry, while the save is served. Without `files`, the framework only looks for the tag folder.

    `hidden` names files that it must not find.
    """
    job, stack = union.job, contextlib.ExitStack()
    changes, folder = Changes(), [str(union.root)]

    def is_mine(name: str) -> bool:
        return conventions.rng_rank(name) in (None, job.rank)

    def arrange() -> bool:
        """Returns whether this rank has random generators to go back to."""
        nonlocal changes
        names = [name for name in union.copies if files and "/" not in name]
        if names:
            _check(union, list(filter(is_mine, names)))
            changes = _changes(union, batch)
            changes.dropped.update(hidden)
        made = {name: make for name, make in changes.files.items() if is_mine(name)}
        kept = [name for name in names if is_mine(name) and name not in made and name not in changes.dropped]
        if (
            made
            or hidden
            or not (union.root / union.tag).is_dir()
            or any(union.local_path(n) != union.root / n for n in kept)
        ):
            view = stack.enter_context(scratch_view(union))
            for name in kept:
                view.add(name)
            for name, make in made.items():
                view.write(name, make())
            if any(root == LocalPath(union.root) for root, _ in union.own.values()):  # for the script's own use
                for entry in union.root.iterdir():
                    if entry.name not in (*names, *made, union.tag, LATEST):
                        view.link(entry.name, entry)
            folder[0] = str(view.path)
        return not files or any(conventions.rng_rank(name) is not None for name in (*kept, *made))

    with stack:
        seeded = union.channel.run(arrange, f"reading {union.shown('')}")
        if lacking := [rank for rank, has in enumerate(seeded) if not has]:
            cause = f"{union.shown('')} has no random generators for rank {format_ranks(lacking)}"
            job.say(f"{cause}, so dropout will differ from an unbroken run.", logging.WARNING)
        yield folder[0]


def _check(union: DistributedSave, names: list[str]) -> None:
    """Accelerate passes over a damaged file of generators in silence, and Trainer meets its own after the load."""
    for name in filter(conventions.is_loaded, names):
        run([CopyItem(Stored(record), Sink()) for record in best_records(name, union.path(name), union.check)])


def _changes(union: DistributedSave, batch: Batch | None) -> Changes:
    header, old = union.header, saved_batch(union.header)
    same_batch = not batch or not old or (old.micro, old.accumulation) == (batch.micro, batch.accumulation)
    if (union.manifest.world_size if union.manifest else header.processes) == union.job.world_size and same_batch:
        return Changes()
    return changes_for(union.path(""), union.job.world_size, batch)
