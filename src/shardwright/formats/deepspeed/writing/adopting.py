"""A save from another format, as if a ZeRO-3 job had written it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.state import CheckpointState, Partitioning, Weights
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.model_file import ENGINE_KEYS, ModelFile
from shardwright.serialization.inert import ordered_dict
from shardwright.serialization.pickled_tensors import as_number, pickled_shape, pickled_tensor
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16, FP16, FP32
from shardwright.text import abbreviate
from shardwright.transfer.casts import cast

#: Readers go by the release in the files. This is one whose layout the writer follows.
_RELEASE = "0.20.3"


class _Described(ModelFile):
    """A model file that is on no disk."""

    def __init__(self, path: StoragePath, state: dict[str, Any]) -> None:
        self.path, self.state, self.module, self.version = path, state, state["module"].entries, _RELEASE
        self.world_size, self.step = state["dp_world_size"], state["global_steps"]


def adopted(source: CheckpointState) -> CheckpointState:
    """The same state, with the `native` view that the writer works from."""
    require_recuttable(source)
    _require_one_count(source)
    old, header, notes = source.optimizer, source.header, list(source.optimizer.notes)
    weights = _sorted(source.weights, notes)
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


def _require_one_count(source: CheckpointState) -> None:
    for group in source.optimizer.groups:
        counts = {name: as_number(source.optimizer.scalars.get(name, {}).get("step")) for name in group.shapes}
        if behind := [name for name, count in counts.items() if count not in (None, group.step)]:
            cause = f"has another step count for {abbreviate(behind)} than for the rest, and ZeRO keeps one for a group"
            advice = "Take its weights with `shardwright export`, and start a new optimizer from them."
            raise UnsupportedError(cause, file=source.folder, advice=advice, code="optimizer-unsupported")


def _sorted(weights: Weights, notes: list[str]) -> Weights:
    """ZeRO-3 cuts frozen parameters and keeps buffers whole. It refuses to load one that is taken for the other."""
    guessed = set() if weights.buffers_known else {n for n in weights.frozen if not n.endswith(("weight", "bias"))}
    if guessed:
        notes.append(
            f"The files do not tell buffers from frozen weights. Taken for buffers: {abbreviate(sorted(guessed))}."
        )
    frozen_saved = weights.frozen_saved is not False and not weights.missing
    return replace(
        weights, frozen=weights.frozen - guessed, buffers=weights.buffers | guessed, frozen_saved=frozen_saved
    )
