"""The job that a checkpoint is written for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardwright.tensors import DType

DEFAULT_SUB_GROUP_SIZE = 1_000_000_000


@dataclass(frozen=True)
class Job:
    """The settings that decide where each element lies.

    Attributes:
        bf16_optimizer: Stage 1 in bf16 with fp32 gradient accumulation, which has neither round robin nor alignment.
        aligned: `parameter_alignment`.
        config: What the files record as `ds_config`.
    """

    world_size: int
    stage: int
    precision: DType
    bf16_optimizer: bool = False
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int = DEFAULT_SUB_GROUP_SIZE
    config: dict[str, Any] = field(default_factory=dict)
