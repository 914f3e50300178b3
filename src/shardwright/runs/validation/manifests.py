"""Where a save's files depart from its manifest, by their sizes and last bytes."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardwright.checkpoint import conventions
from shardwright.checkpoint import manifest as manifests
from shardwright.checkpoint.findings import Finding, finding, from_error
from shardwright.checkpoint.manifest import ManifestCheck, is_stale
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs.saves import Save
from shardwright.runs.union import read_manifest
from shardwright.runs.validation.report import ValidationReport
from shardwright.storage.sinks import Sink
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Stored
from shardwright.transfer.verifier import Record


def check_manifest(save: Save, auxiliary: bool = True) -> ManifestCheck:
    """The quick check of a save that lies in one folder. `auxiliary` adds the files beside `latest`."""
    check = read_manifest([save.folder])
    if (manifest := check.manifest) is None:
        return check
    shards = {f"{save.tag}/{shard.name}": shard for shard in save.shards()}
    others = {f"{save.tag}/{name}": save.folder / name for name in manifest.files if f"{save.tag}/{name}" not in shards}
    others |= {name: save.root / name for name in manifest.beside if auxiliary}
    files = shards | {name: file for name, file in others.items() if file.is_file()}
    wrong = manifests.mismatches(manifest, save.tag, files, shards)
    return ManifestCheck(stale=True) if is_stale(map(wrong.get, shards)) else ManifestCheck(manifest, wrong)


def tag_departures(save: Save, check: ManifestCheck) -> dict[str, ShardwrightError]:
    """What is wrong with each file of the tag folder that is absent, changed or not listed, by its name there."""
    if check.manifest is None:
        return {}
    start = f"{save.tag}/"
    wrong = {name.removeprefix(start): error for name, error in check.mismatches.items() if name.startswith(start)}
    listed = {entry.name for entry in save.folder.iterdir()}
    for name in check.manifest.files:
        if name not in listed and not (save.folder / name).is_file():
            wrong[name] = DamagedError("is missing", file=save.folder / name, code="file-missing")
    return wrong


def manifest_findings(report: ValidationReport, departures: Mapping[str, ShardwrightError]) -> Iterator[Finding]:
    """Those of the manifest itself, and the `departures` for which the format has no more exact word."""
    save, check, shards = report.save, report.check, report.shards
    file = save.folder / manifests.NAME
    drop = shlex.join(["rm", "--", str(file)])
    if check.damage:
        yield finding("manifest-damaged", file, check.damage.cause, check.damage.advice, drop)
    if check.stale and any(shard.name not in shards.reported for shard in save.shards()):
        cause = "describes none of these shards: a save made without Shardwright has replaced them"
        yield finding("manifest-stale", file, cause, "It proves nothing now, and can be deleted.", drop)
    for name, error in departures.items():
        role, path = save.format.role_of(name), save.folder / name
        in_a_gap = error.code == "file-missing" and role and role.shard and role.rank is not None and shards.gaps
        if name in shards.reported or in_a_gap:
            continue
        if error.code == "file-missing" and role and role.shard:
            advice = "If the job had no shared filesystem, it is on another node: copy it here."
            yield finding("shards-missing", path, error.cause, advice, "", report.left_without(path))
        elif not (role and role.shard) or not isinstance(error, DamagedError):
            yield replace(from_error(error, path, "", "nothing"), file=str(path))
        elif altered := _altered_at_its_end(shards.records.get(path, ())):
            yield from_error(altered, path, "", report.left_without(path))
        else:
            cause = "is not the file that the manifest lists: it is from another save, or was altered"
            advice = f"Bring together the files of one save. If you changed it on purpose, delete {manifests.NAME}."
            yield finding("shards-mixed", path, cause, advice, "", "nothing")


def _altered_at_its_end(records: Sequence[Record]) -> DamagedError | None:
    """A shard whose last bytes are not the manifest's is another save's, unless its own checksums fail there."""
    end = max((record.start + record.size for record in records), default=0)
    last = [
        record for record in records if record.start + record.size > end - manifests.TAIL and record.size < 64 << 20
    ]
    try:
        run([CopyItem(Stored(record), Sink()) for record in last])
    except DamagedError as error:
        return error
    return None


def auxiliary_departures(save: Save, check: ManifestCheck) -> Iterator[Finding]:
    """People edit and delete these files, so only the absence of one that a resume loads is an error."""
    for name in check.manifest.beside if check.manifest else ():
        file = save.root / name
        if name in check.mismatches:
            advice = "If nobody edited it, copy it again, or use an earlier checkpoint."
            yield finding("beside-changed", file, "has changed since it was saved", advice)
        elif conventions.is_required(name) and not file.is_file():
            cause, advice = "is missing, and a resume loads it", "Copy it from the first node, or use an earlier save."
            yield finding("file-missing", file, cause, advice, "", "weights")
