"""Durable saves, directly or in the background."""

from __future__ import annotations

from typing import Any

from shardwright.training.attachment import Attachment
from shardwright.training.wrapping import require


def probe(engine: Any) -> None:
    require(engine, "deepspeed", "save_checkpoint", "load_checkpoint")


def install(engine: Any, attachment: Attachment) -> None:
    pass
