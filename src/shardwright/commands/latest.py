"""`latest`: the newest checkpoint that a job can resume from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.checkpoint.conventions import LATEST, TRAINER_STATE
from shardwright.checkpoint.findings import Finding, blocking_finding
from shardwright.errors import NotFoundError
from shardwright.runs.history import History, likely_step
from shardwright.runs.saves import Save, legible_latest
from shardwright.runs.selection import Paths, following_a_job, run_history
from shardwright.runs.validation.data import check_data
from shardwright.runs.validation.structure import validate
from shardwright.storage.addresses import locate_once
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, command
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class Skipped:
    path: str
    step: int | None
    finding: Finding


@dataclass(frozen=True)
class LatestResult:
    """The newest whole checkpoint.

    Attributes:
        path: What to resume from: a Trainer, Accelerate or Lightning folder, or else the tag folder.
        root: With `tag`, the arguments for DeepSpeed's `load_checkpoint`.
        skipped: The newer checkpoints, newest first, each with the chief reason.
    """

    path: str
    root: str
    tag: str
    step: int | None
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]


def latest(
    run: str | os.PathLike[str], *, quick: bool = False, also: Paths = (), progress: Progress | None = None
) -> LatestResult:
    """Find the newest whole checkpoint of the line that was trained last under `run`, and raise if there is none.

    Every byte of it is checked, unless `quick`.
    """
    path = locate_once(run, also)
    return following_a_job(
        path,
        lambda: run_history(path),
        lambda history: history.line,
        lambda history: _latest(path, history, quick, progress),
    )


def _latest(path: StoragePath, history: History[Save], quick: bool, progress: Progress | None) -> LatestResult:
    skipped: list[Skipped] = []
    thinned = [save for save in history.others if save.thinned and likely_step(save) > likely_step(history.line[-1])]
    for save in reversed([*history.line, *thinned]):
        if found := first_blocking_finding(save.models(), quick, progress):
            skipped.append(Skipped(str(save.path), save.step, found))
            continue
        abandoned = abbreviate([each.path.name for each in history.abandoned])
        return result_for(save, skipped, [f"The run went back from {abandoned}."] if abandoned else [])
    reasons = "; ".join(each.finding.summary for each in skipped[:5])
    advice = f"{reasons}{'; and more' if skipped[5:] else ''}. For the whole run: {command('inspect', path)}"
    which = " that its newest save continues" if history.abandoned or history.others else ""
    raise NotFoundError(f"holds no whole checkpoint{which}", file=path, advice=advice, code="nothing-whole")


def result_for(save: Save, skipped: Sequence[Skipped] = (), notes: Sequence[str] = ()) -> LatestResult:
    return LatestResult(str(_path(save)), str(save.root), save.tag, save.step, tuple(skipped), (*_notes(save), *notes))


def first_blocking_finding(saves: list[Save], quick: bool, progress: Progress | None) -> Finding | None:
    """Why one checkpoint cannot be resumed from. Its data is read only if its structure is whole."""
    for save in saves:
        report = validate(save, match_by_value=not quick)
        if found := blocking_finding(report.findings) or (
            not quick and blocking_finding(check_data(report, progress).findings)
        ):
            return found
    return None


def _path(save: Save) -> StoragePath:
    """Trainer resumes from the folder with its state in it, also once that is no longer called checkpoint-N."""
    return save.root if (save.root / TRAINER_STATE).is_file() and legible_latest(save.root) == save.tag else save.path


def _notes(save: Save) -> tuple[str, ...]:
    if save.path == save.folder and (named := legible_latest(save.root)) not in (None, save.tag):
        return (f"{save.root / LATEST} names {named}. Pass the tag {save.tag} to load_checkpoint.",)
    return ()
