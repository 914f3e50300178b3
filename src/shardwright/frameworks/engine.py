"""A DeepSpeed engine, bare or inside a framework."""

from __future__ import annotations

from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine

from shardwright.training import job, resuming, saving, watching
from shardwright.training.attachment import Attachment


def probe(engine: Any = DeepSpeedEngine) -> None:
    saving.probe(engine)


def engine_of(engine: Any) -> Any:
    return engine


def first_engine(*candidates: Any) -> Any:
    return next((candidate for candidate in candidates if isinstance(candidate, DeepSpeedEngine)), None)


def install(engine: Any, attachment: Attachment) -> None:
    """Hook an engine, once. Each layer wraps the one before, so the watchdog sees a call first."""
    attachment.engine = engine
    if vars(engine).get("_shardwright_hooked"):
        return
    engine._shardwright, engine._shardwright_hooked = attachment, True
    job.current().channel("main", attachment.options.timeout)
    saving.install(engine, attachment)
    resuming.install(engine, attachment)
    watching.install(engine, attachment)


def adopt(attachment: Attachment, *candidates: Any) -> None:
    """Hook those of `candidates` that are engines."""
    for candidate in candidates:
        if isinstance(candidate, DeepSpeedEngine):
            install(candidate, attachment)
