"""Resuming: all ranks agree on one whole save, and each reads its own share of it from wherever that is."""

from __future__ import annotations

from functools import partial
from typing import Any

from shardwright.backends.deepspeed.engine import probe_loading
from shardwright.checkpoint import position
from shardwright.cluster.replication import Replicator
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import wrap
from shardwright.training.resuming.counting import SampleCounter
from shardwright.training.resuming.loading import load_checkpoint


def install(engine: Any, attachment: Attachment) -> None:
    probe_loading(engine)
    Replicator.install(attachment)
    tracker = attachment.tracker = attachment.tracker or SampleCounter(attachment)

    def record(saved: Any) -> dict[str, Any] | None:
        found = tracker.record() if saved is attachment.engine else None
        return found.encode() if found else None

    attachment.recorders[position.TOPIC] = record
    wrap(engine, "load_checkpoint", partial(load_checkpoint, engine, attachment))
