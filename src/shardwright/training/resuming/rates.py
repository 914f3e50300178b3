"""A live learning-rate scheduler, fitted to a job whose steps hold another number of samples.

Some schedulers save their lengths, as torch's `CosineAnnealingLR` does, and so come back with the old job's. Others
save only a count: a `LambdaLR`, as transformers makes them, and DeepSpeed's. Those follow the new job's curve.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from shardwright.checkpoint.position import Position
from shardwright.checkpoint.schedules import DEEPSPEED_COUNT, lengths, stretched

_GRID, _FARTHEST = 2048, 1 << 30


class Schedule:
    """One scheduler. Make it before the save is loaded, since it notes the lengths that this job asked for."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it
        self._asked = lengths(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else {}
        self._lambdas = isinstance(scheduler, LambdaLR)
        self._counted = self._lambdas or (hasattr(scheduler, DEEPSPEED_COUNT) and hasattr(scheduler, "get_lr"))
        self._counter, self._lag = ("last_epoch", 0) if self._lambdas else (DEEPSPEED_COUNT, 1)

    def end_with_the_data(self, saved: Position, epochs: float, total: int, left: int) -> None:
        """Go on from the saved rate, and end after `left` steps. A schedule with a length of its own keeps that.

        Args:
            saved: The position, with the old batch.
            epochs: The run's length, and `total` the steps that this job counted for it.
        """
        if left <= 0 or not saved.size:
            return
        left_before = saved.steps_left(epochs)
        if not self._counted:
            if left_before > 0 and (self._changed() or total in self._asked.values()):
                self._stretch(left_before, left)
            return
        curve, rate, count = self._curve()
        first = saved.first_steps(epochs)
        if first > total and _peak(curve, total) >= total - 1 and self._lengthen(total, first):
            total = first
        unmoved = _close(curve(count), rate)
        if unmoved and not any(curve(end - 1) > curve(end) <= curve(end + 1) for end in (total, total - self._lag)):
            return
        end = total - self._lag
        sloped = unmoved and curve(count + 1) != curve(count) and count < end
        done = (saved.epoch + saved.offset / saved.size) / epochs
        peak, first_end = _peak(curve, end), first - self._lag
        warming: float | None = count if unmoved and not saved.resized and count < peak else None
        if saved.resized and done * first - self._lag < peak:
            # A warm-up that is a share of the run has this rate elsewhere than one with a number of steps.
            at = next((at for at, falls in _crossings(curve, rate, peak) if not falls), peak)
            warming = at if abs(at + self._lag - done * first) <= abs(at + self._lag - done * total) else None
        if warming is not None:

            def place(at: int) -> float:
                """On the first job's curve, which has this one's warm-up and a decay of another length."""
                old = warming + (at - count) * (first_end - warming) / left
                return peak + (old - peak) * (end - peak) / (first_end - peak) if min(old, first_end) > peak else old

            self._warp(place)
            return
        start: float = count if sloped else max(end - left, 0)
        if not _close(curve(int(start)), rate):
            start = _nearest(curve, rate, min(done, 1) * end, end)
        self._warp(lambda at: start + (at - count) * (end - start) / left)

    def follow_the_script(self, scales: Sequence[Fraction], plateau: int = 0) -> None:
        """Take up the count that the script's own schedule implies. `scales` are how its unit may have changed.

        The saved rate tells which it is. On a steady rate `plateau` does, and failing that the first is taken.
        """
        if not self._counted:
            if changed := self._changed():
                self._stretch(*max(changed.values()))
            return
        curve, rate, count = self._curve()

        def at(scale: Fraction) -> float:
            return float((count + self._lag) * scale) - self._lag

        fits = [scale for scale in scales if _close(_between(curve, at(scale)), rate)]
        if len(fits) > 1 and plateau:
            fits.sort(key=lambda scale: abs(_plateau_end(curve, round(at(scale))) - plateau * scale))
        best = fits[0] if fits else min(scales, key=lambda scale: abs(_between(curve, at(scale)) - rate))
        setattr(self._scheduler, self._counter, round(at(best)))
        if self._lambdas:
            self._scheduler._step_count = self._scheduler.last_epoch + 1

    def plateau(self) -> int:
        """The count at which the present rate ends, if it is a steady one. Else 0."""
        if not self._counted:
            return 0
        curve, _, count = self._curve()
        return _plateau_end(curve, count) if curve(count) == curve(count + 1) else 0

    def _lengthen(self, total: int, steps: int) -> bool:
        """Give it `steps` in place of `total`, which its warm-up fills. False if that is no setting of its own."""
        scheduler = self._scheduler
        if not self._lambdas:
            if found := getattr(scheduler, "total_num_steps", None) == total:
                scheduler.total_num_steps = steps
            return found
        functions = [_plain(function) for function in scheduler.lr_lambdas]  # transformers' are partials
        if found := all(getattr(each, "keywords", {}).get("num_training_steps") == total for each in functions):
            scheduler.lr_lambdas = [partial(each, num_training_steps=steps) for each in functions]
        return found

    def _changed(self) -> dict[tuple[Any, ...], tuple[int, int]]:
        """The lengths, as saved and as this job asked for them, that differ."""
        saved = lengths(self._scheduler.state_dict()) if self._asked else {}
        return {key: (old, self._asked[key]) for key, old in saved.items() if self._asked.get(key, old) != old}

    def _stretch(self, old: int, new: int) -> None:
        if old != new and self._asked:
            own = {key[-1] for key in self._changed()}
            self._scheduler.load_state_dict(stretched(self._scheduler.state_dict(), old, new, own))

    def _curve(self) -> tuple[Callable[[int], float], float, int]:
        """The job's rate by count, the present rate and the present count, for the group with the highest rate."""
        scheduler = self._scheduler
        rates = scheduler._last_lr if self._lambdas else [group["lr"] for group in scheduler.optimizer.param_groups]
        group = max(range(len(rates)), key=lambda index: rates[index])

        def curve(count: int) -> float:
            if not self._lambdas:
                return float(self._rates_at(count)[group])
            try:
                return float(scheduler.base_lrs[group] * _plain(scheduler.lr_lambdas[group])(max(count, 0)))
            except (LookupError, ArithmeticError, ValueError, TypeError):  # it need not be defined past its end
                return math.inf

        return curve, float(rates[group]), getattr(scheduler, self._counter)

    def _rates_at(self, count: int) -> Any:
        scheduler, now = self._scheduler, getattr(self._scheduler, DEEPSPEED_COUNT)
        setattr(scheduler, DEEPSPEED_COUNT, max(count, 0))
        try:
            return type(scheduler).get_lr(scheduler)
        finally:
            setattr(scheduler, DEEPSPEED_COUNT, now)

    def _warp(self, place: Callable[[int], float]) -> None:
        """At each count, give the rate that the curve has at `place(count)`. The saved state keeps its usual form."""
        scheduler = self._scheduler

        def warped(function: Callable[[int], float]) -> Callable[[int], float]:
            def factor(count: int) -> float:
                return _between(function, place(count))

            vars(factor)["unwarped"] = function
            return factor

        def get_lr() -> list[float]:
            at, groups = place(getattr(scheduler, DEEPSPEED_COUNT)), range(len(self._rates_at(0)))
            return [_between(lambda count: self._rates_at(count)[group], at) for group in groups]  # noqa: B023

        if self._lambdas:
            scheduler.lr_lambdas = [warped(_plain(function)) for function in scheduler.lr_lambdas]
        else:
            scheduler.get_lr = get_lr


def _plain(function: Any) -> Any:
    return getattr(function, "unwarped", function)


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-9)


