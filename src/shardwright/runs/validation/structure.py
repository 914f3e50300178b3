"""The one validation of a save, as far as listings and pickles can tell. It lists every fault and raises none."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardwright.checkpoint.conventions import TRAINER_STATE
from shardwright.checkpoint.findings import Finding, finding, from_error
from shardwright.checkpoint.format import Depth
from shardwright.checkpoint.manifest import THINNED_NAME, ManifestCheck
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.runs import commit
from shardwright.runs.saves import Save
from shardwright.runs.thinned import Thinned, read_thinned
from shardwright.runs.union import united
from shardwright.runs.validation.frameworks import framework_of, resume_findings
from shardwright.runs.validation.gaps import explain_gap
from shardwright.runs.validation.manifests import (
    auxiliary_departures,
    check_manifest,
    manifest_findings,
    tag_departures,
)
from shardwright.runs.validation.report import ValidationReport
from shardwright.serialization.weights import weight_files
from shardwright.text import abbreviate, command


def validate(
    save: Save, depth: Depth = Depth.FILES, *, match_by_value: bool = False, auxiliary: bool = True
) -> ValidationReport:
    """Look at a save to `depth`. At any fault it goes on to every file, so all callers name the same cause.

    Args:
        match_by_value: Whole tensors may be read to find their names.
        auxiliary: Whether the framework's files count too, as they do for a resume.
    """
    report = ValidationReport(save)
    try:
        report.save = united(save)
        _fill(report, depth, match_by_value, auxiliary)
    except ShardwrightError as error:
        report.findings.append(from_error(error, save.folder, "", "nothing"))
    report.findings = [
        each if each.command else replace(each, command=_remedy(report, each)) for each in report.findings
    ]
    return report


def _fill(report: ValidationReport, depth: Depth, match_by_value: bool, auxiliary: bool) -> None:
    save = report.save
    if not save.folder.is_dir():
        raise DamagedError("is missing", file=save.folder, code="shards-missing")
    report.check = check = save.manifest_check or check_manifest(save, auxiliary)
    depth = depth if check.manifest else max(depth, Depth.LISTING)
    departures = tag_departures(save, check)
    if departures and depth < Depth.FILES:
        depth = Depth.FILES
    report.shards = shards = save.format.validate(save.folder, depth, match_by_value=match_by_value)
    if shards.faults and depth < Depth.FILES:
        report.shards = shards = save.format.validate(save.folder, Depth.FILES, match_by_value=match_by_value)
    report.framework = framework_of(save, shards.header)
    if thinned := _thinning(report):
        _describe_thinned(report, thinned)
        return
    if not shards.state and not save.format.list_files(save.folder):
        report.findings.append(_without_shards(save))
        return
    report.findings += shards.findings
    report.findings += [explain_gap(save, gap, report.world_size or 0) for gap in shards.gaps]
    _add_new(report, manifest_findings(report, departures))
    _add_new(report, [_from_fault(report, fault) for fault in shards.faults])
    report.findings += [] if check.manifest else shards.doubts  # a manifest proves that the files are of one save
    report.findings += _frozen_doubts(shards.state)
    if auxiliary:
        _add_new(report, [*resume_findings(report, thorough=depth == Depth.FILES), *auxiliary_departures(save, check)])


def _add_new(report: ValidationReport, findings: Iterable[Finding]) -> None:
    """One fault shows in several ways. Keep the first, which is the most exact."""
    files = {each.file for each in report.findings if each.severity == "error"}
    seen = {each.code for each in report.findings}
    for each in findings:
        # Without a header, what the reader misses is the file that has it, and no gap in the ranks tells of that.
        repeat = each.code in seen and report.header if each.file == str(report.save.folder) else each.file in files
        if not repeat and not (each.code == "shards-mixed" and each.code in seen and not report.manifest):
            report.findings.append(each)
            files |= {each.file} if each.severity == "error" else set()


def _from_fault(report: ValidationReport, fault: ShardwrightError) -> Finding:
    folder = report.save.folder
    if isinstance(fault, UnsupportedError):
        advice = "Its files can be checked against their checksums, but not their tensors or sizes."
        return finding("unsupported", fault.file or folder, fault.cause, advice)
    return from_error(fault, folder, "", "weights" if report.state else report.left_without(fault.file))


def _remedy(report: ValidationReport, found: Finding) -> str:
    if found.code == "lfs-pointer":
        return shlex.join(["git", "-C", str(report.save.folder), "lfs", "pull"])
    return report.earlier


def _frozen_doubts(state: CheckpointState | None) -> Iterator[Finding]:
    if state and not state.defects and (state.weights.frozen_saved is False or state.weights.missing):
        names = f" ({abbreviate(state.weights.missing)})" if state.weights.missing else ""
        cause = f"frozen weights were left out when it was saved{names}"
        advice = "That is usual with LoRA. Keep the base model: a resume or a full export takes them from there."
        fix = command("export", state.folder, "OUT", "--base", "MODEL")
        yield finding("frozen-not-saved", state.folder, cause, advice, fix)


def _thinning(report: ValidationReport) -> Thinned | None:
    """The note of `prune --thin`, if it is about the save that the folder now holds."""
    save, shards, file = report.save, report.shards, report.save.folder / THINNED_NAME
    if (shards.partitioning.stage and not shards.faults) or not file.is_file():
        return None
    note, faulty = read_thinned(save), bool(shards.faults)
    state = (
        None if faulty else shards.state or save.format.validate(save.folder, Depth.TENSORS, match_by_value=False).state
    )
    stateless = state is not None and save.format.tagged and not (state.optimizer.groups or state.optimizer.numbered)
    if note is None and stateless:
        advice = "It says where prune --thin put the masters. Copy it again, or use the .safetensors file itself."
        raise DamagedError("cannot be read", file=file, advice=advice, code="file-corrupt")
    return note if note and note.describes(save, faulty, stateless) else None


def _describe_thinned(report: ValidationReport, thinned: Thinned) -> None:
    save, file = report.save, thinned.file(report.save)
    report.thinned, report.check = thinned, ManifestCheck()
    report.remains, report.shards.state = report.state, None
    rounded = f", rounded to {thinned.rounded_to}," if thinned.rounded_to else ""
    cause = f"was reduced to its weights{rounded} by prune --thin. They are in {file}"
    report.findings.append(finding("thinned", save.folder, cause, "Resume from a later save.", leaves="weights"))
    report.shards.records = {}
    if save.manifest_check and not file.is_file():  # a job lists no model files
        return
    if (size := file.size()) != thinned.size:
        cause = f"has {size:,} bytes, and was written with {thinned.size:,}"
        raise DamagedError(cause, file=file, code="file-cut" if size < thinned.size else "file-corrupt")
    report.shards.records = {file: [thinned.record(save)]}


def _without_shards(save: Save) -> Finding:
    root = save.root
    if commit.unfinished(root) and root == save.path:
        cause = "is still being written, or its job died while writing it"
        return finding("save-unfinished", root, cause, "Wait for the job, or use an earlier checkpoint.", "", "nothing")
    if save.unstarted and weight_files(root) and (root / TRAINER_STATE).is_file():
        cause = "has weights and no shards: it was saved with save_only_model, or they were deleted"
        advice = "Trainer cannot resume from it. Start a new run from its weights, or use another checkpoint."
        return finding("save-only-model", root, cause, advice, "", "weights")
    advice = "The save stopped before its first shard, or they are on other nodes. Use an earlier checkpoint."
    return finding("shards-missing", save.folder, "holds no shards", advice, "", "nothing")
