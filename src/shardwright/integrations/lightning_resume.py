"""Resuming under Lightning."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Any

from shardwright.backends.deepspeed.planner import Loaded
from shardwright.checkpoint.conventions import LIGHTNING
from shardwright.checkpoint.schedules import regrouped
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import require, wrap
from shardwright.errors import UnsupportedError
from shardwright.integrations.lightning_position import LightningPosition
from shardwright.runs.candidates import ResumeRequest
from shardwright.training import saving
from shardwright.training.resuming.choosing import agree, named, with_whole_save
from shardwright.training.resuming.framework_folder import framework_folder
from shardwright.training.resuming.loading import pinned

_TAG, _LAST = LIGHTNING.tag, "last"


def install(trainer: Any, attachment: Attachment) -> None:
    require(trainer, "lightning", "_checkpoint_connector")
    connector = trainer._checkpoint_connector
    require(connector, "lightning", "_parse_ckpt_path", "resume_start", "_ckpt_path", "_loaded_checkpoint")
    attachment.tracker = tracker = LightningPosition(trainer, attachment)

    def parse_ckpt_path(inner: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Each rank would look for "last" alone, before there is a process group."""
        if ckpt_path == _LAST and trainer.checkpoint_callbacks:
            return _LAST
        return inner(state_fn, ckpt_path, *args, **kwargs)

    def resume_start(inner: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        fitting = trainer.state.fn == "fit"
        if not job.started() or (checkpoint_path and _is_single_file(trainer, checkpoint_path)):
            inner(checkpoint_path, *args, **kwargs)
            return
        request = _last(trainer) if checkpoint_path == _LAST else checkpoint_path and named(checkpoint_path, _TAG)
        request = agree(attachment, request or None)
        if request:
            saving.recover_pending(attachment, [request.path])

        def use(union: DistributedSave, _last: bool) -> bool:
            loads: list[Loaded] = []
            with framework_folder(union, files=False) as path, pinned(path, union, loads.append):
                inner(path, *args, **kwargs)
            connector._ckpt_path = str(union.root)
            if fitting:
                tracker.loaded(union, connector._loaded_checkpoint)
                _regroup(trainer, connector._loaded_checkpoint, loads[0])
            return True

        if not request or not with_whole_save(attachment, request if fitting else request.for_weights(), use):
            if request:
                job.current().say(f"No node has a save in {request.run}, so nothing was loaded.", logging.WARNING)
            inner(None, *args, **kwargs)

    wrap(connector, "_parse_ckpt_path", parse_ckpt_path)
    wrap(connector, "resume_start", resume_start)


def _is_single_file(trainer: Any, path: Any) -> bool:
    return bool(trainer.strategy.load_full_weights and trainer.strategy.zero_stage_3 and path != _LAST)


def _last(trainer: Any) -> ResumeRequest:
    """The folder of the callback that saves "last", else of the first."""
    callbacks = [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)]
    callbacks.sort(key=lambda callback: not getattr(callback, "save_last", False))
    if not callbacks:
        raise UnsupportedError('no callback says where "last" is', advice="Give ckpt_path the checkpoint's path.")
    ending = re.escape(getattr(callbacks[0], "FILE_EXTENSION", ".ckpt"))
    last = re.compile(rf"{re.escape(getattr(callbacks[0], 'CHECKPOINT_NAME_LAST', _LAST))}(-v?\d+)?{ending}")
    return ResumeRequest(Path(os.fspath(callbacks[0].dirpath)), re.compile(f".*{ending}"), _TAG, last=last)


def _regroup(trainer: Any, checkpoint: dict[str, Any], loaded: Loaded) -> None:
    """The schedulers' states, which Lightning is about to restore from the client state."""
    states = checkpoint.get("lr_schedulers", [])
    for index, config in enumerate(trainer.lr_scheduler_configs[: len(states)]):
        states[index] = regrouped(states[index], config.scheduler.state_dict(), loaded.origins)
