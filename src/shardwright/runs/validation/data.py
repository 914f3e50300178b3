"""The pass over all of a save's bytes, and what it finds."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.auxiliary import own_records
from shardwright.checkpoint.conventions import TRAINER_STATE
from shardwright.checkpoint.findings import Finding, GoodFor, finding, from_error
from shardwright.errors import COPY_AGAIN, ShardwrightError
from shardwright.runs.validation.audit import Audit, FileAudit
from shardwright.runs.validation.frameworks import state_files
from shardwright.runs.validation.report import ValidationReport
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.executor import Progress, run, wide_window
from shardwright.transfer.verifier import Record

if TYPE_CHECKING:
    from shardwright.runs.validation.values import Fault

_DIVERGED = "The run had diverged when it saved. Resume from an earlier checkpoint."


@dataclass
class DataCheck:
    """The result of the pass: all the save's findings, the bytes read, and the files that no checksum covers."""

    findings: list[Finding] = field(default_factory=list)
    bytes: int = 0
    unchecked: list[str] = field(default_factory=list)


def check_data(report: ValidationReport, progress: Progress | None) -> DataCheck:
    """Read each byte of a validated save once, in two plans: the tensors by name, then all that they left."""
    from shardwright.runs.validation.values import ValueScan  # it imports numpy, which a quick look does without

    check, comm = DataCheck(list(report.findings)), COMMUNICATOR.get()
    try:
        audit = Audit(list(_audits(report)))
        total = sum(each.size for each in audit.files.values())
        scan = ValueScan(report.state, comm.rank, comm.size) if report.state else None
        unchecked = {name for name, each in audit.files.items() if not each.checked} | report.shards.unchecked
        own = total // comm.size
        with comm.together():
            shown = progress and (lambda done, _: progress(min(done, own), own))
            run(scan.plan if scan else (), verifier=audit, progress=shown, window=wide_window())
        if comm.size > 1:
            audit.divide(comm)
        with comm.together():
            rest = audit.rest()
            left = sum(move.source.size for move in rest)
            run(rest, verifier=audit, progress=progress and (lambda done, _: progress(max(own - left + done, 0), own)))
    except ShardwrightError as error:
        check.findings.append(from_error(error, report.save.folder, report.earlier, "nothing"))
        return check
    check.bytes = total
    reports = comm.share((list(_altered(report, audit)), scan.counts if scan else Counter(), audit.unchecked_files()))
    altered = {each.file: each for found, _, _ in reports for each in found}
    # The manifest's quick test cannot tell an altered file from another save's. The file's own checksums can.
    check.findings = [each for each in check.findings if each.file not in altered or each.severity != "error"]
    check.findings += [altered[file] for file in sorted(altered)]
    check.findings += _bad_values(report, sum((counts for _, counts, _ in reports), Counter()))
    unchecked.update(*(files for _, _, files in reports))
    check.unchecked = sorted(unchecked)
    if check.unchecked:
        cause = f"has no checksums, so altered bytes would go unnoticed ({pluralize(len(unchecked), 'such file')})"
        advice = "It is in torch's legacy format, is a safetensors or swap file, or was saved with CRC-32 switched off."
        check.findings.append(finding("unchecked", check.unchecked[0], cause, advice, report.earlier))
    return check


def _audits(report: ValidationReport) -> Iterator[FileAudit]:
    save, check = report.save, report.check
    files: dict[StoragePath, list[Iterable[Record]]] = {file: [each] for file, each in report.shards.records.items()}
    for file in state_files(report) if not report.thinned else ():
        with contextlib.suppress(ShardwrightError):  # the report has it already
            if file.name != TRAINER_STATE and (records := own_records(file)):
                files[file] = [records]
    if manifest := check.manifest:
        reported = {each.file for each in report.findings if each.severity == "error"}
        listed = {save.folder / name: entry for name, entry in manifest.files.items()}
        listed |= {save.root / name: entry for name, entry in manifest.beside.items() if check.vouches_for(name)}
        for file, entry in listed.items():
            if file.is_file() and file.size() == entry.size and entry.size and str(file) not in reported:
                files.setdefault(file, []).append([each._replace(name="") for each in manifest.records(entry, file)])
    return (FileAudit(file, chain(*records)) for file, records in files.items())


def _altered(report: ValidationReport, audit: Audit) -> Iterator[Finding]:
    for name, each in audit.files.items():
        if not (altered := each.altered()):
            continue
        leaves = _left_without(report, each.file)
        if named := [record.name for record in altered if record.name]:
            which = f"record {named[0]} does not" if len(named) == 1 else f"records {abbreviate(named)} do not"
            cause = f"was altered after it was saved, by flipped bits or zeros: {which} match the checksum"
        else:
            first = altered[0]
            cause = f"was altered after it was saved: bytes {first.start:,} to {first.start + first.size:,} do not"
            cause += " match the manifest's checksum"
        yield finding("checksum-mismatch", name, cause, COPY_AGAIN, report.earlier, leaves)


def _left_without(report: ValidationReport, file: StoragePath) -> GoodFor:
    if file in report.shards.records or str(file).startswith(f"{report.save.folder}/"):
        return report.left_without(file)
    return "weights" if conventions.is_loaded(file.name) else "resuming"


def _bad_values(report: ValidationReport, found: Counter[tuple[Fault, str]]) -> Iterator[Finding]:
    folder, fix = report.save.folder, report.earlier
    counts = dict(sorted(found.items()))
    for (fault, name), count in counts.items():
        cause = f"{name} has {pluralize(count, 'value')} that {'is' if count == 1 else 'are'} NaN"
        if fault == "buffer":
            advice = "Unless the model uses NaN as a marker, resume from an earlier checkpoint."
            yield finding("non-finite", folder, f"the buffer {cause}", advice, fix, severity="warning")
        elif fault != "rounding":
            leaves: GoodFor = "weights" if fault == "state" else "nothing"
            yield finding("non-finite", folder, f"{cause} or infinite", _DIVERGED, fix, leaves)
    if report.state and (names := [name for fault, name in counts if fault == "rounding"]):
        values = pluralize(sum(counts["rounding", name] for name in names), "value")
        cause = f"its weights are not the optimizer's masters, rounded, in {values} of {abbreviate(names)}"
        file = report.state.header.file
        if report.manifest and not any(formats.is_shard(each.file.rpartition("/")[2]) for each in report.findings):
            advice = "The files are of one save, so the script changed these weights after the optimizer's step."
            yield finding("masters-mismatch", file, cause, advice, fix, severity="warning")
        else:
            advice = "The model file and the shards are from different saves, or the script changed weights in place."
            yield finding("masters-mismatch", file, cause, advice, fix, "weights")
