"""A DeepSpeed engine, bare or inside a framework."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwright import monitor
from shardwright.backends.deepspeed.engine import DeepSpeedEngine
from shardwright.backends.deepspeed.facts import trains
from shardwright.backends.deepspeed.saving import can_save, probe_saving
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import wrap
from shardwright.training import resuming, saving
from shardwright.training.final_model import recording
from shardwright.training.preemption import Preemption

#: Where a signal's save goes when the script has named no folder at all.
DEFAULT_FOLDER = Path("checkpoints")


def probe(engine: Any = DeepSpeedEngine) -> None:
    probe_saving(engine)


def engine_of(engine: Any) -> Any:
    return engine


def first_engine(*candidates: Any) -> Any:
    """One that trains comes ahead of a teacher or a reward model."""
    engines = [candidate for candidate in candidates if isinstance(candidate, DeepSpeedEngine)]
    return next(filter(trains, engines), engines[0] if engines else None)


def install(engine: Any, attachment: Attachment) -> None:
    """Hook an engine. Each layer wraps the one before, so the watchdog sees a call first."""
    engine._shardwright, attachment.engine = attachment, first_engine(engine, attachment.engine)
    main_channel(attachment)  # which joins the other ranks
    if can_save(engine):
        recording.install(engine, attachment)
        saving.install(engine, attachment)
        resuming.install(engine, attachment)
    saving.recover_before_loads(engine, attachment)
    monitor.install(engine, attachment)
    saving.prepare_early(engine, attachment, recording.warm_up)
    for hook in attachment.on_engine:
        hook(engine)


def adopt(attachment: Attachment, *candidates: Any) -> None:
    """Hook those of a framework's objects that are engines, and not hooked yet."""
    for candidate in candidates:
        if isinstance(candidate, DeepSpeedEngine):
            if "_shardwright" not in vars(candidate):
                probe(candidate)
                install(candidate, attachment)
            attachment.engine = attachment.engine or candidate


def for_each_engine(attachment: Attachment, hook: Callable[[Any], None]) -> None:
    """Call `hook` with the engine that exists, and with those to come."""
    attachment.on_engine.append(hook)
    if attachment.engine is not None:
        hook(attachment.engine)


def before_training(engine: Any, check: Callable[[], None]) -> None:
    """Call `check` ahead of each forward pass that trains. By then the script has finished with the last step."""

    def around(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if pipeline or (engine.module.training and torch.is_grad_enabled()):
            check()
        return inner(*args, **kwargs)

    pipeline = hasattr(type(engine), "train_batch")
    if trains(engine):  # a teacher may be left in training mode
        wrap(engine, "train_batch" if pipeline else "forward", around)


def save_on_signal(engine: Any, attachment: Attachment) -> None:
    if not trains(engine):
        return
    preemption = Preemption(attachment)

    def save() -> None:
        used = attachment.last_used[0] if attachment.last_used else DEFAULT_FOLDER
        engine.save_checkpoint(str(preemption.folder or used))

    before_training(engine, lambda: preemption.check(save))
