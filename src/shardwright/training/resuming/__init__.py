"""Resuming."""

from __future__ import annotations

from typing import Any

from shardwright.training.attachment import Attachment


def install(engine: Any, attachment: Attachment) -> None:
    pass
