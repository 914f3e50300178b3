"""What every layout is read into: named tensors, and the facts that go with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.errors import DamagedError
from shardwright.layouts.model_file import ModelFile
from shardwright.tensors import Shape, Tensor

#: "zero12" is stages 1 and 2, "bf16" is BF16_Optimizer, and "plain" is no ZeRO at all.
Layout = Literal["zero12", "bf16", "zero3", "plain"]


@dataclass
class Group:
    """One of the optimizer's parameter groups.

    Attributes:
        shapes: Its parameters, in the order of the flat buffers. `round_robin_gradients` is not undone.
        settings: Learning rate and the like, as pickled. Empty in an elastic save.
        scalars: State that is not per element, such as `step`, as pickled.
    """

    shapes: dict[str, Shape]
    settings: dict[str, Any]
    scalars: dict[str, Any]


@dataclass
class Trained:
    """What the optimizer held.

    Attributes:
        masters: Each trained parameter's master copy.
        state: By parameter, then by the optimizer's own name for the state.
        state_problem: Why `state` is incomplete, if it is.
        wrapper: Rank 0's `optimizer_state_dict`, as pickled: the loss scaler and so on.
    """

    masters: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    state_problem: str | None = None
    wrapper: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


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
class Contents:
    """One save.

    Attributes:
        world_size: The number of data-parallel ranks.
        model: The model file of rank 0.
        defects: Damage that leaves usable weights all the same. Whoever goes on despite it must say so.
    """

    layout: Layout
    stage: int
    world_size: int
    model: ModelFile
    weights: Weights
    trained: Trained
    defects: list[DamagedError] = field(default_factory=list)
