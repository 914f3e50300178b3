"""Which files belong to a checkpoint. Whatever else lies in its folder is the user's."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import LATEST_FILES, TRAINER_STATE
from shardwright.checkpoint.manifest import OWN_FILES, ManifestCheck
from shardwright.errors import ShardwrightError
from shardwright.runs.saves import Save
from shardwright.serialization.weights import is_weights_file
from shardwright.storage.paths import local
from shardwright.storage.walking import walk

_WITH_OPTIMIZER = ("rng", "scheduler", "scaler", "sampler", "dl_state_dict")


@dataclass(frozen=True)
class Holdings:
    """What a checkpoint's folder holds. `ours` ends with the tag folders, so that a checkpoint which is half removed is
    still seen to be one.
    """

    ours: list[Path]
    foreign: list[Path]


def holdings(saves: list[Save], check: ManifestCheck) -> Holdings:
    """`saves` are those of one checkpoint."""
    top, folders = local(saves[0].path), [local(save.folder) for save in saves]
    if not saves[0].format.tagged:
        return _inside(saves[0], top, "", check)
    ours: list[Path] = []
    foreign: list[Path] = []
    for entry in entries(top) if top not in folders else ():
        if entry not in folders:
            recognised = not os.path.isdir(entry) and _is_the_jobs(entry, check)
            (ours if recognised else foreign).append(entry)
    for folder in folders:
        inside = entries(folder)
        strangers = [entry for entry in inside if not (formats.role_of(entry.name) or entry.name in OWN_FILES)]
        ours += [entry for entry in inside if entry not in strangers] if strangers else [folder]
        foreign += strangers
    return Holdings(ours, foreign)


def _inside(save: Save, folder: Path, prefix: str, check: ManifestCheck) -> Holdings:
    """For a save whose shards and framework's files share a folder. Its shards come last."""
    held = Holdings([], [])
    for entry in sorted(entries(folder), key=lambda entry: bool(save.format.role_of(prefix + entry.name))):
        role = save.format.role_of(prefix + entry.name)
        if not os.path.isdir(entry):
            (held.ours if role or (not prefix and _is_the_jobs(entry, check)) else held.foreign).append(entry)
        elif role and not role.shard and not os.path.islink(entry):
            below = _inside(save, entry, f"{prefix}{entry.name}/", check)
            held.ours.extend(below.ours)
            held.foreign.extend(below.foreign)
        else:
            held.foreign.append(entry)
    return held if held.foreign else Holdings([folder], [])


def _is_the_jobs(file: Path, check: ManifestCheck) -> bool:
    """Whether the job wrote this file beside the shards. A manifest says so exactly; without one, its name must."""
    name = file.name
    if name in LATEST_FILES or conventions.is_script(name) or conventions.is_loaded(name):
        return True
    if check.manifest:
        return check.vouches_for(name) is not None
    if name != "README.md":
        return conventions.is_auxiliary(name)
    with (
        contextlib.suppress(OSError),
        file.open("rb") as card,
    ):  # PEFT writes a model card, ahead of the Trainer's state
        is_pefts = re.match(rb"---\n(.+\n)*?library_name: peft\n", card.read(4096))
        return bool(is_pefts) and last_written([file]) <= last_written([file.with_name(TRAINER_STATE)])
    return False


def optimizer_shards(saves: list[Save]) -> list[Path]:
    if not saves[0].format.tagged:
        return _resume_state(saves[0])
    inside = [entry for save in saves for entry in entries(local(save.folder))]
    return [e for e in inside if (role := formats.role_of(e.name)) and role.optimizer]


def weight_shards(save: Save) -> list[Path]:
    """The shards that a file of the weights could replace. A tag folder's have its header, and a model's files load."""
    roles = {} if save.format.tagged else {local(file): save.role_of(file) for file in save.shards()}
    shards = [file for file, role in roles.items() if role and not role.optimizer and not is_weights_file(file.name)]
    linked = any(os.path.islink(file.parent) for file in roles)
    return [] if linked else sorted(shards)


def _resume_state(save: Save) -> list[Path]:
    """The optimizer's files, after those that are saved only with them. Without all these, a save is a whole one of
    weights only.
    """
    shards = [local(file) for file in save.shards() if (role := save.role_of(file)) and role.optimizer]
    beside = [entry for entry in entries(local(save.folder)) if conventions.state_kind(entry.name) in _WITH_OPTIMIZER]
    linked = any(os.path.islink(shard.parent) for shard in shards)  # what lies behind a link is not ours to delete
    return [*beside, *shards] if shards and not linked else []


def entries(folder: Path, *, if_allowed: bool = False) -> list[Path]:
    """Empty if the folder is gone: another node may be pruning too. One that cannot be listed may hold anything."""
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        gone = error.errno in (errno.ENOENT, errno.ENOTDIR) or (error.errno == errno.ESTALE and _is_gone(folder))
        if gone or (if_allowed and isinstance(error, PermissionError)):
            return []
        advice = "Check its permissions and the disk that holds it, then prune again."
        cause = f"cannot be read: {error.strerror}"
        raise ShardwrightError(cause, file=folder, advice=advice, code="unreadable") from error


def _is_gone(folder: Path) -> bool:
    return folder not in entries(folder.parent)


def files_and_links(paths: Iterable[Path]) -> Iterator[Path]:
    """Those among the paths and below them. Links are not followed."""

    def inside(path: Path) -> list[Path] | None:
        return entries(path, if_allowed=True) if os.path.isdir(path) and not os.path.islink(path) else None

    return (path for _, path in walk(paths, inside))


def size_of(paths: Iterable[Path]) -> int:
    return sum(status.st_size for status in _file_statuses(paths))


def last_written(paths: Iterable[Path]) -> float:
    return max((status.st_mtime for status in _file_statuses(paths)), default=0.0)


def _file_statuses(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in files_and_links(paths):
        with contextlib.suppress(OSError):
            if not path.is_dir():
                yield path.lstat()
