"""The position of a job whose script owns the loop: a bare engine's, or an Accelerator's."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

from shardwright.backends.deepspeed.engine import batch_of, times_counted
from shardwright.checkpoint.batches import Batch, saved_batch
from shardwright.checkpoint.position import Position, recorded_position
from shardwright.cluster.union import DistributedSave
from shardwright.distributed.attachment import Attachment
from shardwright.training.resuming.rates import Schedule


class SampleCounter:
    """The engine's own count, which adds a global batch for each step, and a correction to it."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self.correction = attachment, 0

    def schedulers(self) -> list[Any]:
        """Those that the script steps itself."""
        return []

    def position(self) -> Position | None:
        engine = self._attachment.engine
        return None if engine is None else Position(_counted(engine) + self.correction, batch_of(engine))

    def record(self) -> Position | None:
        schedulers = [self._attachment.engine.lr_scheduler, *self.schedulers()]
        position = self.position()
        return position and replace(position, plateaus=[Schedule(each).plateau() for each in schedulers])

    def resume(self, union: DistributedSave, schedule: Schedule | None) -> None:
        """After a load that set the engine's counters. `schedule` is the engine's own, if that was loaded too."""
        engine, saved = self._attachment.engine, saved_position(union)
        self.correction = saved.samples - _counted(engine) if saved else 0
        if saved and schedule and saved.batch.total != (batch := batch_of(engine)).total:
            schedule.follow_the_script(scales(saved.batch, batch), next(iter(saved.plateaus), 0))


def saved_position(union: DistributedSave) -> Position | None:
    """As recorded, or else from the engine's counters."""
    header = union.header
    if found := recorded_position(union.manifest, union.folder):
        return found
    if batch := saved_batch(header):
        counted = (header.step or 0) * batch.total if header.samples is None else header.samples
        return Position(counted, batch)
    return None


def scales(old: Batch, new: Batch, *, by_process: bool = False) -> list[Fraction]:
    """How the unit of a script's schedule may have changed: it is in steps, in epochs, or a number as it stands."""
    steps = Fraction(new.ranks, old.ranks) if by_process else Fraction(1)
    return list(dict.fromkeys([steps, steps * Fraction(old.total, new.total), Fraction(1)]))


def _counted(engine: Any) -> int:
    return int(engine.global_samples) // times_counted(engine)
