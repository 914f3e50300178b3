"""The facts in a `*_model_states.pt` file."""

from __future__ import annotations

import copy
import re
from functools import cached_property
from typing import Any

from shardwright.formats.deepspeed.files import open_shard
from shardwright.serialization.inert import as_dict, as_int, dig
from shardwright.serialization.pickled_tensors import View, as_shape, as_view
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16, FP16, FP32, DType, Shape

#: DeepSpeed's own keys. Any other is the client's.
ENGINE_KEYS = frozenset(
    (
        *("module", "buffer_names", "optimizer", "lr_scheduler", "data_sampler", "random_ltd", "num_experts"),
        *("param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params"),
        *("global_steps", "skipped_steps", "global_samples", "dp_world_size", "mp_world_size"),
        *("csr_tensor_module_names", "sparse_tensor_module_names", "ds_config", "ds_version"),
        *("checkpoint_parallel_dimensions", "universal_checkpoint_info", "ds_autoep_layers"),
    )
)
FRAGMENTS = "frozen_param_fragments"


class ModelFile:
    """An opened `*_model_states.pt`. `state` is its pickled dict, in which the client's keys may replace any other."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self.file = open_shard(path)
        with interpreting(path):
            self.state: dict[Any, Any] = as_dict(self.file.value)
            self.module = {str(name): value for name, value in as_dict(self.state["module"]).items()}
            self.world_size = as_int(self.state["dp_world_size"])
            self.step = as_int(self.state["global_steps"])
        version = self.state.get("ds_version")
        self.version = version if isinstance(version, str) else None

    def with_module(self, module: dict[str, Any]) -> ModelFile:
        """The same file with another state dict, for layouts that keep part of it in other files."""
        other = copy.copy(self)
        other.module = module
        for derived in ("views", "precision"):
            other.__dict__.pop(derived, None)
        return other

    @cached_property
    def release(self) -> tuple[int, ...]:
        """As (0, 20, 3). Releases before 0.4 do not say, and count as (0, 3)."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.version or "0.3")[:3]))

    @cached_property
    def views(self) -> dict[str, View]:
        """The module's dense tensors."""
        return {name: view for name, value in self.module.items() if (view := as_view(value))}

    @cached_property
    def buffer_names(self) -> set[str]:
        return set(self.state.get("buffer_names") or ())

    @property
    def fragments(self) -> dict[Any, Any]:
        """The frozen parameters, or at stage 3 this rank's piece of each."""
        return as_dict(self.state.get(FRAGMENTS))

    @property
    def partitioned(self) -> bool:
        """Whether it is one rank's at stage 3, and so has only placeholders for the parameters."""
        return self.path.name.startswith("zero_pp")

    @property
    def client_state(self) -> dict[Any, Any]:
        return {key: value for key, value in self.state.items() if key not in ENGINE_KEYS}

    def with_client_state(self, other: ModelFile, state: dict[Any, Any]) -> dict[Any, Any]:
        """A `state` that was made from this file's, with the client's entries of another rank's in place of its own."""
        return {key: value for key, value in state.items() if key not in self.client_state} | other.client_state

    @cached_property
    def precision(self) -> DType:
        """What the model trained in: the narrowest type among its parameters."""
        used = {view.dtype for name, view in self.views.items() if name not in self.buffer_names}
        for dtype, keys in ((BF16, ("bf16", "bfloat16")), (FP16, ("fp16",))):
            if any(self.config(key, "enabled") is True for key in keys):
                return dtype
        return next((dtype for dtype in (BF16, FP16) if dtype in used), FP32)

    def config(self, *keys: str) -> Any:
        """A setting as the user wrote it: None for a default, and for all of a config that was passed as a path."""
        return dig(self.state, "ds_config", *keys)

    @property
    def configured_stage(self) -> int | None:
        stage = self.config("zero_optimization", "stage")
        return stage if isinstance(stage, int) else None


def shapes_of(saved: Any) -> dict[str, Shape]:
    """A pickled dict of names and sizes."""
    return {str(name): as_shape(shape) for name, shape in as_dict(saved).items()}
