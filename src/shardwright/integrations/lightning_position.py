"""Lightning's place in the data. It restores its counters, but feeds the epoch's first samples again."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DistributedSampler

from shardwright.backends.deepspeed.engine import batch_of
from shardwright.checkpoint.batches import Batch, saved_batch
from shardwright.checkpoint.position import Measure, Position, lightning_position, recorded_position
from shardwright.checkpoint.state import Header
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import require, wrap
from shardwright.integrations.lightning_loaders import LoaderStates, SavedLoaders
from shardwright.integrations.lightning_steps import Accumulation
from shardwright.training.resuming.loaders import Loader, restart_or_refuse
from shardwright.training.resuming.rates import Schedule

_STAGES = ("ready", "started", "processed", "completed")


@dataclass(frozen=True)
class _Resume:
    """What a loaded save says, kept until the loaders exist."""

    folder: str
    header: Header
    recorded: Position | None
    loops: Any
    loaders: SavedLoaders
    schedules: list[Schedule]


class LightningPosition:
    """Reads the position from the loop's counters, and on a resume sets those and the loaders to the saved place."""

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer, self._attachment = trainer, attachment
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        require(self._fit, "lightning", "setup_data", "_load_combined_loader_states", "on_iteration_done")
        require(self._loop, "lightning", "on_run_start", "batch_progress", "_num_ready_batches_reached")
        self._states, self._accumulation = LoaderStates(trainer, attachment, self._order), Accumulation(trainer)
        self._resume: _Resume | None = None
        self._saved: Position | None = None  # the place to seek, with the old batch
        self._start: Position | None = None  # where the pass that is under way began
        self._first: int | None = None  # the loop's count of batches then. None before the first pass.
        self._loaders: list[Loader] = []
        self._whole: int | None = None  # the epoch's size, while the DataModule's loader has only its rest
        wrap(self._fit, "run", self._run)
        wrap(self._fit, "_load_combined_loader_states", self._on_new_loaders)
        wrap(self._loop, "reset", self._on_epoch_reset)
        wrap(self._loop, "on_run_start", self._on_epoch_start)

    def position(self) -> Position | None:
        """As of the last optimizer step: the gradients of later batches are in no save."""
        start, counts = self._start, self._loop.batch_progress.current
        if start is None or self._first is None:
            return start
        done = counts.processed - self._first
        ended = self._loop._num_ready_batches_reached() or getattr(self._fit._data_fetcher, "done", False)
        if counts.ready == counts.processed and done > 0 and ended:
            end = start.advanced(done * start.batch.width)
            return end if end.epoch > start.epoch else end.next_epoch()
        return start.advanced(max(done - done % start.batch.accumulation, 0) * start.batch.width)

    record = position

    def loaded(self, union: DistributedSave, checkpoint: dict[str, Any]) -> None:
        """Before Lightning restores anything from `checkpoint`."""
        configs = self._trainer.lr_scheduler_configs
        schedules = [Schedule(each.scheduler) for each in configs if each.interval == "step" and each.frequency == 1]
        recorded, loaders = recorded_position(union.manifest, union.folder), self._states.take(checkpoint)
        if "loops" in checkpoint:
            self._resume = _Resume(union.shown(""), union.header, recorded, checkpoint["loops"], loaders, schedules)

    def _order(self) -> dict[str, Any]:
        return self._loaders[0].order() | self._loaders[0].generator_state() if self._loaders else {}

    def _on_new_loaders(self, inner: Any) -> None:
        inner()
        self._loaders = [Loader(each) for each in self._fit._combined_loader.flattened]
        self._loaders[0].watch()

    def _measured(self, position: Position | None) -> Position:
        """The position, with this job's batch and the size of its epochs."""
        trainer, first = self._trainer, self._loaders[0]
        engine = batch_of(self._attachment.engine)
        ranks = getattr(first.sampler, "num_replicas", engine.ranks)
        batch = Batch(first.micro or engine.micro, trainer.accumulate_grad_batches, ranks)
        size, batches = first.size(batch), trainer.num_training_batches
        whole = replace(batch, accumulation=1).steps(size or 0, first.drop_last)
        if batches != math.inf and (len(self._loaders) > 1 or trainer.limit_train_batches != 1.0) and batches != whole:
            size = batches * batch.width
        size = self._whole or size
        by_steps = trainer.max_steps != -1 and (
            trainer.max_epochs in (None, -1) or trainer.estimated_stepping_batches == trainer.max_steps
        )
        position = position or Position(0, batch, trainer.current_epoch, first_accumulation=batch.accumulation)
        schedule: Measure = "steps" if by_steps else "epochs"
        return replace(position, batch=batch, size=size or None, drop_last=first.drop_last, schedule=schedule)

    def _run(self, inner: Any) -> Any:
        if resume := self._resume:
            self._start = self._first = None
            self._fit.setup_data()
            if self._loaders:
                if resume.loaders.own_place and self._is_whole_epoch(resume):
                    resume = self._resume = replace(resume, loaders=replace(resume.loaders, own_place=False))
                self._find_place(resume)
        try:
            return inner()
        finally:
            self._resume = None

    def _is_whole_epoch(self, resume: _Resume) -> bool:
        """Whether the loader has all of the saved epoch, whatever the DataModule's state would do to a new one."""
        sampler = self._loaders[0].sampler
        if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
            return False
        return resume.loaders.built_before or bool(resume.recorded and resume.recorded.size == len(sampler.dataset))

    def _saved_position(self, resume: _Resume, fresh: Position) -> Position:
        if saved := resume.recorded:
            return replace(saved, size=fresh.size, drop_last=fresh.drop_last).advanced(0)
        old, told = saved_batch(resume.header) or fresh.batch, batch_of(self._attachment.engine)
        if told.micro != fresh.batch.micro and old.micro == told.micro:  # the config's number is not the loader's
            old = replace(old, micro=fresh.batch.micro)
        saved = lightning_position(resume.loops, old, fresh.size, (resume.header.step or 0) * old.total)
        return replace(saved, drop_last=fresh.drop_last, first_accumulation=old.accumulation)

    def _find_place(self, resume: _Resume) -> None:
        whole = resume.recorded.size if resume.recorded and resume.recorded.offset else None
        if resume.loaders.own_place and whole and (self._measured(None).size or whole) < whole:
            self._whole = whole
        trainer, fresh = self._trainer, self._measured(None)
        saved, batch = replace(self._saved_position(resume, fresh), order=resume.loaders.order), fresh.batch
        by_epochs = fresh.schedule == "epochs" and fresh.size and trainer.max_epochs not in (None, -1)
        start = saved
        if saved.offset and self._first_batch(saved, batch) >= trainer.num_training_batches:
            start = saved.next_epoch()
        elif saved.offset and (obstacle := self._obstacle(resume, saved, batch)):
            start = restart_or_refuse(self._attachment, saved, batch, resume.folder, obstacle)
        self._saved = start = replace(start, first_total=saved.first_total or saved.batch.total)
        self._start = start = self._measured(replace(start, resized=start.resized or saved.batch != batch))
        self._set_epoch(start)
        self._accumulation.adopt(self._attachment.engine, start)
        for callback in trainer.checkpoint_callbacks:  # or it saves this step again, after one more micro-batch
            callback._last_global_step_saved = trainer.global_step
        if by_epochs and start.resized:
            total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
            each, rest = (math.ceil((batches - n) / batch.accumulation) for n in (0, self._first_batch(start, batch)))
            left = (trainer.max_epochs - start.epoch - 1) * each + rest
            for schedule in resume.schedules:
                schedule.end_with_the_data(saved, trainer.max_epochs, total, left)

    def _obstacle(self, resume: _Resume, saved: Position, batch: Batch) -> str | None:
        same = saved.batch.deals_like(batch)
        if resume.loaders.states or resume.loaders.own_place:
            whose = "DataModule" if resume.loaders.own_place else "loader"
            return None if same else f"its {whose} keeps a place of its own, in the old ranks' batches"
        if len(self._loaders) > 1:
            return None if same else "it combines several loaders"
        return self._loaders[0].obstacle(saved, batch, main_channel(self._attachment))

    def _first_batch(self, start: Position, batch: Batch) -> int:
        """The count from which the rest of the epoch ends at Lightning's last batch, so that validation follows."""
        batches, left = self._trainer.num_training_batches, self._loaders[0].batches_left(start, batch)
        if self._whole:
            return 0
        counted = start.offset // batch.width
        return counted if left == math.inf or batches == math.inf or not start.offset else max(batches - left, counted)

    def _set_epoch(self, start: Position) -> None:
        """Lightning reads from its counters where in an epoch it saved, and for some places it skips or repeats one."""
        progress, loop, inside = self._fit.epoch_progress, self._loop, start.offset > 0
        for counts in (progress.total, progress.current):
            counts.ready = counts.started = start.epoch + inside
            counts.processed = counts.completed = start.epoch
        loop.batch_progress.is_last_batch = False
        self._fit.restarting = True
        if not inside:
            total = loop.batch_progress.total
            loop._batches_that_stepped += total.completed < total.processed
            for stage in _STAGES:
                setattr(total, stage, total.processed)
            loop.batch_progress.reset_on_run()
            loop.val_loop.batch_progress.reset_on_run()
            for each in (self._fit, loop, loop.val_loop):
                each.on_iteration_done()
            self._fit._resuming_from_checkpoint = True  # so that it leaves starting the loaders to us

    def _on_epoch_reset(self, inner: Any) -> None:
        """The last pass's counts are about to go."""
        self._start, self._first = self.position(), None
        inner()

    def _on_epoch_start(self, inner: Any, fetcher: Any) -> None:
        resume, self._resume = self._resume, None
        now = self._start
        for loader in self._loaders:
            loader.end_pass()
        if resume and self._saved and now:
            self._start, self._first = now, self._first_batch(now, now.batch)
            self._seek(resume.loaders, self._saved, now.batch, fetcher)
        else:
            self._first, self._whole = self._loop.batch_progress.current.ready, None
            now = self._measured(now)
            self._start = replace(now, epoch=self._trainer.current_epoch, offset=self._first * now.batch.width)
        self._accumulation.first = self._first
        inner(fetcher)

    def _seek(self, loaders: SavedLoaders, saved: Position, batch: Batch, fetcher: Any) -> None:
        """The loaders are started anew, since they began before their samplers were told the epoch."""
        first, unread = self._first or 0, 0
        for stage in _STAGES:
            setattr(self._loop.batch_progress.current, stage, first)
        if saved.offset:
            whose = ", where the DataModule's state starts its loader" if loaders.own_place else ""
            job.current().say(f"Going on after the first {saved.offset:,} samples of epoch {saved.epoch + 1:,}{whose}.")
        same = saved.batch.deals_like(batch)
        streams = any(each.stream for each in self._loaders)
        restore = bool(loaders.states) and same and (loaders.own or not streams)
        if restore:
            self._states.restore(loaders.states, fetcher, finished=not saved.offset)
        elif saved.offset and not loaders.own_place:
            if "generator" not in saved.order:  # the script's seed gives it, but only before the loaders start anew
                saved = replace(saved, order=self._loaders[0].first_draw() | saved.order)
            unread = first if len(self._loaders) > 1 else self._loaders[0].seek(saved, batch)
        if saved.offset:
            self._loaders[0].set_dataset_epoch(saved.order)
        else:  # the unbroken run had yet to start its loaders, which draws a number
            self._loaders[0].restore_generator(loaders.order)
        if restore or not (streams and loaders.states):  # such a stream would go on after the batch that was fetched
            iter(fetcher)
        for _ in range(unread):
            next(fetcher, None)
        if saved.offset and len(self._loaders) == 1 and not (restore or loaders.own_place):
            self._loaders[0].restore_generator(loaders.order)
        fetcher.fetched -= unread  # Lightning adds them itself
