"""What a format is asked to write, and its plan for doing so."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.degrees import Degrees
from shardwright.checkpoint.state import CheckpointState, Partitioning
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.tensors import DType, Tensor
from shardwright.transfer.outputs import LazyFiles


@dataclass
class Revision:
    """What a save must say differently for the new job's batch.

    Attributes:
        batch: The old job's, and `new_batch` the one that the new job must use.
        step: The new number of the step, if it gets one.
        entries: New values for the scheduler's state and entries of the client state.
        gradient_scale: How many times as large the new job's gradients are.
    """

    batch: Batch | None = None
    new_batch: Batch | None = None
    step: int | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    gradient_scale: Fraction = Fraction(1)


@dataclass(frozen=True)
class WriteRequest:
    """The job that a checkpoint is to be written for. None leaves a setting as it was.

    Attributes:
        framework: The one that saved the source, and will load the result.
        world_size: All of its GPUs, however `degrees` split the model among them.
        model_config: Finds the model's config.json, which says how DeepSpeed will split it. None if there is none.
        micro_batch: The old job's, where its framework recorded it.
        lists_parameters: Whether its script gives DeepSpeed a list of them, and not a generator, if the user has said.
    """

    framework: Framework
    world_size: int | None = None
    stage: int | None = None
    config: DeepSpeedConfig | None = None
    micro_batch: int | None = None
    revision: Revision = field(default_factory=Revision)
    degrees: Degrees = field(default_factory=Degrees)
    model_config: Callable[[], Mapping[str, Any] | None] = lambda: None
    lists_parameters: bool | None = None

    def data_ranks(self, source: CheckpointState) -> int:
        """The new job's number of data-parallel ranks."""
        assert self.world_size is not None
        return self.degrees.data_ranks(self.world_size, source.partitioning.parallel)


@dataclass(frozen=True)
class Expected:
    """What reading a written save must give.

    Attributes:
        tensors: By the state's name, or "" for the weight itself, and the parameter's.
        groups: Each optimizer group's parameters and step count.
        step: None if the files need not record it.
        tied: Aliases of trained parameters. None where the format does not record them.
    """

    partitioning: Partitioning
    step: int | None
    tensors: Mapping[tuple[str, str], Tensor]
    groups: Sequence[tuple[set[str], float | None]]
    tied: Mapping[str, str] | None


@dataclass(frozen=True)
class WritePlan:
    """The files of one save, of which none has been written yet.

    Attributes:
        files: By name in the save's folder. The same request gives the same bytes.
        keep: Settings that the new job must have.
        batch: The old job's, and `new_batch` the one that the new job should use.
        inside: For a format without tags, the folder among `files` that is the save, if they are a whole run.
        origins: If the optimizer's groups change: for each new one, the old one whose schedule it follows.
    """

    files: LazyFiles
    expected: Expected
    precision: DType | None
    keep: Sequence[str]
    notes: Sequence[str]
    batch: Batch | None
    new_batch: Batch | None
    inside: str = ""
    origins: Sequence[int] | None = None
