"""Resuming under Accelerate."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from shardwright.backends.deepspeed.engine import batch_of
from shardwright.backends.deepspeed.planner import Loaded
from shardwright.checkpoint.conventions import ACCELERATE, ACCELERATE_RUN
from shardwright.checkpoint.schedules import regroup_next_load
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import require, wrap
from shardwright.errors import UsageError
from shardwright.integrations.accelerate_position import AcceleratePosition
from shardwright.runs.candidates import ResumeRequest
from shardwright.training.resuming.choosing import agree, named, with_whole_save
from shardwright.training.resuming.framework_folder import framework_folder
from shardwright.training.resuming.loading import pinned

_WRITTEN_LAST = ACCELERATE.rng.format(0)


def install(accelerator: Any, attachment: Attachment) -> None:
    require(accelerator, "accelerate", "_schedulers")
    attachment.tracker = tracker = AcceleratePosition(accelerator, attachment)

    def load_state(inner: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        automatic = accelerator.project_configuration.automatic_checkpoint_naming
        if attachment.engine is None or not job.started() or (input_dir is None and not automatic):
            inner(input_dir, *args, **kwargs)
            return
        if input_dir is None:
            run = Path(accelerator.project_dir, ACCELERATE_RUN)
            request = ResumeRequest(
                run, ACCELERATE.folder, ACCELERATE.tag, (_WRITTEN_LAST,), last=ACCELERATE.folder
            )  # its numbers are not steps
        else:
            request = named(input_dir, ACCELERATE.tag)
        if kwargs.get("load_module_only") or kwargs.get("load_optimizer_states") is False:
            request = request.for_weights()

        def use(union: DistributedSave, _last: bool) -> bool:
            with (
                contextlib.nullcontext(()) if request.weights_only else tracker.resuming(union) as hidden,
                framework_folder(union, batch_of(attachment.engine), hidden=hidden) as path,
                pinned(path, union, after_load),
            ):
                inner(path, *args, **kwargs)
            attachment.last_used = union.root, attachment.engine.global_steps  # not the view, which is gone
            return True

        if not with_whole_save(attachment, agree(attachment, request) or request, use):
            raise UsageError("holds no checkpoint, on any node", file=request.run, advice="Check project_dir.")

    def after_load(loaded: Loaded) -> None:
        for scheduler in accelerator._schedulers:
            regroup_next_load(scheduler, loaded.origins)

    wrap(accelerator, "load_state", load_state)
