"""What one rank needs of a save."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from shardwright.backends.load_plan import LoadPlan
from shardwright.errors import ModelMismatchError
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.tensors import Shape


class LoadPlanner(ABC):
    """Plans what one rank reads: its own file if the layout is unchanged, else ranges of many, found by name.

    Attributes:
        keys: The names in the saved model's state dict.
        wrapper: What DeepSpeed's optimizer saved besides tensors, as pickled.
        origins: For each of the job's parameter groups, the saved one whose settings it takes, if any.
    """

    model: ModelFile
    keys: Collection[str]
    wrapper: dict[str, Any]
    origins: list[int | None]
    notes: list[str]

    @abstractmethod
    def fill_masters(self, plan: LoadPlan) -> None: ...

    @abstractmethod
    def fill_optimizer(self, plan: LoadPlan) -> Callable[[], dict[str, Any]]:
        """The result gives the inner optimizer's state dict, once the plan has run."""

    @abstractmethod
    def fill_parameter(self, plan: LoadPlan, name: str, keys: list[str]) -> bool:
        """One that is in no flat buffer, and has these keys in the state dict. False if the save has no data for it."""

    def entry(self, key: str) -> Any:
        """An entry of the state dict, as pickled."""
        return self.model.module[key]


def other_shape(folder: object, name: str, saved: Shape, live: Shape) -> ModelMismatchError:
    cause = f"has {name} in the shape {list(saved)}, and the model in {list(live)}"
    return ModelMismatchError(cause, file=folder, advice="Build the model as the saved run did.")


@dataclass(frozen=True)
class LoadOptions:
    """`load_checkpoint`'s own options."""

    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Any = None

    @property
    def optimizer(self) -> bool:
        return self.load_optimizer_states and not self.load_module_only


@dataclass(frozen=True)
class Loaded:
    """A finished load.

    Attributes:
        result: What `load_checkpoint` returns.
        origins: For each parameter group, the saved one that it continues. None if the groups are as they were.
    """

    result: tuple[str, dict[str, Any]]
    origins: list[int | None] | None = None
