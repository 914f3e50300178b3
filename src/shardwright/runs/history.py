"""The order of a run's saves. Commands, rotation and a job's resume all take it from here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Protocol, TypeVar

from shardwright.checkpoint import conventions


class Ranked(Protocol):
    """What ordering needs to know of a save. `created` is its manifest's time, or 0."""

    @property
    def name(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def created(self) -> float: ...


S = TypeVar("S", bound=Ranked)


def number_in(name: str) -> int | None:
    """The number in a save's name, which is usually the step. `name` is its folder and its tag, or either."""
    for part in reversed(name.split("/")):
        numbers = re.findall(r"step[=_-]?(\d{1,18})", part) or re.findall(r"\d{1,18}", part)
        if numbers and not conventions.is_model_tag(part):
            return int(numbers[-1])
    return None


def likely_step(save: Ranked) -> float:
    """Its step, or the one in its name. With neither it counts as the furthest, so that it is reported."""
    if save.step is not None:
        return save.step
    number = number_in(save.name)
    return number if number is not None and ("step" in save.name or "checkpoint-" in save.name) else math.inf


def oldest_first(saves: Iterable[S]) -> list[S]:
    """By step. A save whose step cannot be read must not slip behind older ones, so then the names decide."""
    saves = list(saves)
    if len(saves) < 2:
        return saves
    numbers = {save.name: number_in(save.name) for save in saves}
    if any(save.step is None for save in saves) and None not in numbers.values():
        return sorted(saves, key=lambda save: (numbers[save.name], save.step or 0, save.name))
    return sorted(saves, key=lambda save: (likely_step(save), save.created, numbers[save.name] or 0, save.name))
