"""Deletes and thins, so that an interruption or a second process at any point loses nothing that should stay."""

from __future__ import annotations

import os
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.checkpoint.findings import blocking_finding
from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.commands.diff import diff
from shardwright.commands.export import export
from shardwright.commands.export.source import open_source, thinned_contents
from shardwright.commands.prune.plan import Assessment
from shardwright.errors import DamagedError, OutputError, ShardwrightError
from shardwright.runs import contents, thinned
from shardwright.runs.saves import Save
from shardwright.runs.validation.data import check_data
from shardwright.runs.validation.structure import validate
from shardwright.serialization.weights import WEIGHT_FILES
from shardwright.storage import scratch
from shardwright.storage.commit import write_file
from shardwright.storage.paths import LocalPath, local
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.sinks import Sink, writing
from shardwright.transfer.executor import CopyItem, Progress, run
from shardwright.transfer.sources import Stored, Summed


def delete(item: Assessment) -> None:
    """Each folder is hidden first, in one step, so that nobody finds half of it."""
    held = item.holdings()
    for path in held.ours if held.foreign else [item.path]:
        with writing(path):
            scratch.delete(path, item.path.parent)


def thin(item: Assessment, progress: Progress | None) -> None:
    """The weights are synced, read back and compared, and noted, before the first shard goes."""
    if item.reports[0].shards.weights_alone:
        _drop_optimizer(item, progress)
        return
    for save, report in zip(item.saves, item.reports, strict=True):
        if report.thinned:
            _check_weights(save)
        else:
            try:
                note = _export(save, len(item.saves) == 1, progress)
                write_file(local(save.folder) / THINNED_NAME, note.encode())
            except ShardwrightError:
                if not validate(save).thinned:
                    raise
                _check_weights(save)  # another process has thinned it, and took the shards from under us
        for path in (
            local(save.folder) / manifest.NAME,
            *_abandoned_exports(save),
            *contents.optimizer_shards([save]),
        ):
            with writing(path):
                scratch.remove(path)


def _drop_optimizer(item: Assessment, progress: Progress | None) -> None:
    """Where the weights have files of their own, nothing needs exporting. Every byte is checked first."""
    if damage := blocking_finding(check_data(item.reports[0], progress).findings):
        raise DamagedError(damage.cause, file=damage.file, advice=damage.advice, code=damage.code)
    going = contents.optimizer_shards(item.saves)
    emptied = [folder for folder in {path.parent for path in going} if set(contents.entries(folder)) <= set(going)]
    for path in (*(path for path in going if path.parent not in emptied), *emptied):
        with writing(path):
            scratch.delete(path, item.path.parent)


def _abandoned_exports(save: Save) -> list[Path]:
    """Once the note is written, nobody needs what a killed or slower process has staged."""
    starts = tuple(f".{stem}.safetensors{SCRATCH_MARK}" for stem in ("model", "weights"))
    return [entry for entry in contents.entries(local(save.path)) if entry.name.startswith(starts)]


def _export(save: Save, alone: bool, progress: Progress | None) -> thinned.Thinned:
    """A file of that name that is there already is used if it has these weights, and is never replaced."""
    folder = local(save.path)
    models = [entry.name for entry in contents.entries(folder) if entry.name.startswith(WEIGHT_FILES)]
    names = ["model.safetensors"] if alone and models in ([], ["model.safetensors"]) else []
    for name in (*names, "weights.safetensors" if alone else f"{save.tag}.safetensors"):
        file = folder / name
        if not os.path.lexists(file):
            try:
                export(
                    str(save.folder),
                    file,
                    tied="copy",
                    allow_missing=True,
                    weights="masters",
                    allow_nonfinite=True,
                    progress=progress,
                )
            except OutputError as error:
                if error.code != "output-exists":
                    raise
        if file.is_file() and not file.is_symlink() and _same_weights(save, file):
            known = thinned_contents(open_source(str(save.folder)))
            return thinned.Thinned(name, file.stat().st_size, _crc(file), known)
    advice = "Nothing of this checkpoint was removed. Move that file away, and prune again."
    raise OutputError(f"does not hold the weights of {save.folder}", file=file, advice=advice)


def _same_weights(save: Save, file: Path) -> bool:
    try:
        return diff(str(save.folder), file).same
    except ShardwrightError as error:
        if error.file == str(file):  # empty, as ZeRO-3 leaves it
            return False
        raise


def _check_weights(save: Save) -> None:
    note = thinned.read_thinned(save)
    if note is None or _crc(local(note.file(save))) != note.crc:
        advice = "The optimizer shards that are left have been kept."
        raise DamagedError("its exported weights have changed since they were written", file=save.path, advice=advice)


def _crc(file: Path) -> int:
    summed = Summed(Stored.whole(LocalPath(file)))
    run([CopyItem(summed, Sink())])
    return summed.running.crc
