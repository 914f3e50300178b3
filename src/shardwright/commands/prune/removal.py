"""Deletes and thins, so that an interruption or a second process at any point loses nothing that should stay."""

from __future__ import annotations

import os
from pathlib import Path

from shardwright.checkpoint.findings import blocking_finding
from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.commands.prune.plan import Assessment
from shardwright.commands.prune.thinning import plan_thinning
from shardwright.commands.prune.weights import check_weights, keep_weights, rewrite
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs import contents
from shardwright.runs.saves import Save
from shardwright.runs.validation.data import check_data
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.storage import scratch
from shardwright.storage.commit import write_file
from shardwright.storage.paths import local
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.sinks import writing
from shardwright.tensors import DType
from shardwright.transfer.executor import Progress


def delete(item: Assessment) -> None:
    """Each folder is hidden first, in one step, so that nobody finds half of it."""
    held = item.holdings()
    for path in held.ours if held.foreign else [item.path]:
        with writing(path):
            scratch.delete(path, item.path.parent)


def thin(item: Assessment, dtype: DType, progress: Progress | None) -> None:
    """The weights are synced, read back and compared, and noted, before the first shard goes."""
    for report in item.reports:
        save, thinning = report.save, plan_thinning(report, dtype)
        if not thinning.going:
            continue
        if thinning.how == "rewrite":
            rewrite(save, dtype, progress)
        elif thinning.how == "drop":
            if damage := blocking_finding(check_data(report, progress).findings):
                raise DamagedError(damage.cause, file=damage.file, advice=damage.advice, code=damage.code)
            _remove(thinning.going, item.path)
        else:
            _note_weights(report, len(item.saves) == 1, dtype, progress)
            _remove([*_abandoned_exports(save), *thinning.going], item.path)


def _note_weights(report: ValidationReport, alone: bool, dtype: DType, progress: Progress | None) -> None:
    save = report.save
    if not report.thinned:
        try:
            note = keep_weights(save, alone, dtype, progress)
            write_file(local(save.folder) / THINNED_NAME, note.encode())
            return
        except ShardwrightError:
            if not validate(save).thinned:  # or else another process has thinned it, and took the shards from under us
                raise
    check_weights(save)


def _remove(going: list[Path], checkpoint: Path) -> None:
    """A folder inside the checkpoint that would be left empty goes in one step."""
    folders = {path.parent for path in going} - {checkpoint}
    emptied = {folder for folder in folders if set(contents.entries(folder)) <= set(going)}
    for path in dict.fromkeys(path.parent if path.parent in emptied else path for path in going):
        with writing(path):
            if os.path.isdir(path):
                scratch.delete(path, checkpoint.parent)
            else:
                scratch.remove(path)


def _abandoned_exports(save: Save) -> list[Path]:
    """Once the note is written, nobody needs what a killed or slower process has staged."""
    starts = tuple(f".{stem}.safetensors{SCRATCH_MARK}" for stem in ("model", "weights", save.tag))
    return [entry for entry in contents.entries(local(save.path)) if entry.name.startswith(starts)]