def _between(curve: Callable[[int], float], at: float) -> float:
    """Schedules are defined at whole counts only, so a line joins those."""
    if abs(at - round(at)) < 1e-9:
        return curve(round(at))
    below = math.floor(at)
    return curve(below) + (at - below) * (curve(below + 1) - curve(below))


def _nearest(curve: Callable[[int], float], rate: float, guess: float, end: int) -> float:
    """Where the curve has this rate. Away from `guess`, only where it falls: a warm-up that is over stays over."""
    if _close(_between(curve, guess), rate):
        return guess
    crossings = _crossings(curve, rate, end)
    found = [(abs(at - guess) - falls, at) for at, falls in crossings if falls or abs(at - guess) < 1]
    return min(found)[1] if found else guess


def _crossings(curve: Callable[[int], float], rate: float, end: int) -> Iterator[tuple[float, bool]]:
    def reaches(count: int) -> bool:
        return curve(count) >= rate * (1 - 1e-12)

    for low, high in pairwise([*range(0, end, end // _GRID + 1), end]):
        if (falls := reaches(low)) != reaches(high):
            low = _last(lambda count: reaches(count) == falls, low, high)
            yield low + (rate - curve(low)) / (curve(low + 1) - curve(low)), falls


def _peak(curve: Callable[[int], float], end: int) -> int:
    """Where the warm-up ends: 0 if there is none, and `end` at the latest."""

    def rises(count: int) -> bool:
        return curve(count) < curve(count + 1) < math.inf

    for low, high in pairwise([*range(0, end, end // _GRID + 1), end]) if rises(0) else ():
        if not rises(high):
            return _last(rises, low, high) + 1
    return end if rises(0) else 0


def _plateau_end(curve: Callable[[int], float], count: int) -> int:
    """0 if it has none."""
    rate, low = curve(count), max(count, 0)
    while low < _FARTHEST:
        high = low + low // 16 + 1
        if curve(high) != rate:
            return _last(lambda at: curve(at) == rate, low, high)
        low = high
    return 0


def _last(holds: Callable[[int], bool], low: int, high: int) -> int:
    """It holds at `low`, and not at `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
