"""What Trainer, Accelerate and Lightning save that depends on the number of ranks, and its value for another number."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.checkpoint.batches import Batch
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.runs.validation.frameworks import TRAINER_STATE, read_trainer_state
from shardwright.serialization.inert import Call, as_dict, dig, is_dict
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.text import format_ranks
from shardwright.transfer.sources import Raw

_TRAINER_RNG = re.compile(r"rng_state(?:_(\d{1,6}))?\.pth")
_ACCELERATE_RNG = re.compile(r"random_states_(\d{1,6})\.pkl")
_ACCELERATE_SCHEDULER = re.compile(r"scheduler(?:_\d+)?\.bin")

#: What torch's schedulers count in their own steps.
_COUNTS = ("last_epoch", "T_max", "T_0", "T_i", "T_cur", "total_iters", "total_steps", "step_size", "_milestones")


@dataclass
class Changes:
    """How the folder that holds `latest` must differ for the new job.

    Attributes:
        files: New contents by name. Each is made when called, since there can be one for each of many ranks.
        dropped: Names that the new job must not find.
    """

    files: dict[str, Callable[[], Source]] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def trainer_micro_batch(root: StoragePath) -> int | None:
    file = root / TRAINER_STATE
    size = read_trainer_state(file).get("train_batch_size") if file.is_file() else None
    return size if type(size) is int and size > 0 else None


def changes_for(root: StoragePath, model: ModelFile, world_size: int, batch: Batch | None) -> Changes:
    """For a job of `world_size` ranks that will use `batch`. `model` is a model file of the save under `root`."""
    changes, entries = Changes(), root.iterdir()
    trainer, accelerate = (_by_rank(entries, pattern) for pattern in (_TRAINER_RNG, _ACCELERATE_RNG))
    names = [f"rng_state_{rank}.pth" for rank in range(world_size)] if world_size > 1 else ["rng_state.pth"]
    _deal(trainer, names, changes)
    _deal(accelerate, [f"random_states_{rank}.pkl" for rank in range(world_size)], changes)
    if (root / TRAINER_STATE).is_file():
        _change_trainer_state(root, batch, changes)
    processes = max(model.world_size * _whole(model.state.get("mp_world_size"), 1), 1)
    for entry in entries if processes != world_size else ():
        if _ACCELERATE_SCHEDULER.fullmatch(entry.name):
            _change_scheduler(entry, model, processes, world_size, changes)
        elif entry.name.startswith("dl_state_dict"):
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


def stretched(state: dict[str, Any], old: int, new: int) -> dict[str, Any]:
    """A torch scheduler's state for `new` calls of `step` in place of every `old`."""

    def scale(value: Any) -> Any:
        if isinstance(value, list):
            return [scale(each) for each in value]
        return max(round(value * new / old), 1) if type(value) is int and value > 0 else value

    result = state | {key: scale(state[key]) for key in _COUNTS if key in state}
    if "_step_count" in state and _whole(result.get("last_epoch"), 0) > 0:
        result["_step_count"] = result["last_epoch"] + 1
    if "gamma" in state and not state.keys() & {"step_size", "milestones", "max_lrs"}:  # ExponentialLR
        result["gamma"] = state["gamma"] ** (old / new)
    if isinstance(counter := state.get("milestones"), Call) and counter.args:
        result["milestones"] = replace(counter, args=({scale(at): n for at, n in counter.args[0].items()},))
    if "_schedule_phases" in state:  # OneCycleLR: a phase ends one step before a share of the total
        ends = [{"end_step": (phase["end_step"] + 1) * new / old - 1} for phase in state["_schedule_phases"]]
        result["_schedule_phases"] = [phase | end for phase, end in zip(state["_schedule_phases"], ends, strict=True)]
    if "_schedulers" in state:
        result["_schedulers"] = [stretched(inner, old, new) for inner in state["_schedulers"]]
    return result


def _by_rank(entries: list[StoragePath], pattern: re.Pattern[str]) -> dict[int, StoragePath]:
    return {int(match[1] or 0): entry for entry in entries if (match := pattern.fullmatch(entry.name))}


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
    if best := state.get("best_model_checkpoint"):
        changes.notes.append(
            f"The Trainer's best checkpoint is still {best}. For load_best_model_at_end, reshard that one too, "
            f"and give its new path in {TRAINER_STATE}."
        )


def _change_scheduler(file: StoragePath, model: ModelFile, old: int, new: int, changes: Changes) -> None:
    """Accelerate steps a prepared scheduler once for each process, and scripts stretch their schedules to match."""
    value = open_torch_file(file).value
    count = _whole(dig(value, "last_epoch"), 0) if is_dict(value) else 0
    fewest = model.step - _whole(model.state.get("skipped_steps"), 0)
    if count and count % old == 0 and fewest <= count // old <= model.step:
        with interpreting(file):
            state = stretched(as_dict(value), old, new)
        changes.files[file.name] = lambda: torch_file(state)
        changes.notes.append(
            f"{file.name} now counts {state['last_epoch']:,} steps, not {count:,}, because Accelerate steps a "
            "scheduler once for each process. The script's warm-up and total steps must scale with the processes too."
        )
    elif count and not fewest <= count <= model.step:
        changes.notes.append(f"{file.name} is unchanged: its count of {count:,} does not follow from the steps.")


def _whole(value: object, default: int) -> int:
    return value if type(value) is int else default
