"""A save from another format, as if a ZeRO-3 job had written it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeVar

from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.conventions import TRAINER, Framework
from shardwright.checkpoint.state import CheckpointState, OptimizerState, Partitioning, Weights
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.model_file import ENGINE_KEYS, ModelFile
from shardwright.serialization.inert import ordered_dict
from shardwright.serialization.pickled_tensors import as_number, pickled_shape, pickled_tensor
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16, FP16, FP32, Shape, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Slice, Zeros

#: Readers go by the release in the files. This is one whose layout the writer follows.
_RELEASE = "0.20.3"
_START_AT_ZERO = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
_WINDOW = 8 << 20

T = TypeVar("T")


class _Described(ModelFile):
    """A model file that is on no disk."""

    def __init__(self, path: StoragePath, state: dict[str, Any]) -> None:
        self.path, self.state, self.module, self.version = path, state, state["module"].entries, _RELEASE
        self.world_size, self.step = state["dp_world_size"], state["global_steps"]


def adopted(source: CheckpointState, framework: Framework) -> CheckpointState:
    """The same state, with the `native` view that the writer works from."""
    require_recuttable(source)
    _require_one_count(source)
    header, notes = source.header, list(source.optimizer.notes)
    old, weights = _without_idle(source.optimizer, _sorted(source.weights, notes), framework, notes)
    masters = {name: cast(tensor, FP32) for name, tensor in old.masters.items()}
    state = {name: {key: cast(tensor, FP32) for key, tensor in each.items()} for name, each in old.state.items()}
    optimizer = ZeroOptimizerState(masters, state, old.groups, notes=notes)
    precision = {BF16: "bf16", FP16: "fp16"}.get(header.precision or FP32)
    frozen = {name: pickled_shape(weights.tensors[name].shape) for name in weights.frozen}
    saved: dict[str, Any] = {
        **{key: value for key, value in header.client_state.items() if key not in ENGINE_KEYS},
        "module": ordered_dict({name: pickled_tensor(t) for name, t in weights.tensors.items()} | weights.extras),
        "buffer_names": sorted(weights.buffers),
        "frozen_param_shapes": ordered_dict(frozen),
        "lr_scheduler": header.scheduler,
        **dict.fromkeys(("data_sampler", "random_ltd")),
        "sparse_tensor_module_names": set(),
        "skipped_steps": 0,
        "global_steps": header.step or 0,
        "dp_world_size": header.world_size or 1,
        "ds_config": {"zero_optimization": {"stage": 3}} | ({precision: {"enabled": True}} if precision else {}),
    }
    if total := header.batch_settings[0]:
        saved["global_samples"] = total * saved["global_steps"]
    contents = ZeroContents("zero3", 3, saved["dp_world_size"], _Described(header.file, saved), weights, optimizer)
    header = replace(header, step=saved["global_steps"])
    return CheckpointState(
        source.folder, header, Partitioning(contents.world_size, 3), weights, optimizer, (), contents
    )


def kept_groups(source: CheckpointState, framework: Framework) -> list[int] | None:
    """DeepSpeed drops an empty group, and Trainer then makes its scheduler for the rest. None if that is no change."""
    kept = [number for number, group in enumerate(source.optimizer.groups) if group.shapes]
    return kept if framework is TRAINER and len(kept) < len(source.optimizer.groups) else None


def _without_idle(
    optimizer: OptimizerState, weights: Weights, framework: Framework, notes: list[str]
) -> tuple[OptimizerState, Weights]:
    """ZeRO has no empty group, and has state for all of a group's parameters or for none.

    torch has none for a parameter that is frozen or was never used. Trainer gives its optimizer no frozen ones, so
    there the state starts at zero. A script more often passes all of the model's parameters.
    """
    groups, state = [group for group in optimizer.groups if group.shapes], dict(optimizer.state)
    frozen: list[str] = []
    for group in groups if any(state.values()) else ():
        keys = next(filter(None, [*(state[name] for name in group.shapes), *state.values()]))
        idle = [name for name in group.shapes if not state[name]]
        if framework is not TRAINER:
            frozen += idle
        elif len(idle) < len(group.shapes) and keys.keys() <= _START_AT_ZERO:
            state |= {name: dict.fromkeys(keys, _zeros(group.shapes[name])) for name in idle}
    if frozen:
        notes.append(
            f"The optimizer has no state for {abbreviate(frozen)}, so they are written as frozen. If they are not, "
            "resume with attach(..., fresh_state=True)."
        )

    def trained(named: dict[str, T]) -> dict[str, T]:
        return {name: value for name, value in named.items() if name not in left}

    left = set(frozen)
    groups = [replace(group, shapes=trained(group.shapes)) for group in groups]
    optimizer = replace(optimizer, masters=trained(optimizer.masters), state=trained(state), groups=groups)
    return optimizer, replace(weights, frozen=weights.frozen | left)


def _zeros(shape: Shape) -> Tensor:
    return Tensor(FP32, shape, Zeros(math.prod(shape) * FP32.itemsize))


def _require_one_count(source: CheckpointState) -> None:
    """State that is all zeros is that of a parameter which never had a gradient, and suits any count."""
    optimizer = source.optimizer
    for group in optimizer.groups:
        counts = {name: as_number(optimizer.scalars.get(name, {}).get("step")) for name in group.shapes}
        behind = [name for name, count in counts.items() if count not in (None, group.step)]
        if behind := [name for name in behind if not all(map(_is_zero, optimizer.state[name].values()))]:
            cause = f"has another step count for {abbreviate(behind)} than for the rest, and ZeRO keeps one for a group"
            advice = "Take its weights with `shardwright export`, and start a new optimizer from them."
            raise UnsupportedError(cause, file=source.folder, advice=advice, code="optimizer-unsupported")


def _is_zero(tensor: Tensor) -> bool:
    size = tensor.nbytes
    windows = (read(Slice(tensor.source, at, min(_WINDOW, size - at))) for at in range(0, size, _WINDOW))
    return all(window.count(0) == len(window) for window in windows)


def _sorted(weights: Weights, notes: list[str]) -> Weights:
    """ZeRO-3 cuts frozen parameters and keeps buffers whole. It refuses to load one that is taken for the other."""
    unsure = () if weights.buffers_known else weights.frozen
    guessed = {name for name in unsure if name.rpartition(".")[2] not in ("weight", "bias")}
    if guessed:
        notes.append(
            f"The files do not tell buffers from frozen weights. Taken for buffers: {abbreviate(sorted(guessed))}. "
            "DeepSpeed's own loader fails if one is not, and an attached job finds out for itself."
        )
    frozen_saved = weights.frozen_saved is not False and not weights.missing
    return replace(
        weights, frozen=weights.frozen - guessed, buffers=weights.buffers | guessed, frozen_saved=frozen_saved
    )
