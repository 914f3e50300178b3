"""Lightning's `Trainer`, with its DeepSpeed strategy."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.wrapping import bind, require, wrap
from shardwright.errors import UsageError
from shardwright.integrations import engine, lightning_resume
from shardwright.runs import rotation
from shardwright.storage import disk
from shardwright.storage.scratch import scratch_name
from shardwright.storage.sinks import writing
from shardwright.training import guards, preemption, saving


def uses_deepspeed(trainer: Any) -> bool:
    return any(kind.__name__ == "DeepSpeedStrategy" for kind in type(trainer.strategy).__mro__)


def probe(trainer: Any) -> None:
    if not uses_deepspeed(trainer):
        advice = "Give it a DeepSpeedStrategy. Shardwright works with nothing else."
        raise UsageError("this Trainer does not use DeepSpeed", advice=advice)
    engine.probe()
    require(trainer.strategy, "lightning", "init_deepspeed", "remove_checkpoint")
    require(_library(trainer).callbacks.ModelCheckpoint, "lightning", "_link_checkpoint")


def _library(trainer: Any) -> Any:
    old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    return import_module("pytorch_lightning" if old else "lightning.pytorch")


def engine_of(trainer: Any) -> Any:
    return engine.first_engine(trainer.strategy.model)


def install(trainer: Any, attachment: Attachment) -> None:
    strategy = trainer.strategy

    def init_deepspeed(inner: Any) -> None:
        inner()
        adopt()
        folders = [Path(callback.dirpath) for callback in _savers(trainer) if callback.dirpath]
        saving.recover_pending(attachment, [root for folder in folders for root in folder.glob("*.ckpt")])

    def adopt() -> None:
        engine.adopt(attachment, strategy.model)
        for callback in _savers(trainer):
            callback._link_checkpoint = _link_later

    def load_checkpoint(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if job.started():
            saving.recover_pending(attachment, [next(iter(bind(inner, args, kwargs).arguments.values()))])
        return inner(*args, **kwargs)

    def remove_checkpoint(inner: Any, filepath: Any) -> None:
        if attachment.disks is None:
            inner(filepath)
        elif attachment.disks.is_leader:
            path = Path(os.path.abspath(filepath))
            guards.after_save(lambda: rotation.rotate_out(path, attachment.framework), path)

    def run(inner: Any, *args: Any, **kwargs: Any) -> Any:
        attachment.wait()
        result = inner(*args, **kwargs)
        attachment.wait()
        return result

    wrap(strategy, "init_deepspeed", init_deepspeed)
    wrap(strategy, "remove_checkpoint", remove_checkpoint)
    lightning_resume.install(trainer, attachment)
    wrap(strategy, "load_checkpoint", load_checkpoint)
    for name in ("fit", "validate", "test", "predict"):
        wrap(trainer, name, run)
    adopt()


def _savers(trainer: Any) -> list[Any]:
    kind = _library(trainer).callbacks.ModelCheckpoint
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def _link_later(trainer: Any, filepath: str, linkpath: str) -> None:
    """`save_last="link"`: on every disk, in one step, and only to a save that is durable."""
    target, link = Path(os.path.abspath(filepath)), Path(os.path.abspath(linkpath))
    attachment = vars(trainer).get("_shardwright")
    disks = attachment and attachment.disks

    def point() -> None:
        draft = scratch_name(link)
        with writing(link):
            draft.symlink_to(os.path.relpath(target, link.parent))
            if link.is_dir() and not link.is_symlink():
                rotation.try_to_delete(link)
            disk.rename(draft, link)
            disk.sync_folder(link.parent)

    if target != link and (disks.is_leader if disks else trainer.is_global_zero):
        guards.after_save(point, link)
    trainer.strategy.barrier()


def save_on_signal(trainer: Any, attachment: Attachment) -> None:
    watcher = preemption.Preemption(attachment)

    def save() -> None:
        """As `last.ckpt`, which `ckpt_path="last"` finds."""
        saver = next(iter(_savers(trainer)), None)
        folder = Path(saver.dirpath) if saver else Path(trainer.default_root_dir, engine.DEFAULT_FOLDER)
        last = Path(saver.last_model_path) if saver and saver.last_model_path else folder / "last.ckpt"
        if watcher.folder:
            trainer.save_checkpoint(watcher.folder)
        elif trainer.strategy.broadcast(last.is_symlink()):  # saving through it would replace an older checkpoint
            target = last.with_name(f"preempted-step={trainer.global_step}.ckpt")
            trainer.save_checkpoint(target)
            _link_later(trainer, str(target), str(last))
        else:
            trainer.save_checkpoint(last)

    def register(inner: Any) -> None:
        inner()
        preemption.listen()  # in place of Lightning's handlers, which stop without a save or make collective calls

    def on_advance_end(inner: Any, *args: Any, **kwargs: Any) -> None:
        inner(*args, **kwargs)
        if not trainer.fit_loop.epoch_loop._should_accumulate():
            watcher.check(save)

    require(trainer, "lightning", "_signal_connector")
    require(trainer.fit_loop.epoch_loop, "lightning", "on_advance_end", "_should_accumulate")
    wrap(trainer._signal_connector, "register_signal_handlers", register)
    wrap(trainer.fit_loop.epoch_loop, "on_advance_end", on_advance_end)
