"""What every layout is read into: named tensors, and the facts that go with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.pickled_tensors import as_number
from shardwright.tensors import Shape, Tensor

#: "zero12" is stages 1 and 2, "bf16" is BF16_Optimizer, and "plain" is no ZeRO at all.
Layout = Literal["zero12", "bf16", "zero3", "plain"]

#: The ways in which a save can be more than plain ZeRO.
Kind = Literal["tensor-parallel", "pipeline", "experts", "sequence-parallel", "nvme", "universal"]


@dataclass(frozen=True)
class Parallel:
    """How many ways the job was split, besides by data. `expert` is the largest of any layer."""

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    sequence: int = 1


@dataclass
class OptimizerGroup:
    """One of the optimizer's parameter groups.

    Attributes:
        shapes: Its parameters, in the order of the flat buffers. `round_robin_gradients` is not undone.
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
    """What the optimizer held.

    Attributes:
        masters: Each trained parameter's master copy.
        state: By parameter, then by the optimizer's own name for the state.
        state_problem: Why `state` is incomplete, if it is.
        wrapper: Rank 0's `optimizer_state_dict`, as pickled: the loss scaler and so on.
    """

    masters: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    groups: list[OptimizerGroup] = field(default_factory=list)
    state_problem: str | None = None
    wrapper: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, other: OptimizerState) -> None:
        """Take in what was trained in another part of the model. For a name that both have, ours stays."""
        for name, master in other.masters.items():
            self.masters.setdefault(name, master)
        for name, state in other.state.items():
            self.state.setdefault(name, state)
        self.groups += other.groups
        self.state_problem = self.state_problem or other.state_problem
        self.wrapper = self.wrapper or other.wrapper
        self.notes += [note for note in other.notes if note not in self.notes]


@dataclass
class Weights:
    """The model's state dict, as far as the files hold it.

    Attributes:
        tensors: Every name in the model's order, tied ones included. Masters where there are any.
        tied: Each alias, and the name that owns its tensor.
        working: The copies that the forward pass used, for trained parameters whose files hold them.
        missing: Names that the files mention but have no readable data for.
        frozen_saved: Whether frozen parameters were saved. None if the files cannot tell.
        extras: State dict entries that are not tensors, as pickled.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    working: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    frozen_saved: bool | None = None
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass
class ZeroState:
    """One save.

    Attributes:
        world_size: The number of data-parallel ranks.
        model: The model file of rank 0. Under model parallelism it describes that rank's part alone.
        kinds: Empty for plain ZeRO. Whatever they are, the tensors here are whole.
        saved_names: For each parameter that the optimizer knew by another name, that name.
        defects: Damage that leaves usable weights all the same. Whoever goes on despite it must say so.
    """

    layout: Layout
    stage: int
    world_size: int
    model: ModelFile
    weights: Weights
    optimizer: OptimizerState
    defects: list[DamagedError] = field(default_factory=list)
    kinds: tuple[Kind, ...] = ()
    parallel: Parallel = Parallel()
    saved_names: dict[str, str] = field(default_factory=dict)
