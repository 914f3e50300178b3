"""The Hugging Face `Trainer`."""

from __future__ import annotations

from typing import Any

from shardwright.frameworks import accelerate, engine, trainer_resume
from shardwright.training.attachment import Attachment


def probe(trainer: Any) -> None:
    accelerate.probe(trainer.accelerator)


def engine_of(trainer: Any) -> Any:
    return engine.first_engine(trainer.model_wrapped, trainer.deepspeed)


def install(trainer: Any, attachment: Attachment) -> None:
    accelerate.follow_engines(trainer.accelerator, attachment)
    trainer_resume.install(trainer, attachment)
