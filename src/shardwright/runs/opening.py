"""From a user's path to a save's contents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright.checkpoint import manifest
from shardwright.checkpoint.state import ZeroState
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.runs.saves import Save, list_saves
from shardwright.runs.selection import choose_save
from shardwright.storage.addresses import Where, locate
from shardwright.storage.paths import StoragePath


@dataclass(frozen=True)
class Opened:
    """`reason` says why this save was the one taken."""

    given: StoragePath
    save: Save
    reason: str
    contents: ZeroState


def open_save(
    where: Where, tag: str | None = None, *, also: Sequence[Where] = (), tolerate_defects: bool = False
) -> Opened:
    """Open the save that a path means. If it is damaged, fail: another is named, never taken in its place."""
    given = locate(where, also)
    with naming_a_whole_save(given):
        save, reason = choose_save(given, tag)
    with naming_a_whole_save(given, save):
        contents = read_contents(save.folder)
        if contents.defects and not tolerate_defects:
            raise contents.defects[0]
        _hold_to_manifest(save)
    return Opened(given, save, reason, contents)


def _hold_to_manifest(save: Save) -> None:
    """Shards of two runs can agree in every size and step. If none is the manifest's, it is only out of date."""
    record = manifest.read(save.folder)
    if record is None:
        return
    here = [entry for entry in save.folder.iterdir() if is_shard_name(entry.name) and entry.name in record.files]
    foreign = [file for file in here if manifest.differs(record.files[file.name], file)]
    if 0 < len(foreign) < len(here):
        cause = "is not the file that the manifest lists: it is from another save, or was altered"
        advice = f"Bring together the files of one save. If you changed it on purpose, delete {manifest.NAME}."
        raise DamagedError(cause, file=foreign[0], advice=advice, code="shards-mixed")


@contextlib.contextmanager
def naming_a_whole_save(given: StoragePath, damaged: Save | None = None) -> Iterator[None]:
    """Add to the advice for any damage found in the block the newest save nearby whose structure is whole."""
    try:
        yield
    except DamagedError as error:
        with contextlib.suppress(ShardwrightError):
            for save in reversed(list_saves(_around(given, damaged))):
                if (damaged is None or str(save.folder) != str(damaged.folder)) and _looks_whole(save):
                    error.advice += f" The newest save that looks whole is {save.folder}."
                    break
        raise


def _around(given: StoragePath, damaged: Save | None) -> StoragePath:
    if damaged is None or str(damaged.root.parent).startswith(str(given)):
        return given
    return damaged.root.parent if damaged.root.name.startswith(("checkpoint-", "checkpoint_")) else damaged.root


def _looks_whole(save: Save) -> bool:
    try:
        return not read_contents(save.folder, match_by_value=False).defects
    except ShardwrightError:
        return False
