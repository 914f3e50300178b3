"""Keeps an output, even a forced one, from replacing a checkpoint or anything else that is being read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from shardwright.errors import OutputError
from shardwright.layouts.files import is_shard_name
from shardwright.runs.saves import Save, find_saves
from shardwright.storage.addresses import Target, locate
from shardwright.storage.places import LocalPlace, Place

_RESUME_FILES = re.compile(
    r"(rng_state|random_states|scheduler|training_args|optimizer|sampler|scaler)\w*\.(pt|pth|bin)"
)


def protect_sources(output: Target, save: Save, others: Iterable[Place] = ()) -> None:
    """`others` are further files or folders that the command reads."""
    advice = "Choose another name for the output."
    if is_shard_name(output.name):
        raise OutputError("has the name of a DeepSpeed shard", file=output, advice=advice)
    if isinstance(output, Path) and not output.exists():
        return
    replaced = PurePosixPath(str(output))
    if isinstance(output, Path):  # a link to a file is replaced itself
        replaced = PurePosixPath(os.path.realpath(output) if output.is_dir() else _own_path(output))
    read = [save.folder, *(entry for entry in save.folder.iterdir() if is_shard_name(entry.name)), *others]
    read += [entry for entry in save.root.iterdir() if _RESUME_FILES.fullmatch(entry.name)]
    for place in read:
        if any(PurePosixPath(path).is_relative_to(replaced) for path in _spellings(place)):
            raise OutputError(f"would replace {place}, which is a source", file=output, advice=advice)


def protect_checkpoints(output: Target) -> None:
    """For an output that is no checkpoint itself: a mistyped `--force` must not cost a run."""
    place = locate(output)
    if place.is_dir() and (save := next(find_saves(place), None)) and save.folder.iterdir():
        advice = "Name a new folder. It may be inside this one."
        raise OutputError(f"holds the checkpoint {save.folder}", file=output, advice=advice)


def _spellings(place: Place) -> Iterator[str]:
    for layer in place.layers:
        if isinstance(layer, LocalPlace):
            yield from (os.path.realpath(layer.path), _own_path(layer.path))
        else:
            yield str(layer)


def _own_path(path: Path) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))
