"""Takes stock of a save's files on every disk of a job, unites them, and validates the result."""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
from dataclasses import replace
from typing import Any

from shardwright.checkpoint import conventions
from shardwright.checkpoint.findings import Finding
from shardwright.checkpoint.format import Depth
from shardwright.checkpoint.manifest import ManifestCheck
from shardwright.checkpoint.state import Header
from shardwright.cluster.stores import base_of
from shardwright.cluster.union import DiskFiles, DistributedSave
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.errors import DamagedError
from shardwright.runs.candidates import Candidate, Location, ResumeRequest
from shardwright.runs.history import continued
from shardwright.runs.saves import Save
from shardwright.runs.union import DiskReport, check_disk, files_below, read_manifest, unite
from shardwright.runs.validation.structure import validate
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.text import abbreviate, named_ranks

#: The codes of a save that is sound as far as it goes, but of which no node has some file.
INCOMPLETE = ("shards-missing", "file-missing", "trainer-state-missing", "scheduler-missing")
_ADVICE = (
    "Start the job on nodes that hold the rest, or bring the files together with `shardwright gather`. "
    "attach(..., replicas=2) guards against a lost node."
)


def assemble(
    job: Job, channel: Channel, request: ResumeRequest, candidate: Candidate, mirror: str | None
) -> DistributedSave:
    """Collective. Raises the same DamagedError on every rank if files are missing, cut or from another save."""
    root, tag = request.run / candidate.root, candidate.tag
    what = f"listing {candidate.name}"
    if candidate.empty:
        cause, advice = "holds no DeepSpeed shards: the save never finished", "Use an earlier checkpoint."
        raise DamagedError(cause, file=root / tag, advice=advice, code="shards-missing")
    on_disk = {seen.ranks for seen in candidate.locations if seen.store == "disk"}
    locations = [seen for seen in candidate.locations if seen.store != "kept" or seen.ranks not in on_disk]
    folders = {i: _folders(seen, request, mirror) for i, seen in enumerate(locations) if job.rank in seen.ranks}
    led = [index for index in folders if locations[index].ranks[0] == job.rank]
    listings = channel.together(lambda: {i: _list(*folders[i], tag, bool(candidate.root)) for i in led}, what)

    # Nodes that mount one filesystem list the very same files. Only one of them need check and report those.
    marks = channel.run(lambda: {index: _mark(listings[index]) for index in led}, what)
    same: dict[bytes, list[int]] = {}
    for index, mark in sorted(pair for each in marks for pair in each.items()):
        same.setdefault(mark, []).append(index)
    groups = list(same.values())
    ranks = [tuple(sorted(rank for index in group for rank in locations[index].ranks)) for group in groups]

    def check() -> dict[int, tuple[ManifestCheck | None, DiskReport]]:
        """The manifest is the same on all disks, so only the first sends it."""
        found = {}
        for number, index in ((number, group[0]) for number, group in enumerate(groups) if group[0] in led):
            read, files = read_manifest([folders[index][1]]), listings[index]
            found[number] = None if number else read, check_disk(files, tag, read.manifest, files if groups[1:] else ())
        return found

    checked = {number: each for reports in channel.run(check, what) for number, each in reports.items()}
    disks = [checked[number][1] for number in range(len(groups))]
    found = unite(
        tag, checked[0][0] or ManifestCheck(), disks, lambda n, name: f"{root / name} on rank {ranks[n][0]}'s disk"
    )
    pieces = [
        DiskFiles(each, locations[group[0]].store == "mirror", {}) for each, group in zip(ranks, groups, strict=True)
    ]
    for name, numbers in found.copies.items():
        for number in numbers:
            pieces[number].files[name] = disks[number].sizes[name]
    own = {n: folders[index] for n, group in enumerate(groups) for index in reversed(group) if index in folders}
    union = DistributedSave(job, channel, root, tag, found.check, pieces, own)

    with union.serving():
        header, notes = channel.decide(lambda: _validate(union, request) if job.rank == 0 else None, _first, what)
    union.header, union.lineage = header, continued(candidate.lineage, candidate.keys)
    for name in found.check.mismatches:  # damage that this load can do without
        for piece in pieces if name.startswith(f"{tag}/") else ():
            piece.files.pop(name, None)
    union.refresh()
    for note in (*notes, *(f"Using another copy, which is as it was saved: {e.summary}" for e in found.passed_over)):
        job.say(note, logging.WARNING)
    return union


def _first(results: list[Any]) -> Any:
    return results[0]


def _folders(seen: Location, request: ResumeRequest, mirror: str | None) -> tuple[StoragePath, StoragePath]:
    base = base_of(seen.store, request, mirror)
    root = base / seen.stored[0] if seen.root else base
    return root, root / seen.stored[1]


def _mark(listing: dict[str, StoragePath]) -> bytes:
    """The same on nodes that mount one filesystem.

    A mounted bucket numbers its inodes anew on each node. A copy can be given a file's mtime, but not its ctime.
    """

    def identity(file: StoragePath) -> object:
        if not isinstance(file, LocalPath):
            return str(file)
        status = file.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return hashlib.sha256(pickle.dumps([(name, identity(file)) for name, file in listing.items()])).digest()


def _list(root: StoragePath, folder: StoragePath, tag: str, with_root: bool) -> dict[str, StoragePath]:
    beside = files_below(root, depth=0) if with_root else {}
    return {name: file for name, file in beside.items() if not conventions.is_unused(name)} | files_below(
        folder, f"{tag}/"
    )


def _validate(union: DistributedSave, request: ResumeRequest) -> tuple[Header, list[str]]:
    """Raises unless the save will do for the request. Returns its header, and warnings for the log."""
    save = Save(union.path(""), union.folder, manifest_check=union.check)
    report = validate(save, Depth.HEADER, auxiliary=request.root is not None and not request.weights_only)
    if found := report.obstacle(weights_only=request.weights_only):
        raise _in_a_job(found, union) if found.code in INCOMPLETE else found.as_error()
    if absent := [name for name in request.needs if name not in union.copies]:
        raise _unfinished(union, absent, "file-missing")
    if report.header is None:
        raise report.shards.faults[0]
    notes = [
        f"{union.shown(name)} changed after the save."
        for name in union.check.mismatches
        if conventions.is_required(name)
    ]
    if union.check.stale:
        notes.append(
            f"{union.folder} was saved again without Shardwright, so its manifest is out of date and is ignored."
        )
    if union.check.damage:
        notes.append(f"The manifest is ignored: {union.check.damage.summary}")
    return replace(report.header, file=LocalPath(str(report.header.file)), client_state={}, scheduler=None), notes


def _in_a_job(found: Finding, union: DistributedSave) -> DamagedError:
    """An absent file, in the words that suit a job, which has looked on all its nodes."""
    listed = union.manifest.files if union.manifest else {}
    if absent := {name: entry for name, entry in listed.items() if f"{union.tag}/{name}" not in union.copies}:
        whose = named_ranks({entry.rank for entry in absent.values()})
        cause = f"no node has the files that {whose} saved ({abbreviate(absent, 2)})"
        return DamagedError(cause, file=union.folder, advice=_ADVICE, code=found.code)
    if found.code == "shards-missing":
        return DamagedError(found.cause, file=found.file, advice=_ADVICE, code=found.code)
    return _unfinished(union, [os.path.basename(found.file)], found.code)


def _unfinished(union: DistributedSave, absent: list[str], code: str) -> DamagedError:
    cause = f"no node has its {abbreviate(absent)}: the save never finished, or files were deleted"
    return DamagedError(cause, file=union.shown(""), advice="Use an earlier checkpoint.", code=code)
