"""An `Accelerator`."""

from __future__ import annotations

from typing import Any

from shardwright.frameworks import accelerate_resume, engine
from shardwright.training.attachment import Attachment
from shardwright.training.wrapping import require, wrap


def probe(accelerator: Any) -> None:
    engine.probe()
    require(accelerator, "accelerate", "_models", "_prepare_deepspeed")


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
    follow_engines(accelerator, attachment)
    accelerate_resume.install(accelerator, attachment)
