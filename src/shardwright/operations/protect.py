"""Keeps an output, even a forced one, from replacing a checkpoint or anything else that is being read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.layouts.files import is_shard_name
from shardwright.runs.saves import Save, find_saves
from shardwright.storage.places import LocalPlace, Place

_RESUME_FILES = re.compile(
    r"(rng_state|random_states|scheduler|training_args|optimizer|sampler|scaler)\w*\.(pt|pth|bin)"
)


def protect_sources(output: Path, save: Save, others: Iterable[Place] = ()) -> None:
    """`others` are further files or folders that the command reads."""
    advice = "Choose another name for the output."
    if is_shard_name(output.name):
        raise OutputError("has the name of a DeepSpeed shard", file=output, advice=advice)
    if not output.exists():
        return
    target = Path(os.path.realpath(output) if output.is_dir() else Path(os.path.realpath(output.parent), output.name))
    read = [save.folder, *(entry for entry in save.folder.iterdir() if is_shard_name(entry.name)), *others]
    read += [entry for entry in save.root.iterdir() if _RESUME_FILES.fullmatch(entry.name)]
    for place in read:
        if isinstance(place, LocalPlace):
            spellings = (os.path.realpath(place.path), Path(os.path.realpath(place.path.parent), place.path.name))
            if any(Path(path).is_relative_to(target) for path in spellings):
                raise OutputError(f"would replace {place}, which is a source", file=output, advice=advice)


def protect_checkpoints(output: Path) -> None:
    """For an output that is no checkpoint itself: a mistyped `--force` must not cost a run."""
    if output.is_dir() and (save := next(find_saves(LocalPlace(output)), None)) and save.folder.iterdir():
        advice = "Name a new folder. It may be inside this one."
        raise OutputError(f"holds the checkpoint {save.folder}", file=output, advice=advice)
