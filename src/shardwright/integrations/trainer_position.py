"""Trainer's place in the data. It derives that from its step, which holds only while the batch stays the same."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwright.checkpoint.batches import Batch, saved_batch
from shardwright.checkpoint.position import Position, recorded_position, trainer_position
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import require, wrap, wrap_once
from shardwright.training.resuming.loaders import Loader, restart_or_refuse
from shardwright.training.resuming.rates import Schedule


@dataclass(frozen=True)
class Resume:
    """A save that Trainer is about to load from `path`. `state` is its `trainer_state.json`, as saved."""

    union: DistributedSave
    path: str
    state: Mapping[str, Any]


@dataclass(frozen=True)
class _Plan:
    """How the run goes on, where Trainer's own arithmetic would not find the place.

    Attributes:
        saved: The position with the old batch.
        epoch_steps: The steps in a whole epoch, and `total` those in the whole run, as Trainer counts them now.
        left: The steps until the run ends.
    """

    saved: Position
    epoch_steps: int
    total: int
    left: int


class TrainerPosition:
    """Counts the batches that Trainer trains on, and on a resume leads it to the saved place.

    Attributes:
        resume: Set while `train` runs from a save.
        schedule: Set before that save's scheduler is loaded.
    """

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        require(trainer, "transformers", "set_initial_training_values", "_load_callback_state", "get_batch_samples")
        self._trainer, self._attachment = trainer, attachment
        self.resume: Resume | None = None
        self.schedule: Schedule | None = None
        self._start: Position | None = None  # where the pass that is under way began
        self._plan: _Plan | None = None
        self._loader = Loader(None)
        self._batches = self._stepped = 0
        self._length = 1
        wrap(trainer, "set_initial_training_values", self._begin)
        wrap(trainer, "_load_callback_state", self._enter_the_epoch)
        for event in ("train_begin", "substep_end", "step_end", "epoch_end"):
            wrap(trainer.callback_handler, f"on_{event}", getattr(self, f"_on_{event}"))

    def position(self) -> Position | None:
        start = self._start
        if start is None or not self._stepped:
            return start
        now = replace(start, order=self._loader.order())
        if self._stepped >= self._loader.batches_left(start, start.batch):
            return now.next_epoch()
        return now.advanced(self._stepped * start.batch.width)

    record = position

    def _begin(self, inner: Any, args: Any, loader: Any, *more: Any, **kwargs: Any) -> Any:
        """Every release gives the epochs first, the steps in one second, and the steps in all last."""
        values = inner(args, loader, *more, **kwargs)
        self._loader.end_pass()
        self._loader, self._plan, self._batches, self._stepped = Loader(loader), None, 0, 0
        self._loader.watch()
        batch = self._batch(self._trainer._train_batch_size, args.gradient_accumulation_steps, self._ranks())
        size, by_steps = self._loader.size(batch), args.max_steps > 0
        self._start = Position(
            0, batch, size=size or None, drop_last=self._loader.drop_last, schedule="steps" if by_steps else "epochs"
        )
        self._length = len(loader) if size else values[-1] * batch.accumulation
        if self.resume is None:
            return values
        self._plan = plan = self._find_place(self.resume, self._start, values[1], values[-1])
        if plan is None or not size:
            return values
        epoch, later = self._start.epoch, plan.left - self._steps_in_pass()
        epochs = epoch + (plan.left > 0) + max(math.ceil(later / plan.epoch_steps), 0)
        return epochs if by_steps or plan.left <= 0 else values[0], *values[1:]

    def _ranks(self) -> int:
        trainer, args = self._trainer, self._trainer.args
        each = trainer._train_batch_size * args.gradient_accumulation_steps
        return max(int(trainer.get_total_train_batch_size(args) // each), 1)

    def _batch(self, micro: int, accumulation: int, ranks: int) -> Batch:
        """As the loader makes it from these settings. A subclass's may take more at a time, as TRL's GRPO does."""
        setting, split = self._trainer._train_batch_size, self._trainer.accelerator.split_batches  # for all ranks
        micro = max(micro * ((self._loader.sampler is not None and self._loader.micro) or setting) // setting, 1)
        return Batch(max(micro // ranks, 1) if split else micro, accumulation, ranks)

    def _find_place(self, resume: Resume, fresh: Position, epoch_steps: int, total: int) -> _Plan | None:
        """Sets the start. Returns None if Trainer gets there by itself."""
        union, batch, args, loader = resume.union, fresh.batch, self._trainer.args, self._loader
        step, saved = resume.state["global_step"], recorded_position(union.manifest, union.folder)
        if saved is None or (saved.size != fresh.size and not saved.resized):  # other data has no place to keep
            old = saved_batch(union.header, resume.state.get("train_batch_size"))
            old = (
                self._batch(old.micro, old.accumulation, min(old.ranks, union.header.world_size or 1)) if old else batch
            )
            saved = trainer_position(resume.state, saved.batch if saved else old, fresh.size, fresh.drop_last)
        saved = replace(saved, size=fresh.size, drop_last=fresh.drop_last, schedule=fresh.schedule).advanced(0)
        unchanged = saved.batch == batch and not saved.resized
        if saved.offset and not loader.batches_left(saved, batch):
            saved = saved.next_epoch()
        counted = (saved.epoch, saved.offset) == (step // epoch_steps, step % epoch_steps * batch.total)
        start = saved
        if args.ignore_data_skip:
            start = replace(saved.restarted(), resized=saved.resized)
        elif saved.offset and (obstacle := loader.obstacle(saved, batch, union.channel)):
            start = restart_or_refuse(self._attachment, saved, batch, union.shown(""), obstacle)
        start = replace(start, first_total=saved.first_total or saved.batch.total)
        self._start = start = replace(start, batch=batch, resized=start.resized or not unchanged)
        if not start.resized and counted and loader.repeats_itself(start):
            return None
        if start.offset:
            loader.seek(replace(start, batch=saved.batch), batch, shorten=True)
            job.current().say(f"Going on after the first {start.offset:,} samples of epoch {start.epoch + 1:,}.")
        done = (start.epoch + 1) * epoch_steps - self._steps_in_pass()
        return _Plan(saved, epoch_steps, total, total - (step if args.max_steps > 0 else int(done)))

    def _steps_in_pass(self) -> float:
        assert self._start is not None
        batches = self._loader.batches_left(self._start, self._start.batch)
        return batches if batches == math.inf else math.ceil(batches / self._start.batch.accumulation)

    def _enter_the_epoch(self, inner: Any) -> None:
        """Between these two calls Trainer derives its place. It is shown the step at which the epoch would start."""
        inner()
        plan, state = self._plan, self._trainer.state
        if plan is None or self._start is None:
            return
        step, state.global_step = state.global_step, self._start.epoch * plan.epoch_steps

        def restore(inner: Any, *args: Any, **kwargs: Any) -> None:
            inner(*args, **kwargs)
            state.global_step, state.max_steps = step, step + max(plan.left, 0)

        wrap_once(state, "init_training_references", restore)

    def _on_train_begin(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        plan, start, resume = self._plan, self._start, self.resume
        if plan and start and resume:
            if self.schedule and start.schedule == "epochs" and start.resized:
                self.schedule.end_with_the_data(plan.saved, self._trainer.args.num_train_epochs, plan.total, plan.left)

            def first_batches(inner: Any, *args: Any, **kwargs: Any) -> Any:
                """Starting a loader draws a random number, which an unbroken run drew at the start of the epoch."""
                batches = inner(*args, **kwargs)
                self._trainer._load_rng_state(resume.path)
                return batches

            if start.offset and plan.left > 0:
                wrap_once(self._trainer, "get_batch_samples", first_batches)
        return inner(*args, **kwargs)

    def _on_substep_end(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        self._batches += 1
        return inner(*args, **kwargs)

    def _on_step_end(self, inner: Any, *args: Any, **kwargs: Any) -> Any:
        self._stepped = self._batches = self._batches + 1
        if self._plan and (start := self._start):
            left = self._loader.batches_left(start, start.batch)
            skipped = start.offset / start.batch.width if left == math.inf else self._length - left
            self._trainer.state.epoch = start.epoch + (skipped + self._batches) / self._length
        return inner(*args, **kwargs)

    def _on_epoch_end(self, inner: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        start, now = self._start, self.position()
        if start and now:
            if self.resume and start.offset and not self._batches and state.global_step < state.max_steps:
                control.should_training_stop = False  # the save was at the very end of a stream, which is not empty
            self._start = now if now.epoch > start.epoch or control.should_training_stop else now.next_epoch()
        self._plan, self._batches, self._stepped = None, 0, 0
        self._loader.end_pass()
        return inner(args, state, control, **kwargs)
