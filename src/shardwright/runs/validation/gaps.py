"""Why some ranks' shards may be absent, and where they may be."""

from __future__ import annotations

from dataclasses import replace

from shardwright.checkpoint.conventions import STEP_TAG, TRAINER_STAGING
from shardwright.checkpoint.findings import Finding
from shardwright.checkpoint.format import MissingRanks
from shardwright.errors import ShardwrightError
from shardwright.runs.saves import Save, siblings
from shardwright.storage.paths import StoragePath
from shardwright.text import command, format_ranks, pluralize


def explain_gap(save: Save, gap: MissingRanks, ranks: int) -> Finding:
    """The gap's finding, with the next step that suits it best."""
    found, present = gap.finding, gap.present
    for folder in _nearby(save) if gap.example else ():
        if (folder / str(gap.example)).is_file():
            advice = f"{gap.example} is in {folder}, which seems to be another part of this save. Join the two."
            return replace(found, advice=advice, command=command("gather", save.folder, folder, "OUT"))
    if node := _node_size(present, ranks):
        advice = (
            f"The gap looks like other nodes' disks: ranks {format_ranks(present)} are what "
            f"{pluralize(len(present) // node, 'node')} of {ranks // node} would write with no shared filesystem. "
            "Gather the rest, or name where it is with --also."
        )
        return replace(found, advice=advice, command=gather_command(save))
    advice = "The save was cut short, or files were deleted or never copied. Restore them, or use an earlier save."
    return replace(found, advice=advice)


def gather_command(save: Save) -> str:
    return command("gather", "--hostfile", "HOSTFILE", save.path, "OUT")


def _node_size(present: set[int], ranks: int) -> int | None:
    """The most ranks to a node for which every node is either all here or all absent."""
    if len(present) == 1 or (present and present == set(range(len(present))) and ranks == 2 * len(present)):
        return len(present)
    for size in range(min(len(present), 16), 1, -1):
        if ranks % size == 0 and len(present) == size * len({rank // size for rank in present}):
            return size
    return None


def _nearby(save: Save) -> list[StoragePath]:
    """Where else ranks have been known to put this save: a staging folder, or a run folder of their own."""
    inside = save.tag if save.path == save.folder else save.name
    found = [save.root.parent / f"{TRAINER_STAGING}{save.root.name}" / save.tag]
    if STEP_TAG.match(save.tag):  # a fixed tag would find the run's other saves
        found += [other / save.tag for other in siblings(save.root)]
    found += [other / inside for other in siblings(save.run)]
    return [folder for folder in found if folder != save.folder and _complements(folder, save)]


def _complements(other: StoragePath, save: Save) -> bool:
    """A sibling that has all of our optimizer files too is another run, or a copy."""
    if not other.is_dir():
        return False
    try:
        ours = [file.name for file in save.shards() if (role := save.format.role_of(file.name)) and role.optimizer]
        return not ours or not all((other / name).is_file() for name in ours)
    except ShardwrightError:
        return False
