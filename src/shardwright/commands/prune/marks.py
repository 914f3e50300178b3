"""The checkpoints that a run has marked: as its best, as the one to resume from, or with a link."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from shardwright.checkpoint.conventions import TRAINER_STATE, read_trainer_state
from shardwright.errors import DamagedError
from shardwright.runs.best import lightning_rankings, recorded_best, trainer_best
from shardwright.runs.contents import entries, files_and_links
from shardwright.runs.saves import Save, find_saves, read_latest
from shardwright.runs.validation.report import ValidationReport
from shardwright.storage.paths import LocalPath, StoragePath, local


def named_by_the_run(run: StoragePath, line: Sequence[Save], newest: Iterable[ValidationReport]) -> dict[str, str]:
    """Why each name must stay: what `export --best` would take, and all that the `newest` saves of the `line` rank."""
    reasons = {name: f"the best, by {by}" for name, by in recorded_best(line).items()}
    files = [run / TRAINER_STATE]
    for report in newest:
        files += [] if report.save.root.is_file() else [report.save.root / TRAINER_STATE]
        reasons |= dict.fromkeys(_lightning_best(report), "among the best, by Lightning's ModelCheckpoint")
    for file in files:
        with contextlib.suppress(DamagedError):  # one that is whole and cannot be read just now may name the best
            reasons |= dict.fromkeys(trainer_best(read_trainer_state(file)), f"the best, by {TRAINER_STATE}")
    if tag := read_latest(run):
        reasons |= dict.fromkeys(PurePosixPath(tag).parts, "named by latest")
    return reasons


def _lightning_best(report: ValidationReport) -> Iterator[str]:
    for ranking in lightning_rankings(report.header):
        yield from filter(None, (ranking.best, *ranking.top))


def name_pattern(name: str) -> str:
    """A checkpoint's name without the values that ModelCheckpoint fills in. Digits in a word, as in seed2, stay."""
    return re.sub(
        r"(?:(?<=[=_-])|(?<=epoch)|(?<=step)|^)-?\d[\d.]*(?<!\.)(e[-+]\d+)?", "0", re.sub(r"-v\d+(?=\.\w+$)", "", name)
    )


def has_lightnings_pattern(name: str, report: ValidationReport) -> bool:
    """Whether `name` differs only in its values from one that the save's own ModelCheckpoint has given."""
    return bool(re.search(r"\d", name)) and name_pattern(name) in map(name_pattern, _lightning_best(report))


def link_targets(run: Path, kept: Iterable[Path]) -> dict[Path, Path]:
    """Where each link leads: in the run folder, in a checkpoint that stays, or in one that is not the run's own."""
    guests = [local(save.root) for save in find_saves(LocalPath(run)) if local(save.run) != run]
    links = [path for path in (*entries(run), *files_and_links([*kept, *guests])) if os.path.islink(path)]
    return {Path(os.path.realpath(link)): link for link in links}
