"""The checkpoint that Trainer or Lightning recorded as a run's best.

Only the last part of a recorded path is used, because the run may have been moved since.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from shardwright.checkpoint.conventions import TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.state import Header
from shardwright.errors import DamagedError, NotFoundError, ShardwrightError
from shardwright.runs.history import likely_step
from shardwright.runs.saves import Save
from shardwright.runs.selection import Choice, run_history
from shardwright.serialization.inert import Call, as_dict, dig, is_dict
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate


class Ranking(NamedTuple):
    """What one of Lightning's ModelCheckpoints has saved. Without a `monitor`, its `best` is just its last."""

    monitor: str | None
    best: str | None
    top: list[str]
    score: Any


def lightning_rankings(header: Header | None) -> Iterator[Ranking]:
    callbacks = header.client_state.get("callbacks") if header else None
    for state in as_dict(callbacks).values() if is_dict(callbacks) else ():
        monitor, top = dig(state, "monitor"), dig(state, "best_k_models")
        yield Ranking(
            monitor if isinstance(monitor, str) else None,
            _name(dig(state, "best_model_path")),
            [*filter(None, map(_name, as_dict(top) if is_dict(top) else ()))],
            dig(state, "current_score"),
        )


def trainer_best(state: Mapping[str, Any]) -> list[str]:
    """The names in a `trainer_state.json`: the best that was saved, then that of the best step, which may not be."""
    step = state.get("best_global_step")
    return [*filter(None, (_name(state.get("best_model_checkpoint")), step and f"checkpoint-{step}"))]


def _name(path: Any) -> str | None:
    last = path.args[-1] if isinstance(path, Call) and path.args else path  # a pathlib.Path
    return PurePosixPath(last).name or None if isinstance(last, str) else None


def choose_best(path: StoragePath) -> Choice:
    """The best of the run that `path` is, or is a checkpoint of. It may be damaged."""
    history = run_history(path.parent if path.is_file() else path)
    run = history.line[-1].run
    if len(history.line) == 1 and run != path:
        history = run_history(run)
    named = recorded_best(history.line)
    if not named:
        advice = "Trainer records one with metric_for_best_model, and ModelCheckpoint with monitor. Name a checkpoint."
        raise NotFoundError("has no record of a best checkpoint", file=run, advice=advice, code="no-best")
    if len(named) > 1:
        cause = f"has several best checkpoints: {abbreviate([f'{name} by {by}' for name, by in named.items()])}"
        raise NotFoundError(cause, file=run, advice="Name the one that you mean.", code="several-best")
    ((name, by),) = named.items()
    for save in (*history.line, *history.abandoned, *history.others):
        if save.path.name == name:
            return Choice(save, f"the best, by {by}")
    cause = f"no longer holds {name}, which is the best by {by}"
    raise NotFoundError(cause, file=run, advice="Bring it back, or name another checkpoint.", code="best-missing")


def recorded_best(line: Sequence[Save]) -> dict[str, str]:
    """The name of each checkpoint that is the best by some record, and that record."""
    return _by_trainer(line) or _by_lightning(line)


def find_best(save: Save, header: Header | None) -> Choice | None:
    """The best of a save's run, if it has just one. The run is looked through only if the save records a ranking."""
    with contextlib.suppress(ShardwrightError):
        states = (trainer_state(folder) for folder in (save.root, save.run))
        if any(map(trainer_best, states)) or any(each.monitor for each in lightning_rankings(header)):
            return choose_best(save.run)
    return None


def trainer_state(folder: StoragePath) -> dict[str, Any]:
    """A folder's `trainer_state.json`. Empty if that is absent or damaged, as in a save that is being written."""
    with contextlib.suppress(DamagedError):
        if not folder.is_file() and (folder / TRAINER_STATE).is_file():
            return read_trainer_state(folder / TRAINER_STATE)
    return {}


def _by_trainer(line: Sequence[Save]) -> dict[str, str]:
    """`save_state` leaves a file in the run's folder too. It counts unless the run has gone on since."""
    newest = next(filter(None, (trainer_state(save.root) for save in reversed(line))), {})
    final = trainer_state(line[-1].run)
    reached, ended = newest.get("global_step"), final.get("global_step")
    later = isinstance(reached, int) and isinstance(ended, int) and ended >= reached and _continues(final, newest)
    return dict.fromkeys(((trainer_best(final) if later else None) or trainer_best(newest))[:1], TRAINER_STATE)


def _continues(later: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """An earlier run in the same folder may have left it, and has other losses."""
    long, short = later.get("log_history") or [], earlier.get("log_history") or []
    return isinstance(long, list) and isinstance(short, list) and repr(long[: len(short)]) == repr(short)


def _by_lightning(line: Sequence[Save]) -> dict[str, str]:
    """Of the saves at the last step, one may be from before the validation. One that names itself is not."""
    best: dict[str, str] = {}
    readable = [save for save in line if save.step is not None] or line
    for save in (each for each in readable if likely_step(each) == likely_step(readable[-1])):
        for each in lightning_rankings(save.format.read_header(save.folder)):
            if each.monitor and each.best and (each.monitor not in best or each.best == save.path.name):
                best[each.monitor] = each.best
    return {name: f"ModelCheckpoint's {monitor}" for monitor, name in best.items()}
