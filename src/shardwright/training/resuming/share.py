"""What one rank needs of a save."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from shardwright.errors import MissingWeightsError
from shardwright.layouts.model_file import ModelFile
from shardwright.tensors import Shape
from shardwright.training.resuming.filling import Filling


class Share(ABC):
    """Its own file if the layout is unchanged, else ranges of many files, found by name.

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
    def fill_masters(self, filling: Filling) -> None: ...

    @abstractmethod
    def fill_optimizer(self, filling: Filling) -> Callable[[], dict[str, Any]]:
        """The result gives the inner optimizer's state dict, once the plan has run."""

    @abstractmethod
    def fill_parameter(self, filling: Filling, name: str, keys: list[str]) -> bool:
        """One that is in no flat buffer, and has these keys in the state dict. False if the save has no data for it."""

    def entry(self, key: str) -> Any:
        """An entry of the state dict, as pickled."""
        return self.model.module[key]


def other_shape(folder: object, name: str, saved: Shape, live: Shape) -> MissingWeightsError:
    cause = f"has {name} in the shape {list(saved)}, and the model in {list(live)}"
    return MissingWeightsError(
        cause, file=folder, advice="Build the model as the saved run did.", code="model-mismatch"
    )
