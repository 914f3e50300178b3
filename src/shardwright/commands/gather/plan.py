"""Which save the sources hold, and which copy of each of its files to take."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.conventions import LATEST, LATEST_FILES
from shardwright.checkpoint.findings import Finding
from shardwright.checkpoint.format import Format
from shardwright.checkpoint.manifest import NAME as MANIFEST_NAME
from shardwright.errors import NotFoundError, UsageError
from shardwright.runs.saves import find_saves, holds_shards, read_latest, save_at
from shardwright.runs.selection import choose_save
from shardwright.runs.union import files_below, unite_folders, unite_whole_folders
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.serialization.torch_reader import zip_records
from shardwright.storage.paths import StoragePath, VirtualFile
from shardwright.storage.union import UnionPath, in_parallel
from shardwright.tensors import Source
from shardwright.text import abbreviate
from shardwright.transfer.sources import Raw
from shardwright.transfer.verifier import Record

#: The shards are worth bringing together even so.
_AUXILIARY_ABSENT = ("file-missing", "trainer-state-missing", "scheduler-missing")
_UNPROVEN = "Consistent, unproven: with no manifest, shards of two runs at the same step look alike."
_WORTH_A_NOTE = ("unsupported", "manifest-damaged", "beside-changed")


@dataclass(frozen=True)
class GatherPlan:
    """One validated save.

    Attributes:
        copies: By path in the output, the equally good copies of each file.
        records: The stretches of each file that have checksums.
        folders: Where the shards come from.
        added: Files that the output gets besides.
    """

    tag: str
    report: ValidationReport
    copies: Mapping[str, Sequence[StoragePath]]
    records: Mapping[str, Sequence[Record]]
    notes: Sequence[str]
    folders: Sequence[StoragePath]
    added: Mapping[str, Source]

    def records_of(self, name: str, spare: StoragePath) -> Sequence[Record]:
        """The checksums of another of a file's copies."""
        alike = self.report.manifest or not self.report.save.format.tagged
        return self.records[name] if alike or not self.records[name] else zip_records(spare)


def plan_gather(sources: Sequence[StoragePath], tag: str | None) -> GatherPlan:
    own = [save for save in in_parallel(save_at, sources) if save]
    if own and not own[0].format.tagged and tag in (None, own[0].tag):
        return _plan_whole_folders(sources, own[0].format)
    if not own and any(source.iterdir() for source in sources):
        save = choose_save(UnionPath(sources), tag).save
        if not save.format.tagged:
            return _plan_whole_folders([layer for layer in save.folder.layers if layer.is_dir()], save.format)
    folders, roots = _tag_folders(sources, tag)
    found = unite_folders(folders, roots, partial(_auxiliary_files, tag=folders[0].name))
    report = validate(found.save, auxiliary=bool(roots))
    absent = _require_whole(report, sources, folders)
    for other in found.save.models() if roots else ():
        if other != found.save and (damage := validate(other, auxiliary=False).obstacle()):
            raise damage.as_error()

    old, (tag, *others) = f"{found.save.tag}/", {folder.name for folder in folders}
    if others or not (roots or "step" in tag or conventions.is_fixed_tag(tag) or "checkpoint" in tag):  # loose shards
        tag = f"global_step{report.step}"
    manifest, copies, records = report.manifest, {}, {}
    for name, files in found.copies.items():
        inside = name.removeprefix(old) if name.startswith(old) else None
        if inside == MANIFEST_NAME and not manifest:
            continue
        new = f"{tag}/{inside}" if inside else name
        copies[new] = files
        if inside and manifest and inside in manifest.files:
            records[new] = manifest.records(manifest.files[inside], files[0])
        elif inside:
            records[new] = [each for each in report.shards.records.get(files[0], ()) if each.crc is not None]
        elif formats.is_shard(files[0].name):  # of another of the save's models
            records[new] = [each for each in zip_records(files[0]) if each.crc is not None]
        else:
            records[new] = best_records(name, files[0], report.check)

    notes = [f"Took another copy, because {error.summary}." for error in found.passed_over]
    if report.check.stale:
        notes.append("The manifest describes an earlier save under the same name, and was left behind.")
    notes += [f"{each.summary}." for each in report.findings if each.code in _WORTH_A_NOTE]
    if named := {latest for latest in in_parallel(read_latest, roots) if latest not in (None, tag)}:
        notes.append(f"Gathered {tag}, although `latest` on some source names {abbreviate(named)}.")
    lacking = [*(manifest.beside if manifest else ()), *(posixpath.basename(each.file) for each in absent)]
    if lacking := [name for name in dict.fromkeys(lacking) if name not in copies]:
        notes.append(f"A resume may need {abbreviate(lacking)}, which no source has.")
    if not manifest:
        notes.append(_UNPROVEN)
    givers = dict.fromkeys(files[0].parent for files in copies.values() if formats.is_shard(files[0].name))
    return GatherPlan(tag, report, copies, records, notes, list(givers), {LATEST: Raw(os.fsencode(tag))})


def _plan_whole_folders(folders: Sequence[StoragePath], format: Format) -> GatherPlan:
    """Without tags, the output is the checkpoint's own folder."""
    if not folders:
        raise UsageError("a checkpoint that is one file has no pieces to gather", advice="Copy the file.")
    found = unite_whole_folders(folders, format)
    report = validate(found.save)
    absent = _require_whole(report, folders, ())
    records = {}
    for name, (file, *_) in found.copies.items():
        stored = report.shards.records.get(file) or best_records(name, file, report.check)
        # The checksums of compressed items are those of what they decode to.
        records[name] = [each for each in stored if each.crc is not None and not isinstance(each.file, VirtualFile)]
    notes = [f"Took another copy, because {error.summary}." for error in found.passed_over]
    notes += [f"{each.summary}." for each in report.findings if each.code in _WORTH_A_NOTE or each in absent]
    return GatherPlan(found.save.tag, report, found.copies, records, [*notes, _UNPROVEN], folders, {})


def _require_whole(
    report: ValidationReport, sources: Sequence[StoragePath], tags: Sequence[StoragePath]
) -> list[Finding]:
    """Returns the findings of the framework's files that no source has. `tags` are the save's tag folders, if any."""
    absent = [
        each
        for each in report.findings
        if each.code in _AUXILIARY_ABSENT and not each.file.startswith(tuple(f"{tag}/" for tag in tags))
    ]
    absent = [each for each in absent if tags or each.code != "file-missing"]
    if damage := replace(report, findings=[each for each in report.findings if each not in absent]).obstacle():
        error = damage.as_error()
        error.advice = _where_else(sources, tags or sources) if damage.code == "shards-missing" else error.advice
        raise error
    return absent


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


def _where_else(sources: Sequence[StoragePath], folders: Sequence[StoragePath]) -> str:
    others = [save.folder for source in sources for save in find_saves(source) if save.folder not in folders]
    advice = "Add the nodes that hold them as sources."
    return (
        f"{advice} The sources have other saves too, which --tag can choose: {abbreviate(others)}."
        if others
        else advice
    )
