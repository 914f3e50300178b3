"""The model written by one rank, with no word to the others. Below stage 3 each rank holds all of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from shardwright.storage.sinks import FileSink, writing
from shardwright.training.final_model import publishing
from shardwright.training.final_model.plan import LiveModelPlan, save_adapters, write_config
from shardwright.training.final_model.writing import Elements
from shardwright.transfer.executor import CopyItem, run


def write_alone(plan: LiveModelPlan, out: Path, tokenizer: Any) -> None:
    out = Path(os.path.realpath(out))
    staging = (out if out.is_dir() else out.parent) / publishing.staging_name(out, os.urandom(4).hex())
    try:
        with writing(out):
            staging.mkdir(parents=True)
            write_config(plan, staging)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            for live in plan.lives.values():
                live.gathered = Elements(live.value.detach().reshape(-1), live.dtype, lambda: None)
            run([CopyItem(source, FileSink(staging / name, out / name)) for name, source in plan.files.items()])
            if plan.adapters:
                save_adapters(plan, {live: live.value.detach().cpu() for live in plan.adapters.values()}, staging)
            publishing.publish(staging, out, ())
    finally:
        publishing.discard(staging)
