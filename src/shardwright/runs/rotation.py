"""Deleting old checkpoints, in place of the frameworks: after the commit, on every disk, and never by halves."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.distributed.job import log
from shardwright.errors import ShardwrightError
from shardwright.runs.commit import leftovers
from shardwright.runs.saves import holds_shards
from shardwright.storage import disk
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.paths import LocalPath
from shardwright.training.saving.files import walk

# Accelerate sorts whatever it finds by the first number in the name, and resumes from the last. These sort first.
OLD = f"{SCRATCH_MARK}0-old-"
NEW = f"{SCRATCH_MARK}0-new-"
#: In a staging folder: the files around it belong to its save.
IN_PLACE = f"{SCRATCH_MARK}in-place"


def delete(path: Path) -> None:
    """Take a checkpoint out of sight in one step, then delete it. A failure is only worth a warning."""
    try:
        if os.path.lexists(path):
            disk.rename(path, path.with_name(OLD + os.urandom(4).hex()))
            disk.sync_folder(path.parent)
        for doomed in path.parent.glob(f"{OLD}*"):
            disk.remove(doomed)
    except OSError as error:
        log.warning("Could not delete %s: %s", path, error.strerror or error)


def holds_save(root: Path) -> bool:
    return root.is_dir() and any(
        SCRATCH_MARK not in folder.name and holds_shards(LocalPath(folder)) for folder in root.iterdir()
    )


def is_torn(root: Path) -> bool:
    """Whether all that a checkpoint folder has of its save is what a crash left."""
    stagings = leftovers([root]).values()
    if not stagings or holds_save(root):
        return False
    return any((staging / IN_PLACE).exists() for staging in stagings) or not any(walk(root))


def rotate(folder: Path, pattern: str, keep: int, protected: Collection[Path], *, by_time: bool) -> None:
    """Leave `keep` of the checkpoints whose names match `pattern`, which captures their number."""
    matches = {path: re.fullmatch(pattern, path.name) for path in folder.iterdir() if path.is_dir()}
    numbers = {path: int(match[1]) for path, match in matches.items() if match}
    safe = {os.path.realpath(path) for path in protected}
    others = [path for path in numbers if os.path.realpath(path) not in safe]
    torn = [path for path in others if is_torn(path)]
    whole = sorted(set(others) - set(torn), key=lambda path: (_age(path) if by_time else 0, numbers[path]))
    for path in torn + whole[: max(len(numbers) - len(torn) - keep, 0)]:
        delete(path)
    for leftover in folder.glob(f"{NEW}*"):
        if re.fullmatch(pattern, leftover.name.removeprefix(NEW)):
            delete(leftover)


def _age(root: Path) -> float:
    """When it was saved. A folder's own time will not do: any later file in it changes that."""
    for file in root.glob(f"*/{manifest.NAME}"):
        with contextlib.suppress(ShardwrightError):
            return manifest.decode(LocalPath(file).read_bytes(), file).created
    state = root / "trainer_state.json"
    return state.stat().st_mtime if state.exists() else 0
