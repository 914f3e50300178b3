"""Keeps an output, even a forced one, from replacing a checkpoint, a source, or files of the user's own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import ACCELERATE, TRAINER_ARGUMENTS
from shardwright.errors import OutputError
from shardwright.runs.saves import Save, find_saves, holds_shards
from shardwright.storage.addresses import Target, locate
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.text import abbreviate

# What an earlier result may have that the new one lacks, and what systems leave lying around.
_OURS = re.compile(
    r"(optimizer|other_trained)\.safetensors|additional_chat_templates"
    r"|\.DS_Store|__pycache__|\.(nfs|fuse_hidden)[0-9a-f]+"
)


def protect_sources(output: Target, save: Save, others: Iterable[StoragePath] = ()) -> None:
    """`others` are further files or folders that the command reads."""
    advice = "Choose another name for the output."
    if formats.is_shard(output.name):
        raise OutputError("has the name of a DeepSpeed shard", file=output, advice=advice)
    if isinstance(output, Path) and not os.path.exists(output):
        return
    replaced = PurePosixPath(str(output))
    if isinstance(output, Path):  # a link to a file is replaced itself
        replaced = PurePosixPath(os.path.realpath(output) if output.is_dir() else _own_path(output))
    read = [save.folder, *save.shards(), *others]
    read += [
        entry for entry in save.root.iterdir() if conventions.is_loaded(entry.name) or entry.name == TRAINER_ARGUMENTS
    ]
    for source in read:
        if any(PurePosixPath(path).is_relative_to(replaced) for path in _spellings(source)):
            raise OutputError(f"would replace {source}, which is a source", file=output, advice=advice)


def protect_checkpoints(output: Target) -> None:
    """For an output that is no checkpoint itself: a mistyped `--force` must not cost a run."""
    path = locate(output)
    if path.is_dir() and (save := next(find_saves(path), None)) and save.folder.iterdir():
        advice = "Name a new folder. It may be inside this one."
        raise OutputError(f"holds the checkpoint {save.folder}", file=output, advice=advice)


def protect_runs(output: Target) -> None:
    """For an output that is a checkpoint: it may replace one, such as an earlier result, but never a run of them."""
    path = locate(output)
    saves = list(find_saves(path)) if path.is_dir() else []
    tags = {ACCELERATE.tag if conventions.is_model_tag(each.tag) else each.tag for each in saves}
    if len(tags) > 1 or any(each.root != path for each in saves):
        protect_checkpoints(output)


def protect_strangers(output: Target, names: Iterable[str], *, checkpoint: bool) -> None:
    """A folder is replaced whole, and people take it for one to put files into.

    It may hold only `names`, which are the new one's, and what else belongs to a model, or to a `checkpoint`.
    """
    path, own = locate(output), {name.partition("/")[0] for name in names}
    is_known = conventions.is_auxiliary if checkpoint else conventions.is_model_file
    strangers = [
        entry.name
        for entry in (path.iterdir() if path.is_dir() else ())
        if entry.name not in own and not _OURS.fullmatch(entry.name) and SCRATCH_MARK not in entry.name
        if not any(each.role_of(entry.name) for each in formats.FORMATS.values() if not each.tagged)
        if not (checkpoint and holds_shards(entry) if entry.is_dir() else is_known(entry.name))
    ]
    if strangers:
        cause = f"holds {abbreviate(strangers)}, which replacing the folder would delete"
        raise OutputError(cause, file=output, advice="Name a new folder. It may be inside this one.")


def _spellings(path: StoragePath) -> Iterator[str]:
    for layer in path.layers:
        if isinstance(layer, LocalPath):
            yield from (os.path.realpath(layer.path), _own_path(layer.path))
        else:
            yield str(layer)


def _own_path(path: Path) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))
