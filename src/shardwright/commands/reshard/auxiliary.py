"""The files around the shards, which go to the new folder too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.conventions import ACCELERATE, ENGINE, LATEST_FILES, TRAINER_STATE, Framework
from shardwright.checkpoint.manifest import OWN_FILES, ManifestCheck
from shardwright.runs.saves import Save, holds_shards
from shardwright.runs.selection import names_a_save
from shardwright.storage.paths import StoragePath
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.tensors import Source
from shardwright.text import abbreviate
from shardwright.transfer.sources import checked_file, restricted

#: In a folder that many saves share, a larger file is taken to belong to none of them.
SHARED_FILE = 64 << 20
_MAX_DEPTH = 8


@dataclass
class AuxiliaryFiles:
    """What is copied. `files` are by their path from the new `latest`."""

    files: dict[str, Callable[[], Source]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def new_tag(save: Save) -> str:
    return save.tag.removesuffix("_universal") or save.tag


def auxiliary_files(saves: list[Save], framework: Framework, check: ManifestCheck) -> AuxiliaryFiles:
    """A framework's folder belongs to one save, and is copied whole. A bare engine's may hold anything."""
    found, root, left = AuxiliaryFiles(), saves[0].root, []
    for save in saves:
        for entry in save.folder.iterdir():
            if not save.format.role_of(entry.name) and entry.name not in OWN_FILES:
                found.files |= dict(_walk(entry, f"{new_tag(save)}/{entry.name}", check))
    entries = root.iterdir()
    if not any(
        entry.name in (*LATEST_FILES, TRAINER_STATE) or ACCELERATE.rng_rank(entry.name) is not None for entry in entries
    ):
        return found  # a tag folder that was moved away from its run
    for entry in entries:
        if entry.name in LATEST_FILES or entry.name.startswith(".") or holds_shards(entry):
            continue
        if framework is not ENGINE or (entry.is_file() and entry.size() <= SHARED_FILE):
            found.files |= dict(_walk(entry, entry.name, check))
        else:
            left.append(entry.name)
    if left:
        found.notes.append(f"Not copied from {root}, as no part of this save: {abbreviate(left)}.")
    return found


def files_inside(save: Save) -> dict[str, Callable[[], Source]]:
    """What else lies in the folder of a save without a tag."""
    entries = save.root.iterdir() if save.root.is_dir() else []
    others = [entry for entry in entries if not save.role_of(entry) and not entry.name.startswith(".")]
    return {name: make for entry in others for name, make in _walk(entry, entry.name, ManifestCheck())}


def _walk(
    path: StoragePath, name: str, check: ManifestCheck, depth: int = 0
) -> Iterator[tuple[str, Callable[[], Source]]]:
    if SCRATCH_MARK in path.name or depth > _MAX_DEPTH:
        return
    if not path.is_dir():
        yield (
            name,
            lambda: restricted(checked_file(path, best_records(name, path, check)), path.mode(name.count("/") + 1)),
        )
        return
    entries = path.iterdir()
    if not any(names_a_save(entry.name) for entry in entries):
        for entry in entries:  # and so not another checkpoint that was put inside this one
            yield from _walk(entry, f"{name}/{entry.name}", check, depth + 1)
