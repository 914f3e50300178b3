"""How far a run has come, in samples: as a job recorded it, or as a framework's own counters imply."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.manifest import Manifest
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.serialization.inert import dig

TOPIC, _VERSION = "position", 1
#: The topic of a run that came from files which showed no batch, so that its samples cannot be counted.
UNCOUNTED = "uncounted"

Measure = Literal["steps", "epochs"]


@dataclass(frozen=True)
class Position:
    """A run's place in its data. It means the same at any number of ranks.

    Attributes:
        samples: Over all ranks and epochs, without the padding of an epoch's last batch.
        batch: That of the job which got here.
        epoch: The one that is under way or next, from 0, and `offset` how many of its samples are done. Both stay 0
            where the script owns the loop.
        size: The samples in an epoch, if known. With `drop_last`, a last short micro-batch is left out.
        schedule: What the run's length is measured in, if known.
        resized: An earlier resume changed the batch or restarted an epoch, so the step no longer tells the place.
        first_accumulation: Under Lightning, the one that set the scale of the gradients.
        first_total: The global batch for which the schedule was laid out, if a resume has been since.
        order: What it takes to shuffle this epoch the same way again.
        plateaus: For each of a script's schedulers, the count at which its present, steady rate ends, or 0.
    """

    samples: int
    batch: Batch
    epoch: int = 0
    offset: int = 0
    size: int | None = None
    drop_last: bool = False
    schedule: Measure | None = None
    resized: bool = False
    first_accumulation: int | None = None
    first_total: int | None = None
    order: dict[str, Any] = field(default_factory=dict)
    plateaus: list[int] = field(default_factory=list)

    def advanced(self, samples: int) -> Position:
        """Later in this epoch, or at the start of the next one."""
        moved = replace(self, samples=self.samples + samples, offset=self.offset + samples)
        return moved.next_epoch() if self.size is not None and moved.offset >= self.size else moved

    def next_epoch(self) -> Position:
        samples = self.samples if self.size is None else self.samples - self.offset + self.size
        return replace(self, samples=samples, epoch=self.epoch + 1, offset=0, order={})

    def restarted(self) -> Position:
        return replace(self, samples=self.samples - self.offset, offset=0, resized=True, order={})

    def steps_left(self, epochs: float) -> int:
        """Until that many epochs are done, at this position's batch. The size must be known."""
        assert self.size is not None
        whole, rest = (self.batch.steps(self.size - done, self.drop_last) for done in (0, self.offset))
        return math.ceil(epochs * whole) - (self.epoch + 1) * whole + rest

    def first_steps(self, epochs: float) -> int:
        """The length of the run at the batch for which its schedule was laid out. The size must be known."""
        assert self.size is not None
        first = self.batch if self.first_total in (None, self.batch.total) else Batch(self.first_total or 1, 1, 1)
        return math.ceil(epochs * first.steps(self.size, self.drop_last))

    def encode(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}


def recorded_position(manifest: Manifest | None, folder: object) -> Position | None:
    """None for a save that was made without Shardwright, or by its first release."""
    record = manifest.recorded.get(TOPIC) if manifest else None
    if record is None:
        return None
    if type(version := dig(record, "version")) is int and version > _VERSION:
        cause = "records its place in the data in a newer form than this release knows"
        raise UnsupportedError(cause, file=folder, advice="Upgrade Shardwright.", code="unsupported-release")
    try:
        known: dict[str, Any] = {each.name: record[each.name] for each in fields(Position) if each.name in record}
        known["batch"] = Batch(**record["batch"])
        found = Position(**known)
        optional = (found.size, found.first_accumulation, found.first_total)
        sizes = (*asdict(found.batch).values(), *(n for n in optional if n is not None))
        counts = (found.samples, found.epoch, found.offset, *found.plateaus, *(size - 1 for size in sizes))
        if all(type(count) is int and count >= 0 for count in counts) and isinstance(found.order, dict):
            return found
    except (TypeError, KeyError):
        pass
    advice = "Copy the manifest again from where it was written, or use an earlier checkpoint."
    raise DamagedError("has a manifest whose position makes no sense", file=folder, advice=advice, code="file-corrupt")


def trainer_position(state: Mapping[str, Any], batch: Batch, size: int | None, drop_last: bool = False) -> Position:
    """From `trainer_state.json`. Without a `size`, Trainer gave an epoch all of `max_steps`."""
    step = _count(state.get("global_step"))
    if size is not None:
        epoch, steps = divmod(step, max(batch.steps(size, drop_last), 1))
        offset = steps * batch.total
        return Position(epoch * size + offset, batch, epoch, offset, size, drop_last)
    epochs = state.get("epoch") or 0
    steps = round(epochs % 1 * _count(state.get("max_steps"))) if epochs >= 1 and epochs % 1 else step
    return Position(step * batch.total, batch, int(epochs) if steps != step else 0, steps * batch.total)


def without_padding(counted: Position, size: int, drop_last: bool, synced: bool) -> int:
    """The samples behind a count of full steps. With `synced`, each epoch of `size` ended with a step."""
    batch = counted.batch if synced else replace(counted.batch, accumulation=1)
    epochs, offset = divmod(counted.samples, max(batch.steps(size, drop_last), 1) * batch.total)
    return epochs * size + offset


def lightning_position(loops: Any, batch: Batch, size: int | None, samples: int) -> Position:
    """From the `loops` in Lightning's client state. `samples` serves where the epochs' size does not tell."""
    epochs = dig(loops, "fit_loop", "epoch_progress", "current")
    started, processed = (_count(dig(epochs, stage)) for stage in ("started", "processed"))
    batches = dig(loops, "fit_loop", "epoch_loop.batch_progress")
    done, completed = (_count(dig(batches, "current", stage)) for stage in ("processed", "completed"))
    epoch = processed if processed < started or completed < done else max(processed - 1, 0)
    last = dig(batches, "is_last_batch") is True and done == _count(dig(batches, "current", "ready"))
    offset = (done if last else done - done % batch.accumulation) * batch.width
    found = Position(samples if size is None else epoch * size + offset, batch, epoch, offset, size)
    return found.next_epoch() if last else found.advanced(0)


def _count(value: object) -> int:
    return value if type(value) is int and value > 0 else 0
