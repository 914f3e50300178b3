"""Checks of the files that a framework loads when it resumes."""

from __future__ import annotations

import contextlib

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.manifest import ManifestCheck
from shardwright.errors import DamagedError
from shardwright.serialization.torch_reader import open_torch_file, zip_records
from shardwright.storage.paths import StoragePath
from shardwright.transfer.verifier import Record


def own_records(file: StoragePath) -> list[Record]:
    """The checksums that such a file carries in itself, if any. Raises if it does not open."""
    if file.name == TRAINER_STATE:
        read_trainer_state(file)
        return []
    if conventions.state_kind(file.name) in ("rng", "scheduler"):
        return list(open_torch_file(file).records())
    return zip_records(file)  # it holds the script's own objects, and perhaps in a format of the script's own


def best_records(name: str, file: StoragePath, check: ManifestCheck) -> list[Record]:
    """What to check an auxiliary file's bytes against: the manifest's checksums, or if it was edited, its own."""
    if check.manifest and (entry := check.vouches_for(name)):
        return check.manifest.records(entry, file)
    with contextlib.suppress(DamagedError):  # validation has said so, if a resume loads it
        return [record for record in own_records(file) if record.crc is not None] if conventions.is_loaded(name) else []
    return []
