"""`Trainer.save_model`: at stage 3 with no gather, and below it wherever its own method would lose a part of the model.

The hooks are on the class, so that a subclass's own `save_model` or `_save` runs as it is, and reaches ours through
`super()`. Such an override may use the state dict in any way, so it gets a real one, mapped from the written files.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import trainer as library

from shardwright.backends.deepspeed.facts import GATHER_METHOD
from shardwright.backends.deepspeed.tensors import how_split, schedule_free_mode, why_unsupported
from shardwright.distributed import job
from shardwright.distributed.wrapping import bind, require, wrap, wrapped
from shardwright.errors import ShardwrightError, UnsupportedError
from shardwright.integrations.engine import first_engine
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import LocalPath
from shardwright.text import parse_size
from shardwright.training import saving
from shardwright.training.final_model.alone import write_alone
from shardwright.training.final_model.plan import NOT_FINITE, Request, make_plan, not_finite, to_keep
from shardwright.training.final_model.staging import StagedModel, staged_model

_SHARD_SIZE = parse_size("5GB")


@functools.cache
def install() -> None:
    """Takes effect for each Trainer that is attached."""
    require(library.Trainer, "transformers", "_save")
    wrap(library.Trainer, "save_model", _save_model)
    wrap(library.Trainer, "_save", _save)


def tokenizer_of(trainer: Any) -> Any:
    """What Trainer saves beside the weights."""
    own = getattr(trainer, "processing_class", None)
    return getattr(getattr(trainer, "data_collator", None), "tokenizer", None) if own is None else own


class _Handover:
    """The state dict that Trainer's `_save` is given, and whether it still is what was written."""

    def __init__(self, staged: StagedModel, state: dict[str, Any] | None) -> None:
        self.staged, self.state = staged, state
        self._given = self._marks(state or {})

    def covers(self, folder: str, state: dict[str, Any] | None) -> bool:
        return Path(os.path.realpath(folder)) == self.staged.out and (not state or self._marks(state) == self._given)

    @staticmethod
    def _marks(state: dict[str, Any]) -> dict[str, object]:
        return {name: (id(tensor), getattr(tensor, "_version", None)) for name, tensor in state.items()}


_open: list[_Handover] = []


