"""The three places that may hold a save: a node's run folder, the links that it keeps for replicas, and the mirror."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Literal

from shardwright.checkpoint.manifest import Manifest
from shardwright.errors import DamagedError
from shardwright.runs.candidates import ResumeRequest
from shardwright.storage.addresses import locate
from shardwright.storage.documents import require_version
from shardwright.storage.paths import LocalPath, StoragePath

Store = Literal["disk", "kept", "mirror"]

#: In a mirrored tag folder: which run folder it came from, since one job may save into several.
ORIGIN = "shardwright-origin.json"
_ORIGIN_VERSION = 1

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
    return (run.parent if nested and run.name == "checkpoints" else run) / ".shardwright-kept"


def second_name(name: str, save: Manifest) -> str:
    """For a save in the mirror, when an earlier one has the plain name."""
    return f"{name}@step{save.step}-{save.id[:8]}"


def plain_name(stored: str) -> str:
    return _AGAIN.sub("", stored)


def run_name(run: Path) -> str:
    """The end of the path, which is all that stays when a run moves to other machines."""
    run = Path(os.path.abspath(run))
    return f"{run.parent.name}/{run.name}" if run.name == "checkpoints" else run.name


def encode_origin(run: Path) -> bytes:
    return json.dumps({"version": _ORIGIN_VERSION, "run": run_name(run)}).encode()


def read_origin(folder: StoragePath) -> str | None:
    """None for a save that something else put in the mirror."""
    file = folder / ORIGIN
    if not file.is_file():
        return None
    try:
        origin = json.loads(file.read_bytes())
        require_version(origin["version"], _ORIGIN_VERSION, file)
        return str(origin["run"])
    except (ValueError, LookupError, TypeError) as error:
        raise DamagedError("does not name a run folder", file=file, advice="Delete it.") from error
