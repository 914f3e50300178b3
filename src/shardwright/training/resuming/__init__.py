"""Resuming: all ranks agree on one whole save, and each reads its own share of it from wherever that is."""

from __future__ import annotations

from functools import partial
from typing import Any

from shardwright.backends.deepspeed.engine import probe_loading
from shardwright.cluster.replication import Replicator
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import wrap
from shardwright.training.resuming.loading import load_checkpoint


def install(engine: Any, attachment: Attachment) -> None:
    probe_loading(engine)
    Replicator.install(attachment)
    wrap(engine, "load_checkpoint", partial(load_checkpoint, engine, attachment))
