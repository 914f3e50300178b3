"""`attach` and its companions: the whole interface inside a training job."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from shardwright import monitor
from shardwright.checkpoint.conventions import FRAMEWORKS
from shardwright.distributed import pending
from shardwright.distributed.attachment import Attachment, Options
from shardwright.distributed.job import DEFAULT_TIMEOUT
from shardwright.errors import UsageError
from shardwright.training import final_model, guards, leftovers

__all__ = ["Attachment", "attach", "save_model", "wait"]

#: Each adapter's name, and the classes that it takes. A class can only have instances once its module is imported.
CLASSES = (
    ("engine", "deepspeed.runtime.engine", "DeepSpeedEngine"),
    ("trainer", "transformers.trainer", "Trainer"),
    ("accelerate", "accelerate.accelerator", "Accelerator"),
    ("lightning", "lightning.pytorch.trainer.trainer", "Trainer"),
    ("lightning", "pytorch_lightning.trainer.trainer", "Trainer"),
)

_attachments: weakref.WeakSet[Attachment] = weakref.WeakSet()


def attach(
    x: Any,
    *,
    background: bool = False,
    after_save: Callable[[Path], object] | None = None,
    save_on_signal: bool | str | os.PathLike[str] = False,
    fresh_state: bool = False,
    replicas: int = 1,
    mirror: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    log_each_rank: bool = False,
    hang_report: float = 20.0,
    timeout: float = DEFAULT_TIMEOUT,
    total_steps: int | None = None,
    restart_epoch: bool = False,
) -> Attachment:
    """Make a job's own saves durable and its resumes agreed and elastic. Call it on every rank.

    A second call returns the same attachment, with the options that it gives added.

    Args:
        x: A DeepSpeed engine, a Hugging Face `Trainer`, an `Accelerator` or a Lightning `Trainer`, before or after it
            has built its engine.
        background: Copy and write a save while training goes on. Code that uses its state or its files waits.
        after_save: Called on every rank with a checkpoint's path once it is durable, by the thread that wrote it.
        save_on_signal: On SIGTERM or SIGUSR1, save at the end of the step and exit. A path says where.
        fresh_state: On resume, give new optimizer state to parameters for which none was saved.
        replicas: On how many nodes' disks to keep each file.
        mirror: A URL to which each save is uploaded, and from which a job with empty disks resumes.
        log_dir: Where to write each node's log and heartbeats.
        log_each_rank: Write a log for each rank too.
        hang_report: Seconds after which ranks that wait for others say so.
        timeout: Seconds after which they fail. Unless it is given, a process group's longer timeout holds.
        total_steps: How many steps the job will take, for the time left, where the framework does not know.
        restart_epoch: On resume, start the epoch again if the place in the data cannot be kept, instead of refusing.
    """
    options = Options(
        background, after_save, save_on_signal, fresh_state, replicas, mirror, log_dir, log_each_rank, hang_report,
        timeout, total_steps, restart_epoch,
    )  # fmt: skip
    return attach_with(x, options)


def attach_with(x: Any, options: Options) -> Attachment:
    framework = _framework_of(x)
    adapter = import_module(f"shardwright.integrations.{framework}")
    attachment: Attachment | None = vars(x).get("_shardwright")
    listening = attachment is not None and attachment.options.save_on_signal
    if attachment is None:
        adapter.probe(x)
        monitor.start(options)
        attachment = x._shardwright = Attachment(options, FRAMEWORKS[framework])
        attachment.target = x
        _attachments.add(attachment)
        guards.guard_exit(wait)
        leftovers.hide()
        attachment.on_commit.append(leftovers.stop_once_gone)
        adapter.install(x, attachment)
        monitor.guard(attachment)
    else:
        attachment.options = attachment.options.updated(options)
        monitor.start(attachment.options)
    if options.save_on_signal and not listening:
        import_module(f"shardwright.integrations.{attachment.framework.key}").save_on_signal(
            attachment.target, attachment
        )
    return attachment


def wait() -> None:
    """Return once this process's saves are durable, or raise the error that stopped one. Any rank may call it."""
    pending.wait()
    for attachment in list(_attachments):
        attachment.wait()


def save_model(
    x: Any,
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    strip_prefix: str | None = None,
    max_shard_size: int | str = "5GB",
    allow_nonfinite: bool = False,
) -> Path:
    """Write the model as a folder that `from_pretrained` loads, with no rank holding all of it. Call it on every rank.

    `x` is anything that `attach` takes, attached or not.
    """
    framework = _framework_of(x)
    engine = import_module(f"shardwright.integrations.{framework}").engine_of(x)
    if engine is None:
        advice = "Call save_model after training, or after Accelerator.prepare."
        raise UsageError(f"this {type(x).__name__} has no DeepSpeed engine", advice=advice)
    tokenizer = (
        import_module("shardwright.integrations.trainer_model").tokenizer_of(x) if framework == "trainer" else None
    )
    return final_model.write_model(
        engine,
        out,
        dtype=dtype,
        strip_prefix=strip_prefix,
        max_shard_size=max_shard_size,
        allow_nonfinite=allow_nonfinite,
        tokenizer=tokenizer,
    )


def _framework_of(x: Any) -> str:
    for framework, module, name in CLASSES:
        if isinstance(x, getattr(sys.modules.get(module), name, ())):
            return framework
    advice = "Give a DeepSpeed engine, a transformers Trainer, an Accelerator or a Lightning Trainer."
    raise UsageError(f"cannot attach to a {type(x).__name__}", advice=advice)
