"""Learning-rate schedulers, which keep lists with one entry for each parameter group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def regrouped(saved: Any, current: Any, origins: Sequence[int | None] | None) -> Any:
    """A scheduler's saved state, in the order of the job's groups. A group with no origin keeps its `current` entry."""
    if origins is None or not isinstance(saved, dict) or not isinstance(current, dict):
        return saved
    state = dict(saved)
    for key in _BY_GROUP:
        old, new = saved.get(key), current.get(key)
        if isinstance(old, list) and isinstance(new, list) and len(new) == len(origins):
            state[key] = [
                own if at is None or at >= len(old) else old[at] for at, own in zip(origins, new, strict=True)
            ]
    if "_schedulers" in saved and "_schedulers" in current:
        pairs = zip(saved["_schedulers"], current["_schedulers"], strict=False)
        state["_schedulers"] = [regrouped(old, new, origins) for old, new in pairs]
    return state


def regroup_next_load(scheduler: Any, origins: Sequence[int | None] | None) -> None:
    """For a scheduler that a framework is about to load itself. Accelerate's wrapper stands for the engine's own."""
    if (
        origins is None
        or type(scheduler).__name__ == "DeepSpeedSchedulerWrapper"
        or not hasattr(scheduler, "load_state_dict")
    ):
        return

    def load_state_dict(saved: Any) -> Any:
        del scheduler.load_state_dict  # first, since a scheduler's state is all of its attributes
        return scheduler.load_state_dict(regrouped(saved, scheduler.state_dict(), origins))

    scheduler.load_state_dict = load_state_dict
