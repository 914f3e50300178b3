"""An Accelerator's position. Its prepared loaders show where an epoch ends, which the engine cannot know."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardwright.backends.deepspeed.engine import batch_of
from shardwright.checkpoint.position import Position, recorded_position, without_padding
from shardwright.checkpoint.resume_files import loader_places
from shardwright.cluster.union import DistributedSave
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import wrap
from shardwright.errors import UnsupportedError
from shardwright.training.resuming.counting import SampleCounter, saved_position, scales
from shardwright.training.resuming.loaders import Loader, restart_or_refuse
from shardwright.training.resuming.rates import Schedule


@dataclass
class _Padded:
    """A save made without Shardwright, whose count has each epoch's last step as a full one.

    Attributes:
        removed: What has been taken off that count so far.
        told: The position that the script was given, and `size` the epoch's size that it rests on.
    """

    saved: Position
    folder: str
    removed: int = 0
    told: int | None = None
    size: int | None = None


class AcceleratePosition(SampleCounter):
    """Counts an epoch's last step as the samples that were left, so that an epoch adds exactly its size."""

    def __init__(self, accelerator: Any, attachment: Attachment) -> None:
        super().__init__(attachment)
        self._accelerator, self._batches = accelerator, 0
        self._padded: _Padded | None = None  # until the first batch shows which loader is trained on
        wrap(accelerator, "backward", self._backward)

    def position(self) -> Position | None:
        padded = self._padded
        if padded and padded.told is None:
            loaders = [Loader(each) for each in self._accelerator._dataloaders]
            if sizes := [(size, each.drop_last) for each in loaders if (size := each.size(padded.saved.batch))]:
                padded.size = max(sizes)[0]
                self._unpad(padded, *max(sizes))
        position = super().position()
        if padded and position:
            padded.told = position.samples
        return position

    def _unpad(self, padded: _Padded, size: int, drop_last: bool) -> int:
        """Returns by how much that lowers the count."""
        synced = self._accelerator.gradient_state.sync_with_dataloader
        more = padded.saved.samples - without_padding(padded.saved, size, drop_last, synced) - padded.removed
        padded.removed += more
        self.correction -= more
        return more

    def _settle(self, padded: _Padded, loader: Loader) -> None:
        """`loader` is the first that is trained on. It has a whole epoch, or the rest of one."""
        size, told = loader.size(padded.saved.batch), padded.told
        if size and told is not None:
            wholes = [padded.size, *loader.dataset_sizes()]
            size = next((whole for whole in wholes if whole and size == whole - told % whole), size)
        if size and (wrong := self._unpad(padded, size, loader.drop_last)) and told is not None:
            raise UnsupportedError(
                f"was saved without Shardwright, so its place depends on the size of an epoch. With {size:,} samples "
                f"in one it is {told - wrong:,}, but the script read samples_seen as {told:,} before that was known",
                file=padded.folder,
                advice="Give accelerator.prepare a loader of the whole training set before you read samples_seen.",
                code="place-lost",
            )

    def schedulers(self) -> list[Any]:
        return [each for each in self._accelerator._schedulers if type(each).__name__ != "DeepSpeedSchedulerWrapper"]

    def _backward(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        engine, state = self._attachment.engine, self._accelerator.gradient_state
        if engine is None:
            return inner(*args, **kwargs)
        padded, self._padded = self._padded, None
        if padded and state.active_dataloader is not None:
            self._settle(padded, Loader(state.active_dataloader))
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
        if saved and not saved.batch.deals_like(batch):
            places = union.channel.together(lambda: loader_places(union.path("")), "reading the loaders' states")
            if repeated := max(places.values(), default=0) * saved.batch.width:
                obstacle = "its stateful loader keeps a place of its own, in the old ranks' batches"
                restart_or_refuse(self._attachment, replace(saved, offset=repeated), batch, union.shown(""), obstacle)
        self._padded = None
        yield set(places)
        counted = saved and saved.samples == (union.header.step or 0) * saved.batch.total  # at one batch throughout
        if saved and counted and not recorded_position(union.manifest, union.folder):
            self._padded = _Padded(saved, union.shown(""))
        self.correction, self._batches = self.correction - repeated, 0
        if saved and (saved.batch.total, saved.batch.ranks) != (batch.total, batch.ranks):
            plateaus = iter(saved.plateaus[1:])
            for scheduler, schedule in schedules:
                with_steps, plateau = scheduler.step_with_optimizer, next(plateaus, 0)
                by_process = with_steps and not scheduler.split_batches
                schedule.follow_the_script(scales(saved.batch, batch, by_process=by_process), plateau)
