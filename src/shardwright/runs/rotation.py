"""Deleting old checkpoints, in place of the frameworks: after the commit, on every disk, and never by halves."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Collection
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.checkpoint.conventions import TRAINER, TRAINER_STATE, Framework
from shardwright.errors import ShardwrightError
from shardwright.runs.commit import NEW, is_torn
from shardwright.storage.paths import LocalPath
from shardwright.storage.scratch import delete, empty_trash


def try_to_delete(path: Path) -> None:
    """Delete a checkpoint inside a job, where a failure is only worth a warning."""
    try:
        delete(path)
        empty_trash(path.parent)
    except OSError as error:
        logging.getLogger("shardwright").warning("Could not delete %s: %s", path, error.strerror or error)


def rotate(folder: Path, framework: Framework, keep: int, protected: Collection[Path]) -> None:
    """Leave `keep` of the checkpoints that have the framework's numbered names."""
    numbers = {
        path: n for path in folder.iterdir() if (n := framework.number_of(path.name)) is not None and path.is_dir()
    }
    safe = {os.path.realpath(path) for path in protected}
    others = [path for path in numbers if os.path.realpath(path) not in safe]
    torn = [path for path in others if is_torn(path)]
    whole = sorted(set(others) - set(torn), key=lambda path: (_age(path) if framework is TRAINER else 0, numbers[path]))
    for path in torn + whole[: max(len(numbers) - len(torn) - keep, 0)]:
        try_to_delete(path)
    for leftover in folder.glob(f"{NEW}*"):
        if framework.number_of(leftover.name.removeprefix(NEW)) is not None:
            try_to_delete(leftover)


def _age(root: Path) -> float:
    """When it was saved. A folder's own time will not do: any later file in it changes that."""
    for file in root.glob(f"*/{manifest.NAME}"):
        with contextlib.suppress(ShardwrightError):
            return manifest.decode(LocalPath(file).read_bytes(), file).created
    state = root / TRAINER_STATE
    return state.stat().st_mtime if state.exists() else 0
