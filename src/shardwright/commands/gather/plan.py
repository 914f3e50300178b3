"""Which save the sources hold, and which copy of each of its files to take."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shardwright.checkpoint.auxiliary import best_records
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.findings import Finding
from shardwright.checkpoint.manifest import NAME as MANIFEST_NAME
from shardwright.runs.pieces import find_pieces
from shardwright.runs.saves import find_saves, legible_latest
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.serialization.torch_reader import zip_records
from shardwright.storage.paths import StoragePath, VirtualFile
from shardwright.storage.union import in_parallel
from shardwright.tensors import Source
from shardwright.text import abbreviate
from shardwright.transfer.sources import Raw
from shardwright.transfer.verifier import Record

#: The shards are worth bringing together even so.
_AUXILIARY_ABSENT = ("trainer-state-missing", "scheduler-missing")
_UNPROVEN = "Consistent, unproven: with no manifest, shards of two runs at the same step look alike."
_WORTH_A_NOTE = ("unsupported", "manifest-damaged", "beside-changed")


@dataclass(frozen=True)
class GatherPlan:
    """One validated save.

    Attributes:
        copies: By path in the output, the equally good copies of each file.
        records: The stretches of each file that have checksums.
        shards: The names of the files with tensor data.
        folders: Where those come from.
        added: Files that the output gets besides.
        alike: The copies of a file have the same bytes.
    """

    tag: str
    report: ValidationReport
    copies: Mapping[str, Sequence[StoragePath]]
    records: Mapping[str, Sequence[Record]]
    shards: Sequence[str]
    notes: Sequence[str]
    folders: Sequence[StoragePath]
    added: Mapping[str, Source]
    alike: bool

    def records_of(self, name: str, spare: StoragePath) -> Sequence[Record]:
        """The checksums of another of a file's copies."""
        return self.records[name] if self.alike or not self.records[name] else zip_records(spare)


def plan_gather(sources: Sequence[StoragePath], tag: str | None) -> GatherPlan:
    found, folders, roots = pieces = find_pieces(sources, tag)
    save, report = found.save, validate(found.save, auxiliary=bool(roots))
    absent = _require_whole(report, sources, folders)
    for other in save.models() if roots else ():
        if other != save and (damage := validate(other, auxiliary=False).obstacle()):
            raise damage.as_error()

    tag, manifest = pieces.tag(report.step), report.manifest
    copies, records, shards = {}, {}, {}
    for name, files in found.copies.items():
        file, inside = files[0], name.removeprefix(found.prefix) if name.startswith(found.prefix) else None
        if inside == MANIFEST_NAME and not manifest:
            continue
        new = posixpath.join(tag, inside) if inside else name
        copies[new], role = files, save.role_of(file)
        stored: Sequence[Record]
        if inside and manifest and inside in manifest.files:
            stored = manifest.records(manifest.files[inside], file)
        elif not inside and role and role.shard:  # of another of the save's models
            stored = zip_records(file)
        else:
            stored = report.shards.records.get(file) or best_records(name, file, report.check)
        # The checksums of compressed items are those of what they decode to.
        records[new] = [each for each in stored if each.crc is not None and not isinstance(each.file, VirtualFile)]
        if role and role.shard and (not inside or file in report.shards.records):
            shards[new] = next((folder for folder in folders if str(file).startswith(f"{folder}/")), file.parent)

    notes = [f"Took another copy, because {error.summary}." for error in found.passed_over]
    if report.check.stale:
        notes.append("The manifest describes an earlier save under the same name, and was left behind.")
    notes += [f"{each.summary}." for each in report.findings if each.code in _WORTH_A_NOTE]
    if named := {latest for latest in in_parallel(legible_latest, roots) if latest not in (None, tag)}:
        notes.append(f"Gathered {tag}, although `latest` on some source names {abbreviate(named)}.")
    lacking = [*(manifest.beside if manifest else ()), *(posixpath.basename(each.file) for each in absent)]
    if lacking := [name for name in dict.fromkeys(lacking) if name not in copies]:
        notes.append(f"A resume may need {abbreviate(lacking)}, which no source has.")
    if not manifest:
        notes.append(_UNPROVEN)
    givers, added = list(dict.fromkeys(shards.values())), {LATEST: Raw(os.fsencode(tag))} if tag else {}
    return GatherPlan(tag or save.tag, report, copies, records, list(shards), notes, givers, added, found.alike)


def _require_whole(
    report: ValidationReport, sources: Sequence[StoragePath], folders: Sequence[StoragePath]
) -> list[Finding]:
    """Returns the findings of the framework's files that no source has. `folders` are those with the shards."""
    own = tuple(f"{folder}/" for folder in folders)
    absent = [
        each
        for each in report.findings
        if each.code in _AUXILIARY_ABSENT or (each.code == "file-missing" and not f"{each.file}/".startswith(own))
    ]
    if damage := replace(report, findings=[each for each in report.findings if each not in absent]).obstacle():
        error = damage.as_error()
        error.advice = _where_else(sources, folders) if damage.code == "shards-missing" else error.advice
        raise error
    return absent


def _where_else(sources: Sequence[StoragePath], folders: Sequence[StoragePath]) -> str:
    others = [save.folder for source in sources for save in find_saves(source) if save.folder not in folders]
    advice = "Add the nodes that hold them as sources."
    return (
        f"{advice} The sources have other saves too, which --tag can choose: {abbreviate(others)}."
        if others
        else advice
    )
