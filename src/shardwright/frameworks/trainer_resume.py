"""Resuming under Trainer. It reads its own files before it builds the engine, so the save is chosen in `train`."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from shardwright.errors import UsageError
from shardwright.runs.batches import Batch
from shardwright.runs.health.framework_files import TRAINER_STATE
from shardwright.training import job
from shardwright.training.attachment import Attachment
from shardwright.training.cluster.pool import Pool
from shardwright.training.cluster.proof import prove
from shardwright.training.cluster.request import Request
from shardwright.training.resuming.choosing import agree, named, with_whole_save
from shardwright.training.resuming.framework_folder import framework_folder
from shardwright.training.resuming.loaded import Loaded
from shardwright.training.resuming.loading import pinned
from shardwright.training.resuming.schedule import regroup_next_load
from shardwright.training.wrapping import require, wrap

_CHECKPOINT = re.compile(r"checkpoint-\d+")
_KEYWORD = "resume_from_checkpoint"


def install(trainer: Any, attachment: Attachment) -> None:
    require(trainer, "transformers", "_load_best_model")

    def train(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if not job.started():
            return inner(*args, **kwargs)
        resume, output = args[0] if args else kwargs.get(_KEYWORD), Path(trainer.args.output_dir)
        request = Request(output, _CHECKPOINT, needs=(TRAINER_STATE,)) if resume is True else None
        if resume and isinstance(resume, str | os.PathLike):
            request = named(resume, needs=(TRAINER_STATE,))
        request = agree(attachment, request, output)
        if request is None:
            return inner(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            path = with_whole_save(attachment, request, lambda pool, last: open_save(pool, last, stack))
            if path is None:
                cause = f"No valid checkpoint found in output directory ({output}), on any node"
                raise UsageError(cause, advice=f"Start a new run without {_KEYWORD}.", code="not-found")
            return inner(path, *args[1:], **kwargs) if args else inner(**kwargs | {_KEYWORD: path})

    def open_save(pool: Pool, last: bool, stack: contextlib.ExitStack) -> str:
        if not last:  # once Trainer has read its own files it is too late to go on to another save
            prove(pool)
        settings = trainer.args
        batch = Batch(settings.per_device_train_batch_size, settings.gradient_accumulation_steps, pool.job.world_size)
        path = stack.enter_context(framework_folder(pool, None if settings.auto_find_batch_size else batch))
        _remember_best(pool, path, bool(attachment.options.mirror))
        stack.enter_context(pinned(path, pool, after_load))
        return path

    def after_load(loaded: Loaded) -> None:
        regroup_next_load(trainer.lr_scheduler, loaded.origins)

    def load_best_model(inner: Any) -> None:
        best = trainer.state.best_model_checkpoint

        def use(pool: Pool, _last: bool) -> None:
            with framework_folder(pool, files=False) as path, pinned(path, pool, lambda loaded: None):
                trainer.state.best_model_checkpoint = path
                try:
                    inner()
                finally:
                    trainer.state.best_model_checkpoint = best

        with_whole_save(attachment, named(best).for_weights(), use)

    wrap(trainer, "train", train)
    wrap(trainer, "_load_best_model", load_best_model)


def _remember_best(pool: Pool, path: str, mirrored: bool) -> None:
    """Trainer forgets its best checkpoint on a node that lacks the folder, and then the nodes part ways at the end."""
    what = "looking for the best checkpoint"
    best = pool.channel.together(lambda: json.loads(Path(path, TRAINER_STATE).read_bytes()), what).get(
        "best_model_checkpoint"
    )
    if best and (pool.channel.decide(lambda: os.path.isdir(best), any, what) or mirrored):
        pool.channel.together(lambda: os.makedirs(best, exist_ok=True), what)
