"""Deleting old checkpoints, in place of the frameworks: after the commit, on every disk, and never by halves."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.finiteness import recorded_finite
from shardwright.errors import ShardwrightError
from shardwright.runs import owners
from shardwright.runs.commit import is_torn, leftovers, name_of_staged
from shardwright.runs.history import trace
from shardwright.runs.saves import Save, find_saves, one_each
from shardwright.storage.paths import LocalPath
from shardwright.storage.scratch import delete, empty_trash
from shardwright.text import abbreviate

_log = logging.getLogger("shardwright")


def try_to_delete(path: Path) -> None:
    """Delete a checkpoint inside a job, where a failure is only worth a warning."""
    try:
        delete(path)
        empty_trash(path.parent)
    except OSError as error:
        _log.warning("Could not delete %s: %s", path, error.strerror or error)


def rotate(folder: Path, framework: Framework, keep: int, protected: Sequence[Path]) -> None:
    """Leave `keep` of the run's checkpoints that have the framework's numbered names, and all of other runs.

    `protected` stay, and the first of them is the newest. Saves that the run went back from count as the oldest.
    """
    numbered = [path for path in folder.iterdir() if framework.number_of(path.name) is not None and path.is_dir()]
    safe = {os.path.realpath(path) for path in protected}
    saves: dict[Path, Save] = {}
    for path in numbered:
        try:
            if os.path.realpath(path) not in safe and (is_torn(path) or not any(path.iterdir())):
                if not any(map(owners.may_be_owned, leftovers([path]).values())):
                    try_to_delete(path)
            elif found := one_each(find_saves(LocalPath(path), levels=1)):
                saves[path] = found[0]
        except (OSError, ShardwrightError) as error:
            _log.warning(
                "Rotation leaves %s, which cannot be read: %s", path, getattr(error, "strerror", None) or error
            )
    paths = {id(save): path for path, save in saves.items()}
    history = trace(saves.values(), tip=saves.get(protected[0]))
    own = [paths[id(save)] for save in (*history.abandoned, *history.line)]
    spare = [path for path in own if os.path.realpath(path) not in safe]
    doomed = spare[: max(len(spare) + sum(os.path.realpath(path) in safe for path in saves) - keep, 0)]
    _delete_but_for_a_way_back(doomed, {path: saves[path] for path in own})
    if history.others:
        _warn_once(
            f"Rotation leaves what is not from this run in {folder}: "
            f"{abbreviate([paths[id(s)].name for s in history.others])}."
        )
    for leftover in folder.glob(f"{owners.NEW}*"):
        if framework.number_of(name_of_staged(leftover)) is not None and not owners.may_be_under_way(leftover):
            try_to_delete(leftover)


def rotate_out(path: Path, framework: Framework) -> None:
    """Delete a checkpoint that the framework has chosen itself, unless the run has diverged since."""
    saves: dict[Path, Save] = {}
    with contextlib.suppress(OSError):
        for each in path.parent.iterdir():
            if framework.folder and framework.folder.fullmatch(each.name) and not each.is_symlink():
                with contextlib.suppress(OSError, ShardwrightError):
                    if found := one_each(find_saves(LocalPath(each), levels=1)):
                        saves[each] = found[0]
    others = {id(save) for save in trace(saves.values(), tip=saves[path]).others} if path in saves else ()
    _delete_but_for_a_way_back([path], {each: save for each, save in saves.items() if id(save) not in others})


def _delete_but_for_a_way_back(doomed: Sequence[Path], run: Mapping[Path, Save]) -> None:
    """If the run has diverged and no finite save would be left, the newest of `doomed` that is finite stays.

    So do later ones that no job has marked as either.
    """
    finite = {path: recorded_finite(save.manifest) for path, save in run.items()}
    left = {mark for path, mark in finite.items() if path not in doomed}
    needed = False in left and True not in left
    for path in reversed(doomed):
        if needed and finite.get(path) is not False:
            _warn_once(f"Rotation leaves {path}, because the weights of later saves are not finite.")
            needed = not finite.get(path)
        else:
            try_to_delete(path)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
