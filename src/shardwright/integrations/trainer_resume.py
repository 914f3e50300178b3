"""Resuming under Trainer. It reads its own files before it builds the engine, so the save is chosen in `train`."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from shardwright.backends.deepspeed.planner import Loaded
from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import TRAINER, TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.schedules import regroup_next_load
from shardwright.cluster.union import DistributedSave, verify_checksums
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import wrap
from shardwright.errors import UsageError
from shardwright.integrations.trainer_position import Resume, TrainerPosition
from shardwright.runs.candidates import ResumeRequest
from shardwright.training.resuming.choosing import agree, named, with_whole_save
from shardwright.training.resuming.divergence import refuse_stored
from shardwright.training.resuming.framework_folder import framework_folder
from shardwright.training.resuming.loading import pinned
from shardwright.training.resuming.rates import Schedule

KEYWORD = "resume_from_checkpoint"


def install(trainer: Any, attachment: Attachment) -> None:
    attachment.tracker = tracker = TrainerPosition(trainer, attachment)

    def train(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if not job.started():
            return inner(*args, **kwargs)
        resume, output = args[0] if args else kwargs.get(KEYWORD), Path(trainer.args.output_dir)
        request = ResumeRequest(output, TRAINER.folder, needs=(TRAINER_STATE,)) if resume is True else None
        if resume and isinstance(resume, str | os.PathLike):
            request = named(resume, needs=(TRAINER_STATE,))
        request = agree(attachment, request, output)
        if request is None:
            return inner(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            path = with_whole_save(attachment, request, lambda union, last: open_save(union, last, stack))
            if path is None:
                cause = f"No valid checkpoint found in output directory ({output}), on any node"
                raise UsageError(cause, advice=f"Start a new run without {KEYWORD}.", code="not-found")
            return inner(path, *args[1:], **kwargs) if args else inner(**kwargs | {KEYWORD: path})

    def open_save(union: DistributedSave, last: bool, stack: contextlib.ExitStack) -> str:
        if not last:  # once Trainer has read its own files it is too late to go on to another save
            verify_checksums(union)
            if union.automatic:
                refuse_stored(union)
        settings = trainer.args
        batch = Batch(settings.per_device_train_batch_size, settings.gradient_accumulation_steps, union.job.world_size)
        path = stack.enter_context(framework_folder(union, None if settings.auto_find_batch_size else batch))
        _remember_best(union, path, bool(attachment.options.mirror))
        stack.enter_context(pinned(path, union, after_load, before_load))
        state = union.channel.together(lambda: read_trainer_state(union.path(TRAINER_STATE)), "reading Trainer's state")
        tracker.resume = Resume(union, path, state)
        stack.callback(setattr, tracker, "resume", None)
        return path

    def before_load() -> None:
        tracker.schedule = Schedule(attachment.engine.lr_scheduler or trainer.lr_scheduler)

    def after_load(loaded: Loaded) -> None:
        regroup_next_load(trainer.lr_scheduler, loaded.origins)

    def load_best_model(inner: Any) -> None:
        best = trainer.state.best_model_checkpoint

        def use(union: DistributedSave, _last: bool) -> None:
            with framework_folder(union, files=False) as path, pinned(path, union, lambda loaded: None):
                trainer.state.best_model_checkpoint = path
                try:
                    inner()
                finally:
                    trainer.state.best_model_checkpoint = best

        with_whole_save(attachment, named(best).for_weights(), use)

    wrap(trainer, "train", train)
    wrap(trainer, "_load_best_model", load_best_model)


def _remember_best(union: DistributedSave, path: str, mirrored: bool) -> None:
    """Trainer forgets its best checkpoint on a node that lacks the folder, and then the nodes part ways at the end."""
    what = "looking for the best checkpoint"
    best = union.channel.together(lambda: json.loads(Path(path, TRAINER_STATE).read_bytes()), what).get(
        "best_model_checkpoint"
    )
    if best and (union.channel.decide(lambda: os.path.isdir(best), any, what) or mirrored):
        union.channel.together(lambda: os.makedirs(best, exist_ok=True), what)
