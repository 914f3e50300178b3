"""The three places that may hold a save: a node's run folder, the links that it keeps for replicas, and the mirror."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shardwright.checkpoint.conventions import ACCELERATE_RUN
from shardwright.checkpoint.manifest import ORIGIN_NAME, Manifest
from shardwright.runs.candidates import ResumeRequest, Store
from shardwright.storage.addresses import locate
from shardwright.storage.documents import JsonFormat
from shardwright.storage.paths import LocalPath, StoragePath

_AGAIN = re.compile(r"@step\d+-[0-9a-f]{8}$")


def base_of(store: Store, request: ResumeRequest, mirror: str | None) -> StoragePath:
    if store == "mirror":
        return locate(mirror or "")
    return LocalPath(kept_folder(request.run, request.root is not None) if store == "kept" else request.run)


def kept_folder(run: Path, nested: bool) -> Path:
    """Hard links to the newest save that has all its replicas, which outlive its rotation or replacement.

    `nested` means a framework's run. Accelerate takes everything in its `checkpoints` folder for a checkpoint.
    """
    run = Path(os.path.abspath(run))
    return (run.parent if nested and run.name == ACCELERATE_RUN else run) / ".shardwright-kept"


def second_name(name: str, save: Manifest) -> str:
    """For a save in the mirror, when an earlier one has the plain name."""
    return f"{name}@step{save.step}-{save.id[:8]}"


def plain_name(stored: str) -> str:
    return _AGAIN.sub("", stored)


def run_name(run: Path) -> str:
    """The end of the path, which is all that stays when a run moves to other machines."""
    run = Path(os.path.abspath(run))
    return f"{run.parent.name}/{run.name}" if run.name == ACCELERATE_RUN else run.name


@dataclass(frozen=True)
class _Origin:
    """In a mirrored tag folder: which run folder it came from, since one job may save into several."""

    run: str


_ORIGIN = JsonFormat(_Origin, "a file that names a run folder", "Delete it.")


def encode_origin(run: Path) -> bytes:
    return _ORIGIN.encode(_Origin(run_name(run)))


def read_origin(folder: StoragePath) -> str | None:
    """None for a save that something else put in the mirror."""
    origin = _ORIGIN.read(folder / ORIGIN_NAME)
    return origin.run if origin else None
