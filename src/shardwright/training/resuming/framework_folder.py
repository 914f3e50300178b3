"""The folder that a framework is told to resume from: the save's own, or a view if it lacks or must change a file."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator

from shardwright.containers.torch_reader import open_torch_file
from shardwright.errors import DamagedError
from shardwright.layouts.files import TagFolder
from shardwright.layouts.model_file import ModelFile
from shardwright.runs.batches import Batch, saved_batch
from shardwright.runs.resume_files import Changes, changes_for, trainer_micro_batch
from shardwright.storage.sinks import Sink
from shardwright.text import format_ranks
from shardwright.training.cluster.pool import Pool
from shardwright.training.cluster.view import scratch_view
from shardwright.transfer.executor import Move, run
from shardwright.transfer.sources import Stored

_RANDOM = re.compile(r"(?:rng_state|random_states)(?:_(\d+))?\.(?:pth|pkl)")
_SCHEDULER = re.compile(r"scheduler(_\d+)?\.(pt|bin)")


@contextlib.contextmanager
def framework_folder(pool: Pool, batch: Batch | None = None, *, files: bool = True) -> Iterator[str]:
    """Collective on entry, while the pool is served. Without `files`, the framework only looks for the tag folder."""
    job, stack = pool.job, contextlib.ExitStack()
    changes, folder = Changes(), [str(pool.root)]

    def is_mine(name: str) -> bool:
        match = _RANDOM.fullmatch(name)
        return match is None or int(match[1] or 0) == job.rank

    def arrange() -> bool:
        """Returns whether this rank has random generators to go back to."""
        nonlocal changes
        names = [name for name in pool.copies if files and "/" not in name]
        if names:
            _check(pool, list(filter(is_mine, names)))
            changes = _changes(pool, batch)
        made = {name: make for name, make in changes.files.items() if is_mine(name)}
        kept = [name for name in names if is_mine(name) and name not in made and name not in changes.dropped]
        if made or not (pool.root / pool.tag).is_dir() or any(pool.local_path(n) != pool.root / n for n in kept):
            view = stack.enter_context(scratch_view(pool))
            for name in kept:
                view.add(name)
            for name, make in made.items():
                view.write(name, make())
            if any(str(root) == str(pool.root) for root, _ in pool.own.values()):  # for the script's own use
                for entry in pool.root.iterdir():
                    if entry.name not in (*names, *made, pool.tag, "latest"):
                        view.link(entry.name, entry)
            folder[0] = str(view.path)
        return not files or any(map(_RANDOM.fullmatch, [*kept, *made]))

    with stack:
        seeded = pool.channel.run(arrange, f"reading {pool.shown('')}")
        for note in changes.notes:
            if "best checkpoint" not in note:  # that one is loaded by name when its turn comes
                job.say(note, logging.WARNING)
        if lacking := [rank for rank, has in enumerate(seeded) if not has]:
            cause = f"{pool.shown('')} has no random generators for rank {format_ranks(lacking)}"
            job.say(f"{cause}, so dropout will differ from an unbroken run.", logging.WARNING)
        yield folder[0]


def _check(pool: Pool, names: list[str]) -> None:
    """Accelerate passes over a damaged file of generators in silence, and Trainer meets its own after the load."""
    trainer_micro_batch(pool.place(""))
    for name in names:
        if _RANDOM.fullmatch(name) or _SCHEDULER.fullmatch(name):
            run([Move(Stored(record), Sink()) for record in open_torch_file(pool.place(name)).records()])


def _changes(pool: Pool, batch: Batch | None) -> Changes:
    groups = TagFolder.scan(pool.folder).groups.values()
    places = (shards.rank_models.get(pool.job.rank) or shards.rank_models.get(0) or shards.model for shards in groups)
    if (place := next(filter(None, places), None)) is None:
        raise DamagedError("has no model file", file=pool.folder, code="shards-missing")
    model = ModelFile(place)
    ranks, old = model.world_size * model.state.get("mp_world_size", 1), saved_batch(model)
    same_batch = not batch or not old or (old.micro, old.accumulation) == (batch.micro, batch.accumulation)
    if (pool.manifest.world_size if pool.manifest else ranks) == pool.job.world_size and same_batch:
        return Changes()
    return changes_for(pool.place(""), model, pool.job.world_size, batch)
