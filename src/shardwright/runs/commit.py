"""The two-phase commit of a job's save: from a staging folder to a visible save, in steps that a later job can finish.

A staging folder is laid out like the folder it is for: tag folders, the framework's files and `latest`. Its last file
is a marker. No disk publishes until every disk has the marker, so after a crash either the old save is untouched on all
of them, or the new one can be finished on all of them.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright import formats
from shardwright.checkpoint import manifest
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.manifest import OWN_FILES
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs import owners
from shardwright.runs.saves import holds_shards
from shardwright.storage import disk
from shardwright.storage.documents import JsonFormat
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.renames import inherit_access, make_folders, rename_all, swap_in, sync_parents, sync_tree
from shardwright.storage.scratch import SCRATCH_MARK, discard, relative_files
from shardwright.storage.sinks import FileSink, writing
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Raw

_READY = f"{SCRATCH_MARK}ready"
_REPLACED = f"{SCRATCH_MARK}replaced"
_BY_FILES = f"{SCRATCH_MARK}by-files"
_LINKED = f"{SCRATCH_MARK}linked-"
_STAGING = re.compile(re.escape(SCRATCH_MARK) + "save-([0-9a-f]{32})")
#: In a staging folder: the files around it belong to its save.
IN_PLACE = f"{SCRATCH_MARK}in-place"


@dataclass(frozen=True)
class _Ready:
    tags: list[str]


_READY_MARKER = JsonFormat(_Ready, "the marker of a staged save", "Delete its folder to go on from the save before.")


def staging_name(save_id: str) -> str:
    """The hidden folder, beside `latest`, in which a save is written until it is whole."""
    return f"{SCRATCH_MARK}save-{save_id}"


def staged_whole(root: Path) -> Path:
    """Where a new checkpoint folder is written. Its name is in hex, since Lightning finds saves by a part of theirs."""
    name = os.fsencode(root.name)
    return root.with_name(owners.NEW + (name.hex() if len(name) <= 100 else f"{zlib.crc32(name):08x}"))


def name_of_staged(staging: Path) -> str:
    """The name that `staged_whole` stands for. One that is not in hex stands for itself."""
    name = staging.name.removeprefix(owners.NEW)
    return os.fsdecode(bytes.fromhex(name)) if re.fullmatch("([0-9a-f]{2})+", name) else name


def unfinished(root: StoragePath) -> dict[str, StoragePath]:
    """The staging folders of the saves into `root` that are being written or were interrupted, by id."""
    matches = ((_STAGING.fullmatch(entry.name), entry) for entry in (root.iterdir() if root.is_dir() else ()))
    return {match[1]: entry for match, entry in matches if match}


def stage_tag(staging: Path, root: Path, tag: str, save_id: str) -> None:
    """Make the folder for a tag's files, as private as the one that it will replace. Every rank calls it.

    Where the tag is a link, the files must end on the disk that it leads to. So they are staged there too.
    """
    folder, target = staging / tag, Path(os.path.realpath(root / tag))
    if target != Path(os.path.realpath(root), tag):
        beside = target.with_name(f".{target.name[:40]}{_LINKED}{save_id}")
        os.makedirs(folder.parent, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.symlink_to(beside)
        folder = beside
    os.makedirs(folder, exist_ok=True)
    if target.is_dir():
        disk.copy_access(target, folder)


def _linked(staging: Path) -> list[Path]:
    """The links in a staging folder that `stage_tag` has made."""
    return [path for path in staging.rglob("*") if path.is_symlink() and _LINKED in os.readlink(path)]


def remove_staging(staging: Path) -> None:
    for link in _linked(staging):
        disk.remove(link.resolve())
    disk.remove(staging)


def write_staged(path: Path, data: bytes, shown: Path) -> None:
    """Write and sync a small file in a folder that nobody reads yet."""
    with writing(shown):
        disk.remove(path)
    run([CopyItem(Raw(data), FileSink(path, shown))])


def mark_ready(staging: Path, tags: Sequence[str], shown: Path) -> None:
    """Make the staged names durable, then say so. Its files must be synced already."""
    with writing(shown):
        sync_tree(staging)
        for linked in _linked(staging):
            sync_tree(linked.resolve())
            disk.sync_folder(linked.resolve().parent)
        draft = staging / f"{_READY}-draft"
        write_staged(draft, _READY_MARKER.encode(_Ready(list(tags))), shown)
        disk.rename(draft, staging / _READY)
        sync_parents(staging)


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
        marker = _READY_MARKER.decode((staging / _READY).read_bytes(), staging / _READY)
        if not os.path.lexists(root) and _becomes(staging, root):
            return
        for index, tag in enumerate(marker.tags):
            _publish_tag(staging, root, tag, save_id, index)
        moved = sorted(set(relative_files(staging)) - {LATEST})
        rename_all([(staging / name, root / name) for name in moved], root)
        if (staging / LATEST).exists():
            rename_all([(staging / LATEST, root / LATEST)], root)
    with contextlib.suppress(OSError):  # the save is whole; the next one sweeps up
        for replaced in staging.glob(f"{_REPLACED}*"):  # NFS refuses while anything has one of its files open
            disk.remove(replaced)
        disk.remove(staging)


def _publish_tag(staging: Path, root: Path, tag: str, save_id: str, index: int) -> None:
    new, target, home, replaced = staging / tag, root / tag, staging, f"{_REPLACED}{index}-"
    if linked := new.is_symlink():
        new, target, replaced = new.resolve(), target.resolve(), f"{_REPLACED}{index}-{save_id}-"
        home = new.parent
    aside = home / f"{replaced}{os.urandom(4).hex()}"
    begun = staging / f"{_BY_FILES}{index}"
    if _id_in(new) == save_id:
        make_folders(target.parent)
        if begun.exists() or not _rename_folder(new, target, aside):
            _move_files(new, target, aside, begun)
    elif _id_in(target) != save_id:
        advice = f"Try again. If it is lost, delete {staging} to go on from the save before."
        raise DamagedError("the new save's manifest cannot be read", file=root / tag, advice=advice)
    sync_parents(target.parent, target.parent if linked else root)
    if begun.exists():
        disk.remove(new)
    elif os.path.lexists(new):
        disk.rename(new, aside)
    for old in home.glob(f"{replaced}*"):
        _carry_over(old, target)
        if linked:
            discard(old)
    if linked:
        disk.remove(staging / tag)


def _rename_folder(new: Path, target: Path, aside: Path) -> bool:
    """False, with nothing moved, on a mounted bucket that renames only files."""
    try:
        if os.path.lexists(target):
            inherit_access(target, new)
            swap_in(new, target, aside)
        else:
            disk.rename(new, target)
    except OSError as error:
        if disk.refuses_folders(error):
            return False
        raise
    return True


def _move_files(new: Path, target: Path, aside: Path, begun: Path) -> None:
    """Publish a tag folder file by file, with its manifest last.

    An earlier save's files all leave first, so that no reader finds a mixture. `begun` records that they have.
    """
    if not begun.exists():
        old = [name for name in relative_files(target) if _is_of_a_save(name.partition("/")[0])]
        old.sort(key=lambda name: name != manifest.NAME)
        rename_all([(target / name, aside / name) for name in old], aside)
        make_folders(target)
        sync_tree(target)
        write_staged(begun, b"", target)
        disk.sync_folder(begun.parent)
    for names in (sorted(set(relative_files(new)) - {manifest.NAME}), [manifest.NAME]):
        rename_all([(new / name, target / name) for name in names], target)


def _is_of_a_save(name: str) -> bool:
    """Whether an entry of a tag folder is not the script's own."""
    role = formats.role_of(name)
    return bool(role and (role.shard or role.optimizer)) or name in OWN_FILES or SCRATCH_MARK in name


