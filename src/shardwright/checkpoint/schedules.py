"""A learning-rate scheduler's saved state, adapted to other parameter groups or another number of steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from shardwright.serialization.inert import Call, as_dict, dig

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


def for_groups(saved: Any, origins: Sequence[int]) -> Any:
    """`regrouped`, where no job is running and each new group continues a saved one."""

    def outline(state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        lists = {key: [None] * len(origins) for key in _BY_GROUP}
        return lists | {"_schedulers": [*map(outline, state.get("_schedulers", ()))]}

    return regrouped(saved, outline(saved), origins)


def end_to_end(schedulers: Sequence[tuple[Any, int]]) -> Any:
    """One state for the groups of several optimizers in turn, from each one's scheduler and number of groups."""
    first = schedulers[0][0]
    if not all(isinstance(state, dict) and state.keys() >= first.keys() for state, _ in schedulers):
        return first
    joined = dict(first)
    for key in _BY_GROUP:
        if all(isinstance(state.get(key), list) and len(state[key]) >= groups for state, groups in schedulers):
            joined[key] = [entry for state, groups in schedulers for entry in state[key][:groups]]
    if "_schedulers" in first:
        inner = [[(each, groups) for each in state["_schedulers"]] for state, groups in schedulers]
        joined["_schedulers"] = [end_to_end(same) for same in zip(*inner, strict=False)]
    return joined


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


#: What torch's schedulers count in their own steps: how far they are, and how far they go.
_COUNTS = ("last_epoch", "T_cur")
_LENGTHS = ("T_max", "T_0", "T_i", "total_iters", "total_steps", "step_size", "_milestones")
#: The whole state of DeepSpeed's schedulers. It is one less than the steps taken.
DEEPSPEED_COUNT = "last_batch_iteration"
_RUNNING = (*_COUNTS, "T_i", "_step_count", DEEPSPEED_COUNT)


def lengths(state: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """The whole numbers in a scheduler's state that stepping does not change, each by its path."""
    found: dict[tuple[Any, ...], int] = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        if key == "_schedulers":
            found |= {at: n for index, inner in enumerate(value) for at, n in lengths(inner, (*path, index)).items()}
        elif key in ("milestones", "_milestones") and isinstance(value, list | dict) and value:
            found[(*path, key)] = max(value)
        elif type(value) is int and value > 0 and key not in _RUNNING:
            found[(*path, key)] = value
    return found


def count_of(state: Any) -> int:
    """How often a saved scheduler has stepped. 0 for any other value."""
    torchs, deepspeeds = dig(state, "last_epoch"), dig(state, DEEPSPEED_COUNT)
    return max(torchs if type(torchs) is int else deepspeeds + 1 if type(deepspeeds) is int else 0, 0)


def recounted(saved: Any, count: int, old_batch: int, new_batch: int) -> dict[str, Any]:
    """A saved scheduler for steps of another size. One that takes its length from the new job gets `count`."""
    state = as_dict(saved)
    if ("lr_lambdas" in state or DEEPSPEED_COUNT in state) and count_of(state):
        return stretched(state, count_of(state), count)
    return stretched(state, new_batch, old_batch)


def stretched(state: dict[str, Any], old: int, new: int, more: Collection[str] = ()) -> dict[str, Any]:
    """A scheduler's state for `new` calls of `step` in place of every `old`. `more` names lengths of its own."""

    def scale(value: Any, least: int = 1) -> Any:
        if isinstance(value, list):
            return [scale(each) for each in value]
        return max((2 * value * new + old) // (2 * old), least) if type(value) is int and value > 0 else value

    result = state | {key: scale(state[key]) for key in (*_LENGTHS, *more) if key in state}
    result |= {key: scale(state[key], 0) for key in _COUNTS if key in state}
    if type(count := state.get(DEEPSPEED_COUNT)) is int:
        result[DEEPSPEED_COUNT] = scale(count + 1, 0) - 1
    if "_step_count" in state and type(result.get("last_epoch")) is int and result["last_epoch"] > 0:
        result["_step_count"] = result["last_epoch"] + 1
    if "gamma" in state and not state.keys() & {"step_size", "milestones", "max_lrs"}:  # ExponentialLR
        result["gamma"] = state["gamma"] ** (old / new)
    if isinstance(counter := state.get("milestones"), Call) and counter.args:
        result["milestones"] = replace(counter, args=({scale(at): n for at, n in counter.args[0].items()},))
    elif isinstance(counter, dict):
        result["milestones"] = Counter({scale(at): n for at, n in counter.items()})
    if "_schedule_phases" in state:  # OneCycleLR: a phase ends one step before a share of the total
        ends = [{"end_step": (phase["end_step"] + 1) * new / old - 1} for phase in state["_schedule_phases"]]
        result["_schedule_phases"] = [phase | end for phase, end in zip(state["_schedule_phases"], ends, strict=True)]
    if "_schedulers" in state:
        result["_schedulers"] = [stretched(inner, old, new, more) for inner in state["_schedulers"]]
    return result
