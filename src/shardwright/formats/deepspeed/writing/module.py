"""The entries of a model file that hold the model: its state dict, frozen parameters and ties."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwright.errors import MissingWeightsError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.formats.deepspeed.zero3 import piece, piece_numel
from shardwright.serialization.inert import Call, as_dict, is_dict, ordered_dict
from shardwright.serialization.pickled_tensors import pickled_shape, pickled_tensor
from shardwright.tensors import DType, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.casts import cast
from shardwright.transfer.sources import Zeros

#: What bitsandbytes puts in a state dict beside a quantized weight.
_QUANTIZER_STATE = re.compile(r"(^|\.)(weight\.|SCB$|weight_format$)")


class Module:
    """The model as `job` loads it. `dtypes` are the trained parameters' types in it.

    Attributes:
        frozen: The frozen parameters that get an entry of their own.
        strays: Tensors that are neither trained, frozen nor buffers. They stay whole.
    """

    def __init__(self, contents: ZeroContents, job: TargetJob, dtypes: Mapping[str, DType]) -> None:
        self._contents, self._job, self._dtypes = contents, job, dtypes
        weights, self._parameters = contents.weights, _frozen_parameters(contents)
        self._lost = {name for name in weights.missing if name in contents.model.views or name in weights.tied}
        self._lost |= {weights.tied.get(name, name) for name in self._lost}
        self._complete = weights.frozen_saved is not False and not self._lost
        self.frozen = {n: t for n, t in weights.tensors.items() if n in self._parameters and self._complete}
        self.strays = sorted(name for name in weights.frozen - self._parameters if not _QUANTIZER_STATE.search(name))
        if self._lost and job.stage < 3 and weights.frozen_saved is not False:
            raise MissingWeightsError(
                f"holds no data for {abbreviate(sorted(self._lost))}, which a stage {job.stage} checkpoint "
                "must contain",
                file=contents.model.path,
                advice="Keep stage 3, where the job supplies these weights as it did before.",
            )
        self._entries: dict[str, Any] = {}
        for name in dict.fromkeys([*contents.model.module, *weights.tensors]):
            owner = weights.tied.get(name, name)
            if owner not in self._entries and (job.stage == 3 or owner not in self._lost):
                self._entries[owner] = self._entry(owner)
            if owner in self._entries:
                self._entries[name] = self._entries[owner]  # one object under two names: that is a tie

    @property
    def state_dict(self) -> dict[str, Any]:
        """With rank 0's buffers."""
        return {name: self._entries[name] for name in self._contents.model.module if name in self._entries}

    def entries(self, rank: int, buffers: Mapping[str, Any]) -> dict[str, Any]:
        """For the model file of `rank`. `buffers` replace rank 0's."""
        model, weights = self._contents.model, self._contents.weights
        saved = model.state["module"]
        entries = {name: buffers.get(name, entry) for name, entry in self.state_dict.items()}
        found: dict[str, Any] = {
            "module": replace(saved, entries=entries) if isinstance(saved, Call) else entries,  # keeps `_metadata`
            "buffer_names": [name for name in entries if name in model.buffer_names],
            "shared_params": as_dict(model.state.get("shared_params")) if weights.frozen_saved is False else {},
        }
        found["shared_params"] = found["shared_params"] | weights.tied
        if not self._complete:  # as DeepSpeed marks it
            return found | {"frozen_param_shapes": None, "frozen_param_fragments": None}
        if not self.frozen and weights.frozen_saved is None:  # an empty list would say that the model has none
            return found
        shapes = {name: pickled_shape(tensor.shape) for name, tensor in self.frozen.items()}
        fragments = {name: self._fragment(name, rank) for name in self.frozen}
        return found | {"frozen_param_shapes": ordered_dict(shapes), "frozen_param_fragments": ordered_dict(fragments)}

    def _entry(self, name: str) -> Any:
        contents, job = self._contents, self._job
        master, tensor = contents.optimizer.masters.get(name), contents.weights.tensors.get(name)
        if job.stage == 3 and (master or name in self._parameters or name in self._lost):
            dtype = tensor.dtype if tensor and not master else self._dtypes.get(name, job.precision)
            return pickled_tensor(Tensor(dtype, (0,), Zeros(0)))
        if master:  # below stage 3 the job takes these as they are, and does not round the masters again
            working, dtype = contents.weights.working.get(name), self._dtypes[name]
            return pickled_tensor(working if working and working.dtype == dtype else cast(master, dtype))
        return pickled_tensor(tensor) if tensor else contents.model.module[name]

    def _fragment(self, name: str, rank: int) -> Any:
        if self._job.stage < 3:
            return self._entries[name]
        tensor, ranks = self.frozen[name], self._job.world_size
        source = piece(tensor.source, tensor.dtype.itemsize, ranks, rank)
        return pickled_tensor(Tensor(tensor.dtype, (piece_numel(tensor.shape, ranks),), source))


def _frozen_parameters(contents: ZeroContents) -> set[str]:
    """Besides parameters and buffers, a state dict may hold tensors such as a quantizer's scales."""
    state, weights = contents.model.state, contents.weights
    if is_dict(state.get("frozen_param_shapes")) or contents.stage == 3:
        return weights.frozen & set(as_dict(state.get("frozen_param_shapes")))
    if weights.frozen_saved is False:  # all that is left of them is their aliases
        return weights.frozen & set(as_dict(state.get("shared_params")))
    return {name for name in weights.frozen if not _QUANTIZER_STATE.search(name)}
