"""The pieces of one save among several sources, each of which may be a run's folder, a checkpoint's or a tag's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import ENGINE, LATEST, LATEST_FILES
from shardwright.checkpoint.format import Format
from shardwright.errors import NotFoundError, UsageError
from shardwright.runs.saves import holds_shards, save_at
from shardwright.runs.selection import choose_save
from shardwright.runs.union import UnitedSave, files_below, unite_folders, unite_whole_folders
from shardwright.storage.paths import StoragePath
from shardwright.storage.union import UnionPath, in_parallel


class Pieces(NamedTuple):
    """A save, and where its files lie.

    Attributes:
        folders: Each source's folder with shards.
        roots: Those with the framework's files. Empty if the shards were moved away from them.
    """

    united: UnitedSave
    folders: Sequence[StoragePath]
    roots: Sequence[StoragePath]

    def tag(self, step: int | None) -> str:
        """The name of the shards' folder in a copy of the checkpoint. Empty if they lie in the checkpoint's own."""
        tag, *others = {folder.name for folder in self.folders}
        loose = others or not (self.roots or "step" in tag or conventions.is_fixed_tag(tag) or "checkpoint" in tag)
        return self.united.save.format.tag_for(ENGINE, step) if loose or not self.united.prefix else tag


def find_pieces(sources: Sequence[StoragePath], tag: str | None) -> Pieces:
    own = [save for save in in_parallel(save_at, sources) if save]
    if own and not own[0].format.tagged and tag in (None, own[0].tag):
        return _whole_folders(sources, own[0].format)
    if not own and any(source.iterdir() for source in sources):
        save = choose_save(UnionPath(sources), tag).save
        if not save.format.tagged:
            return _whole_folders([layer for layer in save.folder.layers if layer.is_dir()], save.format)
    folders, roots = _tag_folders(sources, tag)
    return Pieces(unite_folders(folders, roots, partial(_auxiliary_files, tag=folders[0].name)), folders, roots)


def _whole_folders(folders: Sequence[StoragePath], format: Format) -> Pieces:
    if not folders:
        raise UsageError("a checkpoint that is one file has no pieces to gather", advice="Copy the file.")
    return Pieces(unite_whole_folders(folders, format), folders, folders)


def _auxiliary_files(root: StoragePath, tag: str) -> dict[str, StoragePath]:
    """Folders come along only from a folder that holds just this save, or as an Accelerator's other models."""
    files = {name: file for name, file in files_below(root, depth=0).items() if name not in LATEST_FILES}
    for entry in root.iterdir():
        own = conventions.is_numbered_folder(root.name) or conventions.is_model_tag(entry.name)
        if own and entry.name != tag and not entry.name.startswith(".") and entry.is_dir():
            files |= files_below(entry, f"{entry.name}/")
    return files


def _tag_folders(sources: Sequence[StoragePath], tag: str | None) -> tuple[list[StoragePath], list[StoragePath]]:
    """Each source's folder for the save, and those of their parents that hold the framework's files."""
    direct = in_parallel(holds_shards, sources)
    folders = [source for source, is_tag in zip(sources, direct, strict=True) if is_tag]
    roots = [folder.parent for folder in folders]
    if not any((root / LATEST).is_file() for root in roots):
        roots = []
    above = [source for source, is_tag in zip(sources, direct, strict=True) if not is_tag and source.iterdir()]
    if tag is not None and any(folder.name != tag for folder in folders):
        raise NotFoundError(f"is not the save {tag!r}", file=folders[0], advice="Name the folder above it.")
    if above:
        save = choose_save(UnionPath(above), folders[0].name if folders else tag).save
        folders += [layer for layer in save.folder.layers if layer.is_dir()]
        roots += [layer for layer in save.root.layers if layer.is_dir()]
    if not folders:
        raise NotFoundError("holds no checkpoint", file=sources[0], advice="Check the paths.")
    return folders, roots
