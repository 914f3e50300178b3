"""The checkpoints that a run has marked: as its best, as the one to resume from, or with a link."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from shardwright.checkpoint.conventions import TRAINER_STATE, read_trainer_state
from shardwright.errors import DamagedError
from shardwright.runs.contents import entries, files_and_links
from shardwright.runs.saves import find_saves, read_latest
from shardwright.runs.validation.report import ValidationReport
from shardwright.serialization.inert import Call, as_dict, dig, is_dict
from shardwright.storage.paths import LocalPath, StoragePath, local


def named_by_the_run(run: StoragePath, newest: Iterable[ValidationReport]) -> dict[str, str]:
    """Why each name must stay. `newest` are the saves whose word counts.

    Only a path's last part is used, because the run may have been moved since.
    """
    reasons: dict[str, str] = {}
    files = [run / TRAINER_STATE]
    for report in newest:
        files += [] if report.save.root.is_file() else [report.save.root / TRAINER_STATE]
        reasons |= dict.fromkeys(_lightning_best(report), "among the best, by Lightning's ModelCheckpoint")
    for file in files:
        with contextlib.suppress(DamagedError):  # one that is whole and cannot be read just now may name the best
            state = read_trainer_state(file)
            if best := state.get("best_model_checkpoint"):
                reasons[PurePosixPath(str(best)).name] = f"the best, by {TRAINER_STATE}"
            if step := state.get("best_global_step"):
                reasons[f"checkpoint-{step}"] = f"the best, by {TRAINER_STATE}"
    if tag := read_latest(run):
        reasons |= dict.fromkeys(PurePosixPath(tag).parts, "named by latest")
    return reasons


def _lightning_best(report: ValidationReport) -> Iterator[str]:
    callbacks = report.header.client_state.get("callbacks") if report.header else None
    for state in as_dict(callbacks).values() if is_dict(callbacks) else ():
        top = dig(state, "best_k_models")
        for path in (dig(state, "best_model_path"), *(as_dict(top) if is_dict(top) else ())):
            last = path.args[-1] if isinstance(path, Call) and path.args else path  # a pathlib.Path
            if isinstance(last, str) and last:
                yield PurePosixPath(last).name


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
