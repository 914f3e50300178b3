"""The files around a save's shards, which go with it when it is rewritten."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from shardwright.checkpoint import conventions
from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.conventions import ACCELERATE, ENGINE, LATEST_FILES, TRAINER_STATE, Framework
from shardwright.checkpoint.manifest import OWN_FILES, ManifestCheck
from shardwright.runs.saves import Save, holds_shards
from shardwright.runs.selection import names_a_save
from shardwright.runs.validation.report import ValidationReport
from shardwright.serialization.weights import is_weights_file
from shardwright.storage.paths import StoragePath
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.walking import walk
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
                found.files |= _copies([entry], f"{new_tag(save)}/", check)
    entries = root.iterdir()
    if not any(
        entry.name in (*LATEST_FILES, TRAINER_STATE) or ACCELERATE.rng_rank(entry.name) is not None for entry in entries
    ):
        return found  # a tag folder that was moved away from its run
    for entry in entries:
        if entry.name in LATEST_FILES or entry.name.startswith(".") or holds_shards(entry):
            continue
        if framework is not ENGINE or (entry.is_file() and entry.size() <= SHARED_FILE):
            found.files |= _copies([entry], "", check)
        else:
            left.append(entry.name)
    if left:
        found.notes.append(f"Not copied from {root}, as no part of this save: {abbreviate(left)}.")
    return found


def files_to_move(report: ValidationReport) -> dict[str, Callable[[], Source]]:
    """The framework's files and the user's, less what only the save's own format needs."""
    save = report.save
    if save.format.tagged:
        files = auxiliary_files([save], report.framework, report.check).files
    else:
        entries = save.root.iterdir() if save.root.is_dir() else []
        others = [entry for entry in entries if not save.role_of(entry) and not entry.name.startswith(".")]
        files = _copies(others, "", report.check)
    return {
        name: make
        for name, make in files.items()
        if not (conventions.is_script(name) or is_weights_file(name) or name.startswith(f"{save.tag}/"))
    }


def _copies(entries: list[StoragePath], prefix: str, check: ManifestCheck) -> dict[str, Callable[[], Source]]:
    def copy(name: str, file: StoragePath) -> Source:
        return restricted(checked_file(file, best_records(name, file, check)), file.mode(name.count("/") + 1))

    return {name: partial(copy, name, file) for name, file in walk(entries, _inside, prefix, _MAX_DEPTH)}


def _inside(path: StoragePath) -> list[StoragePath] | None:
    """Another checkpoint that was put inside this one is left out."""
    if SCRATCH_MARK in path.name:
        return []
    if not path.is_dir():
        return None
    entries = path.iterdir()
    return [] if any(names_a_save(entry.name) for entry in entries) else entries
