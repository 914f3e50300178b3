"""From a user's path to a save's contents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright.errors import DamagedError, ShardwrightError
from shardwright.layouts.contents import Contents
from shardwright.layouts.detect import read_contents
from shardwright.runs.choose import choose_save
from shardwright.runs.saves import Save, list_saves
from shardwright.storage.addresses import Where, locate
from shardwright.storage.places import Place


@dataclass(frozen=True)
class Opened:
    """`reason` says why this save was the one taken."""

    given: Place
    save: Save
    reason: str
    contents: Contents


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
    return Opened(given, save, reason, contents)


@contextlib.contextmanager
def naming_a_whole_save(given: Place, damaged: Save | None = None) -> Iterator[None]:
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


def _around(given: Place, damaged: Save | None) -> Place:
    if damaged is None or str(damaged.root.parent).startswith(str(given)):
        return given
    return damaged.root.parent if damaged.root.name.startswith(("checkpoint-", "checkpoint_")) else damaged.root


def _looks_whole(save: Save) -> bool:
    try:
        return not read_contents(save.folder, prove=False).defects
    except ShardwrightError:
        return False
