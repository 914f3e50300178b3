"""An `Accelerator`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import data_loader

from shardwright.checkpoint.conventions import ACCELERATE, ACCELERATE_RUN
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import bind, require, wrap
from shardwright.errors import UsageError
from shardwright.integrations import accelerate_resume, engine
from shardwright.runs import commit, rotation
from shardwright.training import saving
from shardwright.training.preemption import Preemption


def uses_deepspeed(accelerator: Any) -> bool:
    return getattr(accelerator.state, "deepspeed_plugin", None) is not None


def probe(accelerator: Any) -> None:
    if not uses_deepspeed(accelerator):
        advice = "Give it a DeepSpeed plugin or config. Shardwright works with nothing else."
        raise UsageError("this Accelerator does not use DeepSpeed", advice=advice)
    engine.probe()
    require(accelerator, "accelerate", "_models", "_prepare_deepspeed", "_do_sync", "project_configuration")


def engine_of(accelerator: Any) -> Any:
    return engine.first_engine(*accelerator._models)


def follow_engines(accelerator: Any, attachment: Attachment) -> None:
    """Hook the engines that it has built and those that it will."""

    def prepare(inner: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = inner(*args, **kwargs)
        engine.adopt(attachment, *accelerator._models)
        return prepared

    wrap(accelerator, "_prepare_deepspeed", prepare)
    engine.adopt(attachment, *accelerator._models)


def install(accelerator: Any, attachment: Attachment) -> None:
    def save_state(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if attachment.engine is None:
            return inner(*args, **kwargs)
        call, project = bind(inner, args, kwargs), accelerator.project_configuration
        automatic, keep = project.automatic_checkpoint_naming, project.total_limit
        root = _next_name(accelerator, attachment) if automatic else call.arguments["output_dir"]
        if not root:
            raise UsageError("save_state has no folder", advice="Give one, or use automatic_checkpoint_naming.")
        with saving.saving(attachment, root, "hidden") as save, _naming_by_hand(project):
            call.arguments["output_dir"] = str(save.folder)
            save.together(lambda: inner(*call.args, **call.kwargs))
            if automatic and keep is not None:
                new = save.root
                save.rotate = lambda: rotation.rotate(new.parent, ACCELERATE, keep, [new])
        return Path(root)

    def load_state(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if attachment.engine is None:
            return inner(*args, **kwargs)
        root = bind(inner, args, kwargs).arguments["input_dir"]
        saving.recover_pending(attachment, [root] if root else [])
        result = inner(*args, **kwargs)
        attachment.last_used = (Path(root), attachment.engine.global_steps) if root else None
        return result

    def end_training(inner: Any) -> None:
        attachment.wait()
        inner()

    wrap(accelerator, "save_state", save_state)
    accelerate_resume.install(accelerator, attachment)
    wrap(accelerator, "load_state", load_state)
    wrap(accelerator, "end_training", end_training)
    follow_engines(accelerator, attachment)


def _next_name(accelerator: Any, attachment: Attachment) -> Path:
    """Accelerate's automatic name. Its own code would first delete old checkpoints, to make room."""
    root = Path(accelerator.project_dir, ACCELERATE_RUN, f"checkpoint_{accelerator.save_iteration}")

    def judge(taken: list[bool]) -> None:
        if all(taken):  # where some disks lack it, a crash cut its commit short
            advice = "Set project_configuration.iteration past it, or move it away."
            raise UsageError("already exists", file=root, advice=advice)

    def look() -> bool:
        attachment.wait()
        return os.path.lexists(root) and not commit.is_torn(root)

    main_channel(attachment).decide(look, judge, f"saving {root}")
    return root


@contextlib.contextmanager
def _naming_by_hand(project: Any) -> Iterator[None]:
    automatic, project.automatic_checkpoint_naming = project.automatic_checkpoint_naming, False
    try:
        yield
    finally:
        project.automatic_checkpoint_naming = automatic


def save_on_signal(accelerator: Any, attachment: Attachment) -> None:
    """Look for a signal where the loop next asks for data, or failing that, where it starts its next step."""
    preemption = Preemption(attachment)

    def save() -> None:
        if preemption.folder:
            with _naming_by_hand(accelerator.project_configuration):
                accelerator.save_state(str(preemption.folder))
        else:
            accelerator.save_state(str(_like_the_last(accelerator, attachment)))

    def do_sync(inner: Any, *args: Any, **kwargs: Any) -> Any:
        preemption.check(save)
        return inner(*args, **kwargs)

    def batches(inner: Any, loader: Any) -> Iterator[Any]:
        for batch in inner(loader):
            before = attachment.engine and attachment.engine.global_steps
            yield batch
            if attachment.engine and attachment.engine.global_steps != before:
                preemption.check(save)

    for loader in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        wrap(loader, "__iter__", batches)
    wrap(accelerator, "_do_sync", do_sync)
    engine.for_each_engine(attachment, lambda built: engine.before_training(built, lambda: preemption.check(save)))


def _like_the_last(accelerator: Any, attachment: Attachment) -> Path:
    """A name where the script will look: its last one with the new step in it, else `step_N` beside that."""
    step = attachment.engine.global_steps
    if attachment.last_used is None:
        return Path(accelerator.project_dir or engine.DEFAULT_FOLDER, f"step_{step}")
    path, then = attachment.last_used
    match = re.fullmatch(rf"(.*(?:step|checkpoint|ckpt|iter)\D*)(0*{then})(\D*)", path.name, re.IGNORECASE)
    return path.parent / (f"{match[1]}{step:0{len(match[2])}}{match[3]}" if match else f"step_{step}")
