"""A checkpoint in memory, whatever its format: named tensors that are still on disk, and facts about the job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwright.checkpoint.degrees import Parallel
from shardwright.errors import DamagedError
from shardwright.huggingface.moe_blocks import MoeBlocks
from shardwright.serialization.pickled_tensors import as_number
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DType, Shape, Tensor


@dataclass
class OptimizerGroup:
    """One of the optimizer's parameter groups.

    Attributes:
        shapes: Its parameters, in the order in which the files hold them.
        settings: Learning rate and the like, as pickled. Empty in an elastic save.
        scalars: State that is not per element, such as `step`, as pickled.
    """

    shapes: dict[str, Shape]
    settings: dict[str, Any]
    scalars: dict[str, Any]

    @property
    def step(self) -> float | None:
        """The optimizer's own count, wherever it keeps it."""
        return as_number(self.scalars.get("step", self.settings.get("step")))


@dataclass
class OptimizerState:
    """The optimizer's tensors and settings, by parameter name.

    Attributes:
        masters: Each trained parameter's master copy.
        state: By parameter, then by the optimizer's own name for the state.
        state_problem: Why `state` is incomplete, if it is.
        cut_problem: Why the state would mean something else if it were cut at other places.
        rank_setting: A setting of the groups whose value is not the same on all ranks, such as Prodigy's step size.
        name: The optimizer's, where the files give it away.
        averaged: For a schedule-free optimizer, whether the masters are its average, as in eval mode.
        numbered: Where the files only number the parameters: all of the state, by number, named or not.
        numbered_masters: Likewise the masters that are stored apart from the weights.
        loss_scale: That of fp16 training, where the optimizer's files have it.
        scalars: Where each parameter has its own: its state that is not per element, as pickled.
    """

    masters: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    groups: list[OptimizerGroup] = field(default_factory=list)
    state_problem: str | None = None
    cut_problem: str | None = None
    rank_setting: str | None = None
    name: str | None = None
    averaged: bool | None = None
    numbered: dict[str, dict[str, Tensor]] | None = None
    numbered_masters: list[Tensor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    loss_scale: float | None = None


@dataclass
class Weights:
    """The model's state dict, as far as the files hold it.

    Attributes:
        tensors: Every name in the model's order, tied ones included. Masters where there are any.
        tied: Each alias, and the name that owns its tensor.
        working: The copies that the forward pass used, for trained parameters whose files hold them.
        missing: Names that the files mention but have no readable data for.
        frozen_saved: Whether frozen parameters were saved. None if the files cannot tell.
        buffers_known: False if the files do not tell buffers from frozen parameters, and `frozen` has both.
        extras: State dict entries that are not tensors, as pickled.
        renamed: Names that an overridden `state_dict` gave, each with the module's own, which may be here too.
        ambiguous: Whether the working copies were other than the masters rounded, as thinning or a reshard found.
        working_lost: It had working copies, and what thinning has left does not give them.
        foreign: The trainer whose own names and layouts these are, if `from_pretrained` knows nothing of them.
        published: The names are those of `save_pretrained`, and not the live module's.
        replaced: The MoE blocks for which these are AutoEP's names, and `restored` those that have their own again.
        rounded_to: The type to which `prune --thin` rounded them.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    working: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    frozen_saved: bool | None = None
    buffers_known: bool = True
    extras: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    ambiguous: bool | None = None
    working_lost: bool = False
    foreign: str | None = None
    published: bool = False
    replaced: MoeBlocks = field(default_factory=MoeBlocks)
    restored: MoeBlocks = field(default_factory=MoeBlocks)
    rounded_to: str | None = None


@dataclass(frozen=True)
class Header:
    """What a save records of the job that wrote it. It can be read without finding any tensor. None is unknown.

    Attributes:
        file: Where it is recorded.
        world_size: The number of data-parallel ranks, and `processes` that of all ranks.
        release: The version of the library that wrote it.
        samples: The samples consumed. Here and in the batch, one that tensor-parallel ranks share counts once.
        batch_settings: The global batch, the micro-batch and the accumulation, each if it was configured.
        client_state: What the script or the framework saved with it, as pickled.
        scheduler: The state of a scheduler that was saved with the shards, as pickled.
    """

    file: StoragePath
    step: int | None = None
    skipped_steps: int = 0
    world_size: int | None = None
    processes: int | None = None
    precision: DType | None = None
    release: str | None = None
    samples: int | None = None
    batch_settings: tuple[int | None, int | None, int | None] = (None, None, None)
    client_state: Mapping[Any, Any] = field(default_factory=dict)
    scheduler: Any = None


@dataclass(frozen=True)
class Partitioning:
    """How a save was split among ranks.

    Attributes:
        world_size: The number of data-parallel ranks. None if the files suit any.
        stage: The ZeRO stage. None for formats that have none.
        kinds: How it is more than split by data, such as "pipeline" or "experts".
    """

    world_size: int | None = None
    stage: int | None = None
    kinds: tuple[str, ...] = ()
    parallel: Parallel = field(default_factory=Parallel)


@dataclass(frozen=True)
class CheckpointState:
    """One save. However it was split, its tensors here are whole.

    Attributes:
        folder: The folder that holds its shards.
        defects: Damage that leaves usable weights all the same. Whoever goes on despite it must say so.
        native: The format's own view of the files, for its writer and its loader alone.
        companions: Folders inside the save that may hold the model's config and tokenizer.
        other_models: Its folder holds further models, which were saved with it.
    """

    folder: StoragePath
    header: Header
    partitioning: Partitioning
    weights: Weights
    optimizer: OptimizerState
    defects: tuple[DamagedError, ...] = ()
    native: object = None
    companions: list[StoragePath] = field(default_factory=list)
    other_models: bool = False

    @property
    def step(self) -> int | None:
        return self.header.step
