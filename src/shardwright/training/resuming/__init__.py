"""Resuming: all ranks agree on one whole save, and each reads its own share of it from wherever that is."""

from __future__ import annotations

from functools import partial
from typing import Any

from shardwright.training.attachment import Attachment
from shardwright.training.cluster.copies import Copies
from shardwright.training.resuming import live
from shardwright.training.resuming.loading import load_checkpoint
from shardwright.training.wrapping import wrap


def install(engine: Any, attachment: Attachment) -> None:
    live.probe(engine)
    Copies.install(attachment)
    wrap(engine, "load_checkpoint", partial(load_checkpoint, engine, attachment))
