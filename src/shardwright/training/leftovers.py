"""Keeps what a killed save has left out of the script's listings, from which it picks a save to resume or to delete.

Nothing is deleted for that, since a later load may finish the save, and another job may be writing it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from pathlib import Path

from shardwright.checkpoint.conventions import LATEST, TRAINER
from shardwright.distributed.attachment import Committed
from shardwright.errors import ShardwrightError
from shardwright.runs import commit, owners
from shardwright.storage.scratch import SCRATCH_MARK, remove
from shardwright.training import interception

#: What some listing has left out, by real path.
_hidden: set[Path] = set()
_hiding = False


@functools.cache
def hide() -> None:
    """From now until a save leaves none."""
    global _hiding
    _hiding = True
    interception.filter_listings(interception.Filter((".", "checkpoint-"), _hides, _clear))


def stop_once_gone(save: Committed) -> None:
    """Give the process its own functions back, unless a leftover outlasts this save."""
    global _hiding
    with contextlib.suppress(OSError):
        if _hiding and not any(
            _is_leftover(path) and path.is_dir() for path in (*save.path.parent.iterdir(), *_hidden.copy())
        ):
            _hiding = False
            interception.filter_listings(None)


def _is_leftover(path: Path) -> bool:
    """One of our hidden names, or a folder of Trainer's whose save can never be finished."""
    if SCRATCH_MARK in path.name:
        return True
    if TRAINER.number_of(path.name) is None or os.path.lexists(path / LATEST):
        return False
    try:
        return commit.is_torn(path) and not any(commit.readiness(commit.leftovers([path])).values())
    except (OSError, ShardwrightError):
        return False


def _hides(entry: str) -> bool:
    folder, name = os.path.split(entry)
    if (SCRATCH_MARK not in name and TRAINER.number_of(name) is None) or _is_our_listing():
        return False
    path = Path(os.path.realpath(folder), name)
    if hidden := _is_leftover(path):
        _hidden.add(path)
    return hidden


def _is_our_listing() -> bool:
    """Whether Shardwright asks, directly or through the standard library."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module != interception.__name__ and package not in sys.stdlib_module_names:
            return package == "shardwright"
        frame = frame.f_back
    return False


def _clear(folder: str) -> None:
    """The script has emptied a folder to remove it. So what it could not see goes too, unless a job writes it."""
    entries = set(Path(os.path.realpath(folder)).iterdir())
    if entries <= _hidden and not _is_our_listing() and not any(map(owners.is_owned, entries)):
        for entry in entries:
            remove(entry)
