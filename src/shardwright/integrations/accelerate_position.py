"""An Accelerator's position. Its prepared loaders show where an epoch ends, which the engine cannot know."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardwright.backends.deepspeed.engine import batch_of
from shardwright.checkpoint.resume_files import loader_places
from shardwright.cluster.union import DistributedSave
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import wrap
from shardwright.training.resuming.counting import SampleCounter, saved_position, scales
from shardwright.training.resuming.loaders import Loader, restart_or_refuse
from shardwright.training.resuming.rates import Schedule


class AcceleratePosition(SampleCounter):
    """Counts an epoch's last step as the samples that were left, so that an epoch adds exactly its size."""

    def __init__(self, accelerator: Any, attachment: Attachment) -> None:
        super().__init__(attachment)
        self._accelerator, self._batches = accelerator, 0
        wrap(accelerator, "backward", self._backward)

    def schedulers(self) -> list[Any]:
        return [each for each in self._accelerator._schedulers if type(each).__name__ != "DeepSpeedSchedulerWrapper"]

    def _backward(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        engine, state = self._attachment.engine, self._accelerator.gradient_state
        if engine is None:
            return inner(*args, **kwargs)
        step, result = engine.global_steps, inner(*args, **kwargs)
        self._batches += 1
        if engine.global_steps != step:
            batch = batch_of(engine)
            self.correction += self._batches * batch.width - batch.total
            self._batches = 0
            if state.end_of_dataloader and (size := (loader := Loader(state.active_dataloader)).size(batch)):
                self.correction += size % batch.width if loader.drop_last else -(-size % batch.width)
        return result

    @contextlib.contextmanager
    def resuming(self, union: DistributedSave) -> Iterator[set[str]]:
        """Collective, around `load_state`. Yields the names of files that Accelerate must not load."""
        saved, batch = saved_position(union), batch_of(self._attachment.engine)
        schedules, places, repeated = [(each, Schedule(each)) for each in self.schedulers()], {}, 0
        if saved and (saved.batch.ranks, saved.batch.micro) != (batch.ranks, batch.micro):
            places = union.channel.together(lambda: loader_places(union.path("")), "reading the loaders' states")
            if repeated := max(places.values(), default=0) * saved.batch.width:
                obstacle = "its stateful loader keeps a place of its own, in the old ranks' batches"
                restart_or_refuse(self._attachment, replace(saved, offset=repeated), union.shown(""), obstacle)
        yield set(places)
        self.correction, self._batches = self.correction - repeated, 0
        if saved and (saved.batch.total, saved.batch.ranks) != (batch.total, batch.ranks):
            plateaus = iter(saved.plateaus[1:])
            for scheduler, schedule in schedules:
                with_steps, plateau = scheduler.step_with_optimizer, next(plateaus, 0)
                by_process = with_steps and not scheduler.split_batches
                schedule.follow_the_script(scales(saved.batch, batch, by_process=by_process), plateau)