def _save_model(inner: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    engine = first_engine(trainer.model_wrapped, trainer.deepspeed)
    if "_shardwright" not in vars(trainer) or engine is None or _open:
        return inner(trainer, *args, **kwargs)
    checkpoint, partitioned = saving.saving_now(), engine.zero_optimization_stage() == 3
    resumable = checkpoint and not trainer.args.save_only_model
    if checkpoint and not (engine.zero_gather_16bit_weights_on_model_save() if partitioned else not resumable):
        return inner(trainer, *args, **kwargs)  # the shards hold the model, and no gather is to be spared
    own_save = functools.partial(inner, trainer, *args, **kwargs)
    if reason := why_unsupported(engine):
        if partitioned:
            _warn(f"this model uses {reason}")
        return own_save()
    if not partitioned and not how_split(engine):
        with (
            contextlib.nullcontext()
            if _is_custom(trainer)
            else wrapped(trainer, "_save", functools.partial(_save_alone, trainer, engine))
        ):
            return own_save()
    out = Path(bind(inner, (trainer, *args), kwargs).arguments["output_dir"] or trainer.args.output_dir)
    pushes: list[functools.partial[Any]] = []

    def hold(push: Any, *args: Any, **kwargs: Any) -> None:
        pushes.append(functools.partial(push, *args, **kwargs))

    # A checkpoint's weights keep the names of the model that will load them again.
    request = Request(_SHARD_SIZE, None, "" if resumable else None, bool(checkpoint), _is_custom(trainer), several=True)
    with contextlib.ExitStack() as stack:
        try:
            staged = stack.enter_context(staged_model(engine, out, request, tokenizer_of(trainer)))
        except ShardwrightError as error:
            if not isinstance(error, UnsupportedError) and error.code != NOT_FINITE:
                raise
            _warn(error.cause)
            return own_save()
        stack.enter_context(wrapped(trainer, "push_to_hub", hold))
        job.current().channel().together(lambda: _let_trainer_save(trainer, engine, staged, own_save), f"saving {out}")
    for push in pushes:
        push()
    return None


def _warn(cause: str) -> None:
    job.current().say(f"Trainer saves the model in its own way, because {cause}.", logging.WARNING)


def _is_custom(trainer: Any) -> bool:
    return type(trainer)._save is not library.Trainer._save or "_save" in vars(trainer) or _saves_its_own_way(trainer)


def _save_alone(trainer: Any, engine: Any, inner: Any, *args: Any, **kwargs: Any) -> None:
    """Below stage 3 a script may call `save_model` on one rank only, so nothing here waits for another."""
    request = Request(_SHARD_SIZE, several=True)
    try:
        if schedule_free_mode(engine):
            raise UnsupportedError(
                "its optimizer is schedule-free: after optimizer.eval(), shardwright.save_model writes the average"
            )
        plan = make_plan(engine, request, kept=to_keep(engine, request).names)
        if odd := [name for name, live in plan.lives.items() if live.trained and not live.value.isfinite().all()]:
            raise not_finite(odd)
    except ShardwrightError as error:
        _warn(error.cause)
        plan = None
    if plan is None or not (plan.prefix.replace("_orig_mod.", "") or plan.beside):
        inner(*args, **kwargs)
        return
    folder = bind(inner, args, kwargs).arguments["output_dir"] or trainer.args.output_dir
    write_alone(plan, Path(folder), tokenizer_of(trainer))
    torch.save(trainer.args, os.path.join(folder, library.TRAINING_ARGS_NAME))
    for note in plan.notes:
        job.current().say(note, logging.WARNING)


def _let_trainer_save(trainer: Any, engine: Any, staged: StagedModel, save_model: Any) -> None:
    """Run Trainer's own method, with the answer to its one request for a state dict ready."""
    custom = _is_custom(trainer)
    handover = _Handover(staged, staged.state_dict() if custom and trainer.args.should_save else None)
    answers = [handover.state]

    def answer(gather: Any, *args: Any, **kwargs: Any) -> Any:
        return answers.pop() if answers else gather(*args, **kwargs)

    before = _weights_in(staged.out)
    _open.append(handover)
    try:
        with wrapped(trainer.accelerator, "get_state_dict", answer), wrapped(engine, GATHER_METHOD, answer):
            save_model()
    finally:
        _open.remove(handover)
    if staged.disks.is_leader and custom and _weights_in(staged.out) - before:
        staged.wanted = _has_placeholders(staged)
        if staged.wanted:
            staged.plan.notes.append("It replaces the empty ZeRO-3 placeholders that the Trainer's own _save wrote.")


def _save(inner: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Where the weights and the tokenizer are written already, only the arguments are left."""
    call = bind(inner, (trainer, *args), kwargs).arguments
    folder = call["output_dir"] or trainer.args.output_dir
    if not _open or not _open[-1].covers(folder, call["state_dict"]) or _saves_its_own_way(trainer):
        inner(trainer, *args, **kwargs)
    elif trainer.args.should_save:
        os.makedirs(folder, exist_ok=True)
        torch.save(trainer.args, os.path.join(folder, library.TRAINING_ARGS_NAME))


def _saves_its_own_way(trainer: Any) -> bool:
    model = trainer.model
    overridden = isinstance(model, PreTrainedModel) and not type(model).save_pretrained.__module__.startswith(
        "transformers."
    )
    return overridden or not getattr(trainer.args, "save_safetensors", True)


def _weights_in(folder: Path) -> set[tuple[str, int, int]]:
    found = [path for pattern in ("*model*.safetensors", "*model*.bin") for path in folder.glob(pattern)]
    return {(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in found}


def _has_placeholders(staged: StagedModel) -> bool:
    """Saved without the state dict, a partitioned parameter has no elements."""
    path = LocalPath(staged.out)
    if not weight_files(path) or not all(live.size for live in staged.plan.lives.values()):
        return False
    with contextlib.suppress(ShardwrightError):
        return any(not tensor.numel for tensor in read_weights(path).values())
    return False
