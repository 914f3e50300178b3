"""Watching."""

from __future__ import annotations

from typing import Any

from shardwright.training.attachment import Attachment, Options


def start(options: Options) -> None:
    pass


def install(engine: Any, attachment: Attachment) -> None:
    pass
