"""`verify` from start to end."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

from shardwright.checkpoint.findings import Finding, GoodFor, good_for, worst_first
from shardwright.errors import NotFoundError, UsageError
from shardwright.runs.model_folders import model_folder
from shardwright.runs.selection import Paths, choose
from shardwright.runs.validation.data import DataCheck, check_data
from shardwright.runs.validation.hints import model_file_findings, world_size_findings
from shardwright.runs.validation.model_folder import check_model_folder
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.storage.addresses import locate
from shardwright.storage.paths import StoragePath
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class VerifyResult:
    """What was found.

    Attributes:
        path: The tag folder that was checked, and `chosen` says why that one.
        ok: No finding is an error.
        consistency: Whether the shards are of one save. Only a manifest can prove it.
        bytes: How much was read in the pass over the data. 0 with `quick`.
        unchecked: Files that no checksum covers.
    """

    path: str
    chosen: str
    ok: bool
    good_for: GoodFor
    consistency: Literal["proven", "consistent, unproven", "mixed", "unknown"]
    quick: bool
    step: int | None
    world_size: int | None
    bytes: int
    unchecked: tuple[str, ...]
    findings: tuple[Finding, ...]


def verify(
    path: str | os.PathLike[str],
    *,
    tag: str | None = None,
    quick: bool = False,
    expect_world_size: int | None = None,
    also: Paths = (),
    progress: Progress | None = None,
) -> VerifyResult:
    """Check the checkpoint at `path`, and report all that is wrong. Damage is in the result, and is not raised.

    `quick` reads no tensor data. `also` names further folders that hold more of the shards.
    """
    if expect_world_size is not None and expect_world_size < 1:
        raise UsageError(f"{expect_world_size} is not a world size", advice="Give the number of ranks, 1 or more.")
    try:
        chosen = choose(path, tag, also)
    except NotFoundError:
        if folder := model_folder(locate(path, also), tag):
            return _verify_model(folder, quick, progress)
        raise
    reports = [validate(save, match_by_value=not quick) for save in (chosen.save, *chosen.other_models(tag))]
    checks = [DataCheck(each.findings) if quick else check_data(each, progress) for each in reports]
    report, findings = reports[0], [found for check in checks for found in check.findings]
    findings += chosen.findings_besides(findings)
    findings += [*world_size_findings(report, expect_world_size), *model_file_findings(report, chosen.given)]
    return VerifyResult(
        path=str(chosen.save.folder),
        chosen=chosen.reason,
        ok=not any(each.severity == "error" for each in findings),
        good_for=good_for(findings),
        consistency=_consistency(report, findings),
        quick=quick,
        step=report.step,
        world_size=report.world_size,
        bytes=sum(check.bytes for check in checks),
        unchecked=tuple(file for check in checks for file in check.unchecked),
        findings=worst_first(findings),
    )


def _verify_model(folder: StoragePath, quick: bool, progress: Progress | None) -> VerifyResult:
    findings, size, unchecked = check_model_folder(folder, quick, progress)
    return VerifyResult(
        path=str(folder),
        chosen="a model without shards",
        ok=not any(each.severity == "error" for each in findings),
        good_for=good_for(findings),
        consistency="unknown",
        quick=quick,
        step=None,
        world_size=None,
        bytes=size,
        unchecked=tuple(unchecked),
        findings=worst_first(findings),
    )


def _consistency(
    report: ValidationReport, findings: list[Finding]
) -> Literal["proven", "consistent, unproven", "mixed", "unknown"]:
    if any(each.code == "shards-mixed" for each in findings):
        return "mixed"
    doubts = [each for each in findings if each.severity == "error" or each.code == "step-mismatch"]
    if not report.state or any(each.code not in ("non-finite", "world-size-mismatch") for each in doubts):
        return "unknown"
    return "proven" if report.manifest else "consistent, unproven"
