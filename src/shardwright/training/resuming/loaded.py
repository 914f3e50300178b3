"""What `load_checkpoint` is asked, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shardwright.layouts.model_file import ModelFile


@dataclass(frozen=True)
class Wanted:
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
    model: ModelFile
    origins: list[int | None] | None = None
