"""A run whose script owns the loop, under Accelerate or on a bare engine. Finding its place is the script's job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

from shardwright.checkpoint import conventions
from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.position import Measure, Position
from shardwright.checkpoint.resume_files import loader_places
from shardwright.checkpoint.schedules import count_of, stretched
from shardwright.checkpoint.state import Header
from shardwright.checkpoint.write_plan import Revision
from shardwright.errors import UnsupportedError
from shardwright.serialization.inert import as_dict
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source


@dataclass
class Continuation:
    """What differs in the result, besides the cut.

    Attributes:
        revision: In the tag folder.
        files: Beside `latest`: new contents by name, and `dropped` names that go.
        trainer_state: New values for entries of that file.
        position: For the new manifest.
        keep: Settings that the new job must have.
    """

    revision: Revision = field(default_factory=Revision)
    files: dict[str, Callable[[], Source]] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    trainer_state: dict[str, Any] = field(default_factory=dict)
    position: Position | None = None
    keep: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class ScriptRun:
    """A save, as a job without Shardwright would go on from it. The frameworks that own the loop add their rules.

    Attributes:
        accumulation: The one to keep, if the framework cares.
        model_ranks: The new job's processes for each of its data-parallel ranks.
        other_ways: What else gets past an obstacle.
    """

    def __init__(
        self, root: StoragePath, header: Header, old: Batch, position: Position | None, schedule: Measure | None
    ) -> None:
        self.root, self.header, self.old, self.position, self.schedule = root, header, old, position, schedule
        self.accumulation, self._loaders = old.accumulation, loader_places(root)
        self.model_ranks = 1
        self.other_ways = ["a save from the end of an epoch"]

    def obstacle(self, new: Batch) -> str | None:
        """Why a job with this batch would repeat or skip samples."""
        inside = next((name for name, batches in self._loaders.items() if batches), None)
        if inside and not self._same_batches(new):
            return f"{inside} holds a loader's place inside an epoch, in the old ranks' batches"
        return None

    def continued(self, new: Batch) -> Continuation:
        old, result = self.old, Continuation(Revision(self.old, new))
        result.dropped = set() if self._same_batches(new) else set(self._loaders)
        if count_of(self.header.scheduler) and (scale := self._scale(new)) != 1:
            result.revision.entries["lr_scheduler"] = _scaled(self.header.scheduler, scale, self.header.file)
        for file in self.scheduler_files():
            self._recount(file, new, result)
        if self.position:
            result.position = replace(self.position, batch=new, plateaus=[])
        if new.total != old.total:
            result.notes.append(
                f"The global batch changes from {old.total:,} to {new.total:,} samples. The script must take its place "
                "in the data from the samples consumed, and not from the step."
            )
        return result

    def scheduler_files(self) -> list[StoragePath]:
        return [entry for entry in self.root.iterdir() if conventions.state_kind(entry.name) == "scheduler"]

    def measure(self) -> Measure:
        if self.schedule is None:
            raise UnsupportedError(
                "does not show whether its learning-rate schedule is measured in steps or in epochs, and at another "
                "global batch that decides how it goes on",
                file=self.root,
                advice="Add --schedule steps if the script gives it a fixed number of steps, or --schedule epochs if "
                "its length follows from the data.",
                code="schedule-unknown",
            )
        return self.schedule

    def _same_batches(self, new: Batch) -> bool:
        return (new.ranks, new.micro) == (self.old.ranks, self.old.micro)

    def _scale(self, new: Batch) -> Fraction:
        """For a count of steps."""
        changed = new.total != self.old.total and self.measure() == "epochs"
        return Fraction(self.old.total, new.total) if changed else Fraction(1)

    def _recount(self, file: StoragePath, new: Batch, result: Continuation) -> None:
        """Accelerate steps a prepared scheduler once for each process, and scripts stretch their schedules to match."""
        state, step, processes = open_torch_file(file).value, self.header.step or 0, self.header.processes or 1
        count, fewest = count_of(state), step - self.header.skipped_steps
        if not count or self.header.scheduler:  # the engine's own is loaded from here too, and steps only once
            scale = self._scale(new) if count else Fraction(1)
        elif count > step or (processes == 1 and count >= fewest):
            scale = self._scale(new) * Fraction(new.ranks * self.model_ranks, processes)
        elif count >= fewest:
            scale = self._scale(new)
        else:
            result.notes.append(f"{file.name} is unchanged: its count of {count:,} does not follow from the steps.")
            return
        if scale != 1:
            state = _scaled(state, scale, file)
            result.files[file.name] = partial(torch_file, state)
            result.notes.append(f"{file.name} now counts {count_of(state):,} steps, not {count:,}.")


def _scaled(state: Any, scale: Fraction, file: StoragePath) -> dict[str, Any]:
    with interpreting(file):
        return stretched(as_dict(state), scale.denominator, scale.numerator)
