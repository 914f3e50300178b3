"""What Trainer and Accelerate save that depends on the number of ranks, and its value for another number."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardwright.checkpoint import conventions
from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import ACCELERATE, TRAINER, TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.generators import Generators
from shardwright.serialization.inert import dig
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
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


def trainer_micro_batch(root: StoragePath) -> int | None:
    file = root / TRAINER_STATE
    size = read_trainer_state(file).get("train_batch_size") if file.is_file() else None
    return size if type(size) is int and size > 0 else None


def loader_places(root: StoragePath) -> dict[str, int]:
    """For each of Accelerate's stateful loaders, by its file: how many batches into an epoch it is. 0 at the end."""
    places = {}
    for entry in root.iterdir():
        if conventions.state_kind(entry.name) == "dl_state_dict":
            state = open_torch_file(entry).value
            counts = dig(state, "_num_yielded"), dig(state, "_snapshot", "_snapshot_step")
            batches = sum(count for count in (*counts, dig(state, "_steps_since_snapshot")) if type(count) is int)
            places[entry.name] = 0 if dig(state, "_iterator_finished") is True else batches
    return places


def changes_for(
    root: StoragePath, world_size: int, batch: Batch | None, trainer_state: Mapping[str, Any] | None = None
) -> Changes:
    """How the save under `root` must change for a job of `world_size` ranks that will use `batch`.

    `trainer_state` has new values for entries of that file.
    """
    changes, entries = Changes(), root.iterdir()
    for framework in (TRAINER, ACCELERATE):
        if saved := {rank: entry for entry in entries if (rank := framework.rng_rank(entry.name)) is not None}:
            names, generators = [framework.rng_name(rank, world_size) for rank in range(world_size)], Generators(saved)
            changes.dropped |= {entry.name for entry in saved.values()} - set(names)
            changes.files |= {name: partial(generators.file, rank) for rank, name in enumerate(names)}
    if (root / TRAINER_STATE).is_file():
        state = read_trainer_state(root / TRAINER_STATE)
        new = state | dict(trainer_state or {})
        if batch and state.get("train_batch_size"):  # some releases take the micro-batch from here, not the arguments
            new["train_batch_size"] = batch.micro
        if new != state:
            changes.files[TRAINER_STATE] = partial(Raw, (json.dumps(new, indent=2, sort_keys=True) + "\n").encode())
        changes.best_checkpoint = state.get("best_model_checkpoint")
    return changes
