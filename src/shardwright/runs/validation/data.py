"""The pass over all of a save's bytes, and what it finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from shardwright.checkpoint.findings import Finding, GoodFor, finding, from_error
from shardwright.checkpoint.manifest import FileEntry
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.runs.validation.audit import Audit, FileAudit
from shardwright.runs.validation.frameworks import state_files
from shardwright.runs.validation.structure import ValidationReport
from shardwright.runs.validation.values import Fault, ValueScan
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.executor import Progress, run, wide_window
from shardwright.transfer.verifier import Record

_RESTORE = "Copy the file again from where it was written, or use an earlier checkpoint."
_DIVERGED = "The run had diverged when it saved. Resume from an earlier checkpoint."


@dataclass
class DataCheck:
    """`unchecked` has the files that no checksum covers."""

    findings: list[Finding] = field(default_factory=list)
    bytes: int = 0
    unchecked: list[str] = field(default_factory=list)


def check_data(survey: ValidationReport, progress: Progress | None) -> DataCheck:
    """Two plans that together read each byte once: the tensors by name, then all that they left."""
    check, comm = DataCheck(), COMMUNICATOR.get()
    try:
        audit = Audit(list(_audits(survey)))
        total = sum(each.size for each in audit.files.values())
        scan = ValueScan(survey.contents, comm.rank, comm.size) if survey.contents else None
        unchecked = {name for name, each in audit.files.items() if not each.checked}
        own = total // comm.size
        with comm.together():
            report = progress and (lambda done, _: progress(min(done, own), own))
            run(scan.plan if scan else (), verifier=audit, progress=report, window=wide_window())
        if comm.size > 1:
            audit.divide(comm)
        with comm.together():
            rest = audit.rest()
            left = sum(move.source.size for move in rest)
            run(rest, verifier=audit, progress=progress and (lambda done, _: progress(max(own - left + done, 0), own)))
    except ShardwrightError as error:
        check.findings.append(from_error(error, survey.save.folder, survey.earlier, "nothing"))
        return check
    check.bytes = total
    reports = comm.share((list(_altered(survey, audit)), scan.counts if scan else Counter(), audit.unchecked_files()))
    check.findings += sorted((each for altered, _, _ in reports for each in altered), key=lambda each: each.file)
    check.findings += _bad_values(survey, sum((counts for _, counts, _ in reports), Counter()))
    unchecked.update(*(files for _, _, files in reports))
    check.unchecked = sorted(unchecked)
    if check.unchecked:
        cause = f"has no checksums, so altered bytes would go unnoticed ({pluralize(len(unchecked), 'such file')})"
        advice = "It is in torch's legacy format, is a swap file, or was saved with CRC-32 switched off."
        check.findings.append(finding("unchecked", check.unchecked[0], cause, advice, survey.earlier))
    return check


def _audits(survey: ValidationReport) -> Iterator[FileAudit]:
    save, manifest = survey.save, survey.manifest
    files: dict[str, tuple[StoragePath, list[Iterable[Record]]]] = {
        str(f): (f, [each]) for f, each in survey.records.items()
    }
    for file in state_files(save) if survey.framework != "DeepSpeed" and not survey.thinned else ():
        try:
            files[str(file)] = file, [list(open_torch_file(file).records())]
        except ShardwrightError:
            continue  # the survey has reported it
    reported = {each.file for each in survey.findings if each.severity == "error"}
    for name, entry in manifest.files.items() if manifest else ():
        file = save.folder / name
        if manifest and file.is_file() and file.size() == entry.size and str(file) not in reported:
            files.setdefault(str(file), (file, []))[1].append(_chunks(file, entry, manifest.chunk))
    return (FileAudit(file, chain(*records)) for file, records in files.values())


def _chunks(file: StoragePath, entry: FileEntry, chunk: int) -> Iterator[Record]:
    for index, start in enumerate(range(0, entry.size, chunk)):
        yield Record(file, start, min(chunk, entry.size - start), entry.crc(index), "")


def _altered(survey: ValidationReport, audit: Audit) -> Iterator[Finding]:
    beside = {str(file) for file in state_files(survey.save)}
    for name, each in audit.files.items():
        if not (altered := each.altered()):
            continue
        leaves: GoodFor = "weights" if name in beside else survey.cost_of(name)
        if named := [record.name for record in altered if record.name]:
            which = f"record {named[0]} does not" if len(named) == 1 else f"records {abbreviate(named)} do not"
            cause = f"was altered after it was saved, by flipped bits or zeros: {which} match the checksum"
        else:
            first = altered[0]
            cause = f"was altered after it was saved: bytes {first.start:,} to {first.start + first.size:,} do not"
            cause += " match the manifest's checksum"
        yield finding("checksum-mismatch", name, cause, _RESTORE, survey.earlier, leaves)


def _bad_values(survey: ValidationReport, found: Counter[tuple[Fault, str]]) -> Iterator[Finding]:
    folder, fix = survey.save.folder, survey.earlier
    counts = dict(sorted(found.items()))
    for (fault, name), count in counts.items():
        cause = f"{name} has {pluralize(count, 'value')} that {'is' if count == 1 else 'are'} NaN"
        if fault == "buffer":
            advice = "Unless the model uses NaN as a marker, resume from an earlier checkpoint."
            yield finding("non-finite", folder, f"the buffer {cause}", advice, fix, severity="warning")
        elif fault != "rounding":
            leaves: GoodFor = "weights" if fault == "state" else "nothing"
            yield finding("non-finite", folder, f"{cause} or infinite", _DIVERGED, fix, leaves)
    if survey.contents and (names := [name for fault, name in counts if fault == "rounding"]):
        values = pluralize(sum(counts["rounding", name] for name in names), "value")
        cause = f"its weights are not the optimizer's masters, rounded, in {values} of {abbreviate(names)}"
        file = survey.contents.model.path
        if survey.manifest and not any(is_shard_name(each.file.rpartition("/")[2]) for each in survey.findings):
            advice = "The files are of one save, so the script changed these weights after the optimizer's step."
            yield finding("masters-mismatch", file, cause, advice, fix, severity="warning")
        else:
            advice = "The model file and the shards are from different saves, or the script changed weights in place."
            yield finding("masters-mismatch", file, cause, advice, fix, "weights")
