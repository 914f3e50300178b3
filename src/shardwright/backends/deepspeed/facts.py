"""What can be asked of an engine or a parameter without importing DeepSpeed, and from any thread."""

from __future__ import annotations

from typing import Any


def is_partitioned(parameter: Any) -> bool:
    """Whether ZeRO-3 has left only a placeholder of it on this rank."""
    return hasattr(parameter, "ds_id")


def is_pipeline(module: Any) -> bool:
    return any(kind.__name__ == "PipelineModule" for kind in type(module).__mro__)


def is_stage_1_or_2(optimizer: Any) -> bool:
    return hasattr(optimizer, "single_partition_of_fp32_groups")


#: The engine's method that gathers a ZeRO-3 model on one rank.
GATHER_METHOD = "_zero3_consolidated_16bit_state_dict"


def whole_numel(parameter: Any) -> int:
    """A parameter's number of elements, partitioned or not."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def trains(engine: Any) -> bool:
    """Whether it has an optimizer, as a teacher or a reward model does not."""
    return engine.basic_optimizer is not None


def has_loaded(engine: Any) -> bool:
    """Whether it has been resumed from a checkpoint."""
    return getattr(engine, "loaded_checkpoint_dp_world_size", None) is not None and engine.global_steps > 0
