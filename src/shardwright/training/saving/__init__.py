"""Durable saves, directly or in the background."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from shardwright.backends.deepspeed.facts import has_loaded, trains
from shardwright.backends.deepspeed.resting import after_steps, before_steps, has_stepped
from shardwright.backends.deepspeed.saving import sets_tag_validation
from shardwright.backends.deepspeed.stock_errors import stock_classes
from shardwright.checkpoint.conventions import LIGHTNING
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, main_channel, wait_together
from shardwright.distributed.wrapping import bind, wrap
from shardwright.errors import ShardwrightError, UsageError
from shardwright.runs.candidates import is_plain_tag
from shardwright.training import interception
from shardwright.training.saving import holds, taking
from shardwright.training.saving.committing import recover
from shardwright.training.saving.transaction import open_save, saving, saving_now

__all__ = ["install", "prepare_early", "recover_before_loads", "recover_pending", "saving", "saving_now"]


def install(engine: Any, attachment: Attachment) -> None:
    """Make the engine's `save_checkpoint` durable."""

    @stock_classes()
    def save_checkpoint(inner: Any, *args: Any, **kwargs: Any) -> bool:
        call = bind(inner, args, kwargs)
        root, tag, save_latest = (call.arguments[name] for name in ("save_dir", "tag", "save_latest"))
        if not root:
            raise UsageError(f"save_dir is {root!r}", advice="Give a folder.")
        if tag is not None and os.path.isabs(str(tag)):  # DeepSpeed only joins the two
            tag = os.path.relpath(str(tag), root)

        def write(folder: str, tag: str) -> None:
            call.arguments.update(save_dir=folder, tag=tag, save_latest=False)
            inner(*call.args, **call.kwargs)

        if save := open_save(root):
            save.add(engine, tag, save_latest, write)
        elif _leads_outside(attachment, tag) or (sets_tag_validation(engine) and _tags_differ(attachment, tag)):
            return bool(inner(*args, **kwargs))
        else:
            one_save_each = attachment.framework is LIGHTNING and tag == LIGHTNING.tag
            with saving(attachment, root, "hidden" if one_save_each else "run") as save:
                save.add(engine, tag, save_latest, write)
        return True

    if has_loaded(engine):
        attachment.loaded_step = engine.global_steps
    wrap(engine, "save_checkpoint", save_checkpoint)
    before_steps(engine, holds.settle)
    if holds.settle not in attachment.on_wait:
        attachment.on_wait.append(holds.settle)


def prepare_early(engine: Any, attachment: Attachment, warm_up: Callable[[Any], None]) -> None:
    """Collective. Take the memory for background saves after the first step, which shows what they need.

    `warm_up` is called with the engine then, for other work that the first save would have to do.
    """
    if not trains(engine):
        return
    ranks_on_node = job.current().ranks_on_node(main_channel(attachment))
    done = False

    def allocate() -> None:
        nonlocal done
        if not done and attachment.options.background and has_stepped(engine):
            done = True
            warm_up(engine)
            interception.warm_up()
            taking.prepare(engine, ranks_on_node)

    allocate()
    after_steps(engine, allocate)


def _leads_outside(attachment: Attachment, tag: object) -> bool:
    """Such a tag, as "" or "../best", has no folder of its own below `latest` that a commit could replace."""
    if tag is None or is_plain_tag(PurePosixPath(str(tag)).as_posix()):
        return False
    wait_together(attachment)
    job.current().say(
        f"The tag {tag!r} is no folder inside save_dir, so DeepSpeed saves by itself, with no commit.", logging.WARNING
    )
    return True


def _tags_differ(attachment: Attachment, tag: object) -> bool:
    """Then there is no one checkpoint to commit. DeepSpeed writes or refuses it, as its config says."""
    wait_together(attachment)
    differ = main_channel(attachment).decide(lambda: str(tag), lambda tags: len(set(tags)) > 1, "comparing the tags")
    if differ:
        job.current().say(
            "The ranks give different tags, so DeepSpeed saves by itself, with no commit.", logging.WARNING
        )
    return differ


def recover_pending(attachment: Attachment, roots: Iterable[str | os.PathLike[str]]) -> None:
    """Before a load, on every rank: finish this job's pending save, and commits into `roots` that a crash cut short."""
    wait_together(attachment)
    try:
        recover([Path(os.path.expanduser(root)) for root in roots], main_channel(attachment))
    except ShardwrightError as error:
        if error.code in ("ranks-lost", "ranks-late"):
            raise
        job.current().say(f"An interrupted save cannot be finished, and is left out: {error.summary}", logging.WARNING)


def recover_before_loads(engine: Any, attachment: Attachment) -> None:
    """Have the engine's `load_checkpoint` call `recover_pending` first."""

    def load_checkpoint(inner: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(inner, args, kwargs).arguments
        recover_pending(attachment, [call["load_dir"]])
        loaded = inner(*args, **kwargs)
        # A folder that only gave the starting weights is another run's, and no place for a signal's save.
        if engine is attachment.engine and call["load_optimizer_states"] and not call["load_module_only"]:
            attachment.last_used = Path(call["load_dir"]), engine.global_steps
            attachment.saved_step = engine.global_steps
        return loaded

    wrap(engine, "load_checkpoint", load_checkpoint)
