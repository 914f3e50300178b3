"""From a staging folder to a save that can be seen, in steps that a later job can finish.

A staging folder is laid out like the folder it is for: tag folders, the framework's files and `latest`. Its last file
is a marker. No disk publishes until every disk has the marker, so after a crash either the old save is untouched on all
of them, or the new one can be finished on all of them.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.distributed import job
from shardwright.distributed.channel import Channel
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.storage import disk
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.documents import require_version
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import writing
from shardwright.training.saving import files

_READY = f"{SCRATCH_MARK}ready"
_READY_VERSION = 1
_REPLACED = f"{SCRATCH_MARK}replaced"


def mark_ready(staging: Path, tags: Sequence[str], shown: Path) -> None:
    """Make the staged names durable, then say so. Its files must be synced already."""
    with writing(shown):
        for folder, _, _ in os.walk(staging, topdown=False):
            disk.sync_folder(Path(folder))
        draft = staging / f"{_READY}-draft"
        files.write_small(draft, json.dumps({"version": _READY_VERSION, "tags": list(tags)}).encode(), shown)
        disk.rename(draft, staging / _READY)
        files.sync_names(staging)


def withdraw(*stagings: Path) -> None:
    """Take the marker back. Every disk must do so before any deletes its part, or the rest would seem finishable."""
    for staging in stagings:
        if (staging / _READY).exists():
            with writing(staging.parent):
                disk.remove(staging / _READY)
                disk.sync_folder(staging)


def publish_staged(staging: Path, root: Path, save_id: str) -> None:
    """Move a ready staging folder's contents into `root`. If it is cut short, it can be run again."""
    with writing(root):
        marker = json.loads((staging / _READY).read_bytes())
        require_version(marker["version"], _READY_VERSION, staging / _READY)
        if not os.path.lexists(root) and _becomes(staging, root):
            return
        for index, tag in enumerate(marker["tags"]):
            aside = staging / f"{_REPLACED}{index}-{os.urandom(4).hex()}"
            if _id_in(staging / tag) == save_id:
                files.make_folders((root / tag).parent)
                _swap(staging / tag, root / tag, aside)
            elif _id_in(root / tag) != save_id:
                advice = f"Try again. If it is lost, delete {staging} to go on from the save before."
                raise DamagedError("the new save's manifest cannot be read", file=root / tag, advice=advice)
            files.sync_names((root / tag).parent, root)
            if os.path.lexists(staging / tag):
                disk.rename(staging / tag, aside)
            for replaced in staging.glob(f"{_REPLACED}{index}-*"):
                _carry_over(replaced, root / tag)
        moved = sorted(set(files.walk(staging)) - {"latest"})
        for name in moved:
            files.make_folders((root / name).parent)
            disk.rename(staging / name, root / name)
        for folder in {(root / name).parent for name in moved}:
            files.sync_names(folder, root)
        if (staging / "latest").exists():
            disk.rename(staging / "latest", root / "latest")
            disk.sync_folder(root)
    with contextlib.suppress(OSError):  # the save is whole; the next one sweeps up
        for replaced in staging.glob(f"{_REPLACED}*"):  # NFS refuses while anything has one of its files open
            disk.remove(replaced)
        disk.remove(staging)


def _becomes(staging: Path, root: Path) -> bool:
    """False if the script has just made `root` itself, to add files of its own."""
    disk.remove(staging / _READY)
    try:
        disk.rename(staging, root)
    except OSError:
        if root.is_dir():
            return False
        raise
    disk.sync_folder(root.parent)
    return True


def _swap(new: Path, target: Path, aside: Path) -> None:
    """What had the name is left at `new`, or at `aside` where the filesystem cannot exchange names."""
    if not os.path.lexists(target):
        disk.rename(new, target)
    elif not disk.exchange(new, target):
        disk.rename(target, aside)
        try:
            disk.rename(new, target)
        except OSError:
            disk.rename(aside, target)
            raise


def _carry_over(old: Path, new: Path, *, top: bool = True) -> None:
    """Keep what the script has put in a tag folder, as DeepSpeed does. Only the earlier save itself goes."""
    if old.is_symlink() or not old.is_dir():
        return
    for entry in list(old.iterdir()):
        name = entry.name
        if top and (is_shard_name(name) or name in (manifest.NAME, "offloaded_tensors") or SCRATCH_MARK in name):
            continue
        if not os.path.lexists(new / name):
            disk.rename(entry, new / name)
            disk.sync_folder(new)
        elif (new / name).is_dir():
            _carry_over(entry, new / name, top=False)


def _id_in(folder: Path) -> str | None:
    try:
        found = manifest.read(LocalPath(folder))
    except ShardwrightError:
        return None
    return found.id if found else None


def leftovers(roots: Iterable[Path]) -> dict[str, Path]:
    """The staging folders in `roots`, by the id of their save."""
    found: dict[str, Path] = {}
    for root in roots:
        with contextlib.suppress(ShardwrightError):  # whoever reads or writes there will say why it cannot be listed
            found |= {key: root / path.name for key, path in manifest.unfinished(LocalPath(root)).items()}
    return found


def readiness(stagings: dict[str, Path]) -> dict[str, bool]:
    """For each interrupted save that has anything left here, whether this disk could finish it."""
    states = {}
    for save_id, staging in stagings.items():
        if (staging / _READY).exists():
            states[save_id] = not _superseded(staging)
        elif any(names for _, _, names in os.walk(staging)):
            states[save_id] = False
    return states


def _superseded(staging: Path) -> bool:
    """Whether a job without Shardwright has saved here since, or someone has edited `latest`."""
    try:
        return (staging.parent / "latest").stat().st_mtime_ns > (staging / _READY).stat().st_mtime_ns
    except OSError:
        return False


def finishable(states: Sequence[dict[str, bool]]) -> set[str]:
    """The saves that every disk which knows of them can finish."""
    return {key for state in states for key in state} - {key for state in states for key in state if not state[key]}


def recover(roots: Iterable[Path], channel: Channel) -> None:
    """Finish the commits into `roots` that a crash interrupted. Every rank calls it; usually nothing is written."""
    stagings = leftovers(roots)
    what = "finishing an interrupted save"
    chosen, claim = channel.decide(
        lambda: readiness(stagings), lambda states: (finishable(states), os.urandom(4).hex()), what
    )

    def finish() -> None:
        for save_id in sorted(chosen & stagings.keys()):
            staging = stagings[save_id]
            with writing(staging.parent):
                try:
                    disk.make_folder(staging / f"{SCRATCH_MARK}claim-{claim}")  # one rank on each disk wins
                except (FileExistsError, FileNotFoundError):
                    continue
            if (staging / _READY).exists():
                publish_staged(staging, staging.parent, save_id)
                job.log.info("Finished the interrupted save in %s.", staging.parent)

    if chosen:
        channel.together(finish, what)
