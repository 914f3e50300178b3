"""The Hugging Face `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import trainer as library

from shardwright import monitor
from shardwright.checkpoint.conventions import TRAINER
from shardwright.distributed import job, pending
from shardwright.distributed.attachment import Attachment, main_channel, wait_together
from shardwright.distributed.wrapping import bind, require, wrap, wrapped
from shardwright.errors import UsageError
from shardwright.integrations import accelerate, engine, trainer_model, trainer_resume
from shardwright.runs import commit, rotation
from shardwright.training import saving
from shardwright.training.preemption import Preemption
from shardwright.training.saving.transaction import SaveTransaction

#: Each takes the checkpoint's folder first.
_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def uses_deepspeed(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled)


def probe(trainer: Any) -> None:
    if not uses_deepspeed(trainer):
        advice = "Give TrainingArguments a deepspeed config. Shardwright works with nothing else."
        raise UsageError("this Trainer does not use DeepSpeed", advice=advice)
    accelerate.probe(trainer.accelerator)
    private = ("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint", "_maybe_log_save_evaluate")
    require(
        library.Trainer,
        "transformers",
        *private,
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_load_best_model",
    )
    if not _rotates_itself():  # 5.x made it a function
        require(library, "transformers", "rotate_checkpoints")


def engine_of(trainer: Any) -> Any:
    return engine.first_engine(trainer.model_wrapped, trainer.deepspeed)


def install(trainer: Any, attachment: Attachment) -> None:
    def train(inner: Any, *args: Any, **kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get(trainer_resume.KEYWORD)

        def resume_from(checkpoint: bool | None) -> Any:
            return (
                inner(checkpoint, *args[1:], **kwargs)
                if args
                else inner(**kwargs | {trainer_resume.KEYWORD: checkpoint})
            )

        if job.started() and _meets_torn_save(trainer, attachment, named):
            result = _resume_or_start(trainer, resume_from)
        else:
            result = inner(*args, **kwargs)
        attachment.wait()
        _keep_only_the_best(trainer, attachment)
        return result

    def after_saves(inner: Any, *args: Any, **kwargs: Any) -> Any:
        attachment.wait()
        return inner(*args, **kwargs)

    def after_step(inner: Any, *args: Any, **kwargs: Any) -> None:
        inner(*args, **kwargs)
        if trainer.control.should_training_stop:  # next it lists and deletes checkpoints, and calls `on_train_end`
            pending.wait()

    def follow(inner: Any) -> None:  # a hyperparameter search makes an Accelerator for each trial
        inner()
        accelerate.follow_engines(trainer.accelerator, attachment)

    _hook_class()
    trainer_resume.install(trainer, attachment)
    wrap(trainer, "train", train)
    wrap(trainer, "_maybe_log_save_evaluate", after_step)
    wrap(trainer, "push_to_hub", after_saves)
    wrap(trainer, "_load_best_model", after_saves)
    wrap(trainer, "create_accelerator_and_postprocess", follow)
    accelerate.follow_engines(trainer.accelerator, attachment)
    trainer_model.install()


def _meets_torn_save(trainer: Any, attachment: Attachment, named: Any) -> bool:
    """Collective: whether the script asks to resume because it found a `checkpoint-N` that a kill left unfinished."""
    run = Path(trainer.args.output_dir)
    wait_together(attachment)
    given = [Path(named)] if named and isinstance(named, str | os.PathLike) else []
    folders = sorted(run.glob("checkpoint-*")) if named is True else given
    saving.recover_pending(attachment, folders)

    def is_torn(path: Path) -> bool:
        ours = path.resolve().parent == run.resolve() and TRAINER.number_of(path.name) is not None
        return ours and (commit.is_torn(path) or not any(path.iterdir()))

    def look() -> list[bool]:
        torn = [is_torn(path) for path in folders if path.is_dir()]
        return [True for each in torn if each] if named is True else torn

    def judge(looks: list[list[bool]]) -> bool:
        return any(looks) and all(map(all, looks))

    return main_channel(attachment).decide(look, judge, "looking for an unfinished save")


def _resume_or_start(trainer: Any, resume_from: Callable[[bool | None], Any]) -> Any:
    say, run, step = job.current().say, trainer.args.output_dir, trainer.state.global_step
    say(f"A save in {run} was never finished, so the job resumes from the newest whole one.", logging.WARNING)
    try:
        return resume_from(True)
    except UsageError as error:
        if error.code != "not-found" or trainer.state.global_step != step:
            raise
    say(f"No save in {run} was ever finished, so the job starts from the beginning.", logging.WARNING)
    return resume_from(None)


@functools.cache
def _hook_class() -> None:
    """On the class, so that a subclass finds the save committed when its call to `super()` returns."""
    wrap(library.Trainer, "_save_checkpoint", _save_checkpoint)


def _save_checkpoint(inner: Any, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
    attachment = vars(trainer).get("_shardwright")
    if attachment is None or engine_of(trainer) is None:
        inner(trainer, model, trial, *args, **kwargs)
        return
    root = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    with monitor.collective("Trainer._save_checkpoint", "saving"), saving.saving(attachment, root, "visible") as save:
        held = save.together(lambda: _own_files(trainer, save, lambda: inner(trainer, model, trial, *args, **kwargs)))
        if "save" in held:
            held["save"]()
        save.rotate = _rotation(trainer, save.root)
    if "push" in held:
        attachment.wait()
        held["push"]()


def _own_files(trainer: Any, save: SaveTransaction, checkpoint: Callable[[], None]) -> dict[str, Callable[[], object]]:
    """Let Trainer write its own files, and hold back the rest of what it does for a checkpoint.

    At stage 3 it asks for the engine's save twice. Only the last call is kept, which has the right arguments for PEFT.
    """
    held: dict[str, Callable[[], object]] = {}
    errors: list[Exception] = []

    def fail_later(inner: Any, *args: Any, **kwargs: Any) -> None:
        """A barrier follows, in which the other ranks would wait for one that had failed."""
        try:
            inner(*args, **kwargs)
        except Exception as error:
            errors.append(error)

    def hold(name: str, inner: Any, *args: Any, **kwargs: Any) -> None:
        held[name] = functools.partial(inner, *args, **kwargs)

    def hold_save(inner: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(inner, args, kwargs).arguments
        if not save.covers(call["save_dir"]) or call["tag"] is not None:
            return inner(*args, **kwargs)
        hold("save", inner, *args, **kwargs)
        return True

    def redirect(inner: Any, *args: Any, **kwargs: Any) -> Any:
        """The folder holds an earlier save, which must stay whole."""
        call = bind(inner, args, kwargs)
        name, path = next(iter(call.arguments.items()))
        full = Path(os.path.abspath(path if isinstance(path, str) else os.sep))
        if full.is_relative_to(save.root) and not full.is_relative_to(save.folder):
            call.arguments[name] = str(save.folder / full.relative_to(save.root))
        return inner(*call.args, **call.kwargs)

    rotator = (trainer, "_rotate_checkpoints") if _rotates_itself() else (library, "rotate_checkpoints")
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(engine_of(trainer), "save_checkpoint", hold_save))
        stack.enter_context(wrapped(trainer, "_push_from_checkpoint", functools.partial(hold, "push")))
        stack.enter_context(wrapped(*rotator, functools.partial(hold, "rotate")))
        if save.folder != save.root:
            writers = [(trainer, name) for name in _WRITERS if hasattr(trainer, name)]
            for owner, name in [*writers, (trainer.state, "save_to_json")]:
                stack.enter_context(wrapped(owner, name, redirect))
        stack.enter_context(wrapped(trainer, "save_model", fail_later))
        library.logger.addFilter(_is_true)
        stack.callback(library.logger.removeFilter, _is_true)
        checkpoint()
    if errors:
        raise errors[0]
    return held


def _is_true(record: logging.LogRecord) -> bool:
    """At stage 3 Trainer warns of the second save, which is not made."""
    return "Saving the full checkpoint instead" not in str(record.msg)


def _rotates_itself() -> bool:
    return hasattr(library.Trainer, "_rotate_checkpoints")


def _rotation(trainer: Any, root: Path) -> Callable[[], None] | None:
    if _rotates_itself() and type(trainer)._rotate_checkpoints is not library.Trainer._rotate_checkpoints:
        return functools.partial(type(trainer)._rotate_checkpoints, trainer, use_mtime=True, output_dir=root.parent)
    keep, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
    if not keep or keep < 0:
        return None
    protected = [root, Path(os.path.abspath(best))] if best else [root]
    return functools.partial(rotation.rotate, root.parent, TRAINER, keep, protected)


def _keep_only_the_best(trainer: Any, attachment: Attachment) -> None:
    """What Trainer has just done on rank 0's disk, for the other disks."""
    best, disks = trainer.state.best_model_checkpoint, attachment.disks
    elsewhere = disks is not None and disks.is_leader and disks.rank != 0
    if elsewhere and best and trainer.args.save_total_limit == 1 and os.path.isdir(best):
        rotation.rotate(Path(best).parent, TRAINER, 1, [Path(best)])


def save_on_signal(trainer: Any, attachment: Attachment) -> None:
    preemption = Preemption(attachment)
    if preemption.folder:
        raise UsageError("a Trainer saves in its output_dir", advice="Give save_on_signal=True, with no path.")

    def after_step(inner: Any, *args: Any, **kwargs: Any) -> None:
        call = bind(inner, args, kwargs).arguments
        inner(*args, **kwargs)

        def save() -> None:
            trainer._save_checkpoint(trainer.model_wrapped, call.get("trial"))
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

        preemption.check(save)

    wrap(trainer, "_maybe_log_save_evaluate", after_step)
