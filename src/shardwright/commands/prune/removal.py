"""Deletes and thins, so that an interruption or a second process at any point loses nothing that should stay."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.commands.diff import diff
from shardwright.commands.export import export
from shardwright.commands.prune import contents
from shardwright.commands.prune.plan import Assessment
from shardwright.errors import DamagedError, OutputError, ShardwrightError
from shardwright.runs import thinned
from shardwright.runs.saves import Save
from shardwright.runs.validation.structure import ValidationReport
from shardwright.serialization.weights import WEIGHT_FILES
from shardwright.storage import disk
from shardwright.storage.commit import SCRATCH_MARK, write_file
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import Sink, writing
from shardwright.transfer.executor import CopyItem, Progress, run
from shardwright.transfer.sources import Stored, Summed

# The second is the name that rotation inside a job gives to what it is about to delete.
_TRASH = re.compile(rf"(?:\.shardwright-pruned-|{re.escape(SCRATCH_MARK)}0-old-)[0-9a-f]+")


def trash_in(run: Path) -> list[Path]:
    """What an interrupted prune had hidden and not yet deleted."""
    return [entry for entry in contents.entries(run) if _TRASH.fullmatch(entry.name)]


def delete(item: Assessment) -> None:
    """Each folder is hidden first, in one step, so that nobody finds half of it."""
    held = item.holdings()
    for path in held.ours if held.foreign else [item.path]:
        trash = item.path.with_name(f".shardwright-pruned-{os.urandom(8).hex()}")
        with writing(path):
            try:
                disk.rename(path, trash)
            except FileNotFoundError:  # another process was quicker
                continue
            disk.sync_folder(trash.parent)
        remove(trash)


def remove(path: Path) -> None:
    """Two processes in one tree make each other's calls fail, so go on while that may be the reason.

    NFS keeps a file that is open somewhere, under a name that cannot be deleted. The next prune takes what that leaves.
    """
    with writing(path):
        for _ in range(100):
            try:
                disk.remove(path)
            except OSError as error:
                if error.errno == errno.EBUSY and _TRASH.fullmatch(path.name):
                    return
                if error.errno not in (errno.ENOTEMPTY, errno.ESTALE):
                    raise
            if not os.path.lexists(path):
                return


def thin(item: Assessment, progress: Progress | None) -> None:
    """The weights are synced, read back and compared, and noted, before the first shard goes."""
    for save, survey in zip(item.saves, item.surveys, strict=True):
        if survey.thinned:
            _check_weights(save)
        else:
            try:
                note = _export(save, len(item.saves) == 1, progress)
                write_file(Path(str(save.folder), thinned.NAME), note.encode())
            except ShardwrightError:
                if not ValidationReport(save).thinned:
                    raise
                _check_weights(save)  # another process has thinned it, and took the shards from under us
        for path in (
            Path(str(save.folder), manifest.NAME),
            *_abandoned_exports(save),
            *contents.optimizer_shards([save]),
        ):
            remove(path)


def _abandoned_exports(save: Save) -> list[Path]:
    """Once the note is written, nobody needs what a killed or slower process has staged."""
    starts = tuple(f".{stem}.safetensors{SCRATCH_MARK}" for stem in ("model", "weights"))
    return [entry for entry in contents.entries(Path(str(save.path))) if entry.name.startswith(starts)]


def _export(save: Save, alone: bool, progress: Progress | None) -> thinned.Thinned:
    """A file of that name that is there already is used if it has these weights, and is never replaced."""
    folder = Path(str(save.path))
    models = [entry.name for entry in contents.entries(folder) if entry.name.startswith(WEIGHT_FILES)]
    names = ["model.safetensors"] if alone and models in ([], ["model.safetensors"]) else []
    for name in (*names, "weights.safetensors" if alone else f"{save.tag}.safetensors"):
        file = folder / name
        if not os.path.lexists(file):
            try:
                export(str(save.folder), file, tied="copy", allow_missing=True, progress=progress)
            except OutputError as error:
                if error.code != "output-exists":
                    raise
        if file.is_file() and not file.is_symlink() and _same_weights(save, file):
            return thinned.Thinned(name, file.stat().st_size, _crc(file))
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
    if note is None or _crc(Path(str(note.file(save)))) != note.crc:
        advice = "The optimizer shards that are left have been kept."
        raise DamagedError("its exported weights have changed since they were written", file=save.path, advice=advice)


def _crc(file: Path) -> int:
    summed = Summed(Stored.whole(LocalPath(file)))
    run([CopyItem(summed, Sink())])
    return summed.running.crc
