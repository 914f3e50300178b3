"""What a script or its framework recorded of the training at a save: the loss, the loss scale and the samples."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from shardwright.checkpoint.conventions import state_kind
from shardwright.checkpoint.position import UNCOUNTED, recorded_position
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.errors import ShardwrightError
from shardwright.runs.best import lightning_rankings, trainer_state
from shardwright.runs.saves import Save
from shardwright.serialization.inert import dig
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import interpreting, open_torch_file

#: Under which scripts keep it in the state that they save.
_LOSS_KEYS = ("loss", "train_loss", "training_loss", "val_loss", "eval_loss")


def logged(state: dict[str, Any], key: str) -> list[tuple[int, float]]:
    """The steps and values of one figure in a `trainer_state.json`'s log."""
    log = state.get("log_history")
    entries = [(dig(entry, "step"), dig(entry, key)) for entry in log] if isinstance(log, list) else []
    return [(step, float(value)) for step, value in entries if type(step) is int and type(value) in (int, float)]


def recorded_loss(save: Save, header: Header, after: int | None) -> float | None:
    """Trainer's last, if it was logged `after` that step; else a script's; else the one that Lightning monitors."""
    state = trainer_state(save.root)
    if losses := logged(state, "loss") or logged(state, "eval_loss"):
        step, loss = losses[-1]
        return loss if after is None or step > after else None
    values = [header.client_state.get(key) for key in _LOSS_KEYS]
    values += [each.score for each in lightning_rankings(header) if "loss" in (each.monitor or "").lower()]
    return next((number for value in values if (number := _number(value, header)) is not None), None)


def recorded_rate(save: Save) -> float | None:
    """The learning rate in Trainer's log, for a save that has no optimizer to tell."""
    rates = logged(trainer_state(save.root), "learning_rate")
    return rates[-1][1] if rates and math.isfinite(rates[-1][1]) else None


def recorded_loss_scale(save: Save, state: CheckpointState) -> float | None:
    """The optimizer's, or that of torch's GradScaler, which is in a file of its own or in Lightning's state."""
    scalers = [each for each in state.header.client_state.values() if dig(each, "growth_factor")]
    for file in [] if save.root.is_file() else save.root.iterdir():
        if state_kind(file.name) == "scaler":
            with contextlib.suppress(ShardwrightError):
                scalers.append(open_torch_file(file).value)
    scales = [state.optimizer.loss_scale, *(_number(dig(each, "scale"), state.header) for each in scalers)]
    return next((float(scale) for scale in scales if scale and math.isfinite(scale)), None)


def recorded_samples(save: Save, header: Header) -> int | None:
    """As an attached job counted them, or else the engine, or else as the batch implies."""
    with contextlib.suppress(ShardwrightError):
        if position := recorded_position(save.manifest, save.folder):
            return position.samples
    if save.manifest and UNCOUNTED in save.manifest.recorded:
        return None
    batch = header.batch_settings[0]
    return header.step * batch if header.samples is None and batch and header.step is not None else header.samples


def _number(value: Any, header: Header) -> float | None:
    with contextlib.suppress(ShardwrightError), interpreting(header.file):
        number = as_number(value)
        return None if number is None else float(number)
    return None
