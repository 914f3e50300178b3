"""Lightning's `Trainer`, with its DeepSpeed strategy."""

from __future__ import annotations

from typing import Any

from shardwright.frameworks import engine, lightning_resume
from shardwright.training.attachment import Attachment
from shardwright.training.wrapping import wrap


def probe(trainer: Any) -> None:
    engine.probe()


def engine_of(trainer: Any) -> Any:
    return engine.first_engine(trainer.strategy.model)


def install(trainer: Any, attachment: Attachment) -> None:
    def init_deepspeed(inner: Any) -> None:
        inner()
        engine.adopt(attachment, trainer.strategy.model)

    wrap(trainer.strategy, "init_deepspeed", init_deepspeed)
    engine.adopt(attachment, trainer.strategy.model)
    lightning_resume.install(trainer, attachment)