def _becomes(staging: Path, root: Path) -> bool:
    """False if the script has just made `root` itself, to add files of its own, or the folder cannot be renamed."""
    disk.remove(staging / _READY)
    disk.remove(owners.lock_file(staging))
    try:
        disk.rename(staging, root)
    except OSError as error:
        if disk.refuses_folders(error):
            make_folders(root)
        if root.is_dir():
            return False
        raise
    disk.sync_folder(root.parent)
    return True


def _carry_over(old: Path, new: Path, *, top: bool = True) -> None:
    """Keep what the script has put in a tag folder, as DeepSpeed does. Only the earlier save itself goes."""
    if old.is_symlink() or not old.is_dir():
        return
    for entry in list(old.iterdir()):
        name = entry.name
        if top and _is_of_a_save(name):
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
    """The staging folders in `roots` that no live job is writing, by the id of their save."""
    found: dict[str, Path] = {}
    for root in roots:
        with contextlib.suppress(ShardwrightError):  # whoever reads or writes there will say why it cannot be listed
            found |= {key: root / path.name for key, path in unfinished(LocalPath(root)).items()}
    return {key: staging for key, staging in found.items() if not owners.is_owned(staging)}


def sweep(root: Path) -> None:
    """Give back the space of the saves into `root` that will never be finished."""
    for staging in leftovers([root]).values():
        if not owners.may_be_owned(staging):
            with contextlib.suppress(OSError):  # it only takes space
                remove_staging(staging)
    owners.sweep(root)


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
        return (staging.parent / LATEST).stat().st_mtime_ns > (staging / _READY).stat().st_mtime_ns
    except OSError:
        return False


def finishable(states: Sequence[dict[str, bool]]) -> set[str]:
    """The saves that every disk which knows of them can finish."""
    return {key for state in states for key in state} - {key for state in states for key in state if not state[key]}


def finish(staging: Path, save_id: str, claim: str) -> bool:
    """Publish an interrupted save. Of the processes that call this with one `claim`, the first on each disk does."""
    with writing(staging.parent):
        try:
            disk.make_folder(staging / f"{SCRATCH_MARK}claim-{claim}")
        except (FileExistsError, FileNotFoundError):
            return False
    if ready := (staging / _READY).exists():
        publish_staged(staging, staging.parent, save_id)
    return ready


def _holds_save(root: Path) -> bool:
    return root.is_dir() and any(
        SCRATCH_MARK not in folder.name and holds_shards(LocalPath(folder)) for folder in root.iterdir()
    )


def is_torn(root: Path) -> bool:
    """Whether all that a checkpoint folder has of its save is what a crash left."""
    stagings = leftovers([root]).values()
    if not stagings or _holds_save(root):
        return False
    return any((staging / IN_PLACE).exists() for staging in stagings) or not any(relative_files(root))
