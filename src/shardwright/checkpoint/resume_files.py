"""What Trainer, Accelerate and Lightning save that depends on the number of ranks, and its value for another number."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardwright.checkpoint import conventions
from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import ACCELERATE, TRAINER, TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.schedules import stretched
from shardwright.checkpoint.state import Header
from shardwright.serialization.inert import as_dict, dig, is_dict
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.text import format_ranks
from shardwright.transfer.sources import Raw


@dataclass
class Changes:
    """How the folder that holds `latest` must differ for the new job.

    Attributes:
        files: New contents by name. Each is made when called, since there can be one for each of many ranks.
        dropped: Names that the new job must not find.
        best_checkpoint: The one that Trainer recorded as its best, which is still at the old layout.
    """

    files: dict[str, Callable[[], Source]] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    best_checkpoint: str | None = None
    notes: list[str] = field(default_factory=list)


def trainer_micro_batch(root: StoragePath) -> int | None:
    file = root / TRAINER_STATE
    size = read_trainer_state(file).get("train_batch_size") if file.is_file() else None
    return size if type(size) is int and size > 0 else None


def changes_for(root: StoragePath, header: Header, world_size: int, batch: Batch | None) -> Changes:
    """How the save under `root` must change for a job of `world_size` ranks that will use `batch`."""
    changes, entries = Changes(), root.iterdir()
    for framework in (TRAINER, ACCELERATE):
        saved = {rank: entry for entry in entries if (rank := framework.rng_rank(entry.name)) is not None}
        _deal(saved, [framework.rng_name(rank, world_size) for rank in range(world_size)], changes)
    if (root / TRAINER_STATE).is_file():
        _change_trainer_state(root, batch, changes)
    processes = header.processes or 1
    for entry in entries if processes != world_size else ():
        kind = conventions.state_kind(entry.name)
        if kind == "scheduler" and entry.name != TRAINER.scheduler:
            _change_scheduler(entry, header, processes, world_size, changes)
        elif kind == "dl_state_dict":
            changes.notes.append(f"{entry.name} is unchanged: it holds a data loader's place for the old ranks.")
    return changes


def lightning_loops(loops: Any, old: Batch, new: Batch) -> Any:
    """Lightning's `loops` entry for another accumulation: it counts each rank's micro-batches, not steps."""
    progress = dig(loops, "fit_loop", "epoch_loop.batch_progress")
    if progress is None or old.accumulation == new.accumulation:
        return loops
    scaled = dict(as_dict(progress))
    for span in ("total", "current"):
        counts = as_dict(scaled[span])
        shift = -(-counts["ready"] * new.accumulation // old.accumulation) - counts["ready"]
        scaled[span] = {stage: max(count + shift, 0) for stage, count in counts.items()}
    return as_dict(loops) | {"fit_loop": as_dict(dig(loops, "fit_loop")) | {"epoch_loop.batch_progress": scaled}}


def _deal(saved: dict[int, StoragePath], names: list[str], changes: Changes) -> None:
    """Each rank keeps its own random generators, and new ranks take the old ones' in turn."""
    if not saved:
        return
    ranks = sorted(saved)
    changes.dropped |= {entry.name for entry in saved.values()} - set(names)
    for rank, name in enumerate(names):
        changes.files[name] = _generators(saved.get(rank) or saved[ranks[rank % len(ranks)]])
    if new := [rank for rank in range(len(names)) if rank not in saved]:
        changes.notes.append(
            f"The random generators of rank{'s' * (len(new) > 1)} {format_ranks(new)} are copies of saved ones. "
            "If your script gives each rank its own seed, seed them again after loading."
        )


def _generators(file: StoragePath) -> Callable[[], Source]:
    def make() -> Source:
        value = open_torch_file(file).value
        # Accelerate steps when this count of micro-batches divides by the accumulation. Zero suits every one.
        return torch_file(as_dict(value) | {"step": 0} if dig(value, "step") else value)

    return make


def _change_trainer_state(root: StoragePath, batch: Batch | None, changes: Changes) -> None:
    """Some releases of Trainer take the micro-batch from here, whatever the arguments say."""
    state = read_trainer_state(root / TRAINER_STATE)
    if batch and state.get("train_batch_size") not in (None, batch.micro):
        text = json.dumps(state | {"train_batch_size": batch.micro}, indent=2, sort_keys=True) + "\n"
        changes.files[TRAINER_STATE] = lambda: Raw(text.encode())
    changes.best_checkpoint = state.get("best_model_checkpoint")


def _change_scheduler(file: StoragePath, header: Header, old: int, new: int, changes: Changes) -> None:
    """Accelerate steps a prepared scheduler once for each process, and scripts stretch their schedules to match."""
    value = open_torch_file(file).value
    count = _whole(dig(value, "last_epoch"), 0) if is_dict(value) else 0
    step = header.step or 0
    fewest = step - header.skipped_steps
    if count and count % old == 0 and fewest <= count // old <= step:
        with interpreting(file):
            state = stretched(as_dict(value), old, new)
        changes.files[file.name] = lambda: torch_file(state)
        changes.notes.append(
            f"{file.name} now counts {state['last_epoch']:,} steps, not {count:,}, because Accelerate steps a "
            "scheduler once for each process. The script's warm-up and total steps must scale with the processes too."
        )
    elif count and not fewest <= count <= step:
        changes.notes.append(f"{file.name} is unchanged: its count of {count:,} does not follow from the steps.")


def _whole(value: object, default: int) -> int:
    return value if type(value) is int else default
