"""The files around the shards, which go to the new folder too."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from shardwright.checkpoint import manifest
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.runs.saves import Save, holds_shards
from shardwright.runs.validation.frameworks import Framework
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.text import abbreviate
from shardwright.transfer.sources import Stored

#: In a folder that many saves share, a larger file is taken to belong to none of them.
SHARED_FILE = 64 << 20
_MAX_DEPTH = 8
_MARKERS = ("latest", "latest_universal")
#: In a tag folder, what describes or holds the old layout.
_OLD_LAYOUT = (manifest.NAME, "offloaded_tensors", "zero")
_OWN = re.compile(r"trainer_state\.json|random_states_")
_ACCELERATE_TAG = re.compile(r"pytorch_model(_\d+)?")


@dataclass
class Surroundings:
    """`files` are by their path from the new `latest`."""

    files: dict[str, Callable[[], Source]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def new_tag(save: Save) -> str:
    return save.tag.removesuffix("_universal") or save.tag


def other_models(save: Save, framework: Framework) -> list[Save]:
    """Accelerate saves each prepared model under a tag of its own, and loads them all."""
    if framework != "Accelerate" or not _ACCELERATE_TAG.fullmatch(save.tag):
        return []
    tags = [entry for entry in save.root.iterdir() if _ACCELERATE_TAG.fullmatch(entry.name) and holds_shards(entry)]
    return [Save(save.root, folder) for folder in tags if folder.name != save.tag]


def surroundings(saves: list[Save], framework: Framework) -> Surroundings:
    """A framework's folder belongs to one save, and is copied whole. A bare engine's may hold anything."""
    found, root, left = Surroundings(), saves[0].root, []
    for save in saves:
        for entry in save.folder.iterdir():
            if not is_shard_name(entry.name) and entry.name not in _OLD_LAYOUT:
                found.files |= dict(_walk(entry, f"{new_tag(save)}/{entry.name}"))
    entries = root.iterdir()
    if not any(entry.name in _MARKERS or _OWN.match(entry.name) for entry in entries):
        return found  # a tag folder that was moved away from its run
    for entry in entries:
        if entry.name in _MARKERS or entry.name.startswith(".") or holds_shards(entry):
            continue
        if framework != "DeepSpeed" or (entry.is_file() and entry.size() <= SHARED_FILE):
            found.files |= dict(_walk(entry, entry.name))
        else:
            left.append(entry.name)
    if left:
        found.notes.append(f"Not copied from {root}, as no part of this save: {abbreviate(left)}.")
    return found


def _walk(path: StoragePath, name: str, depth: int = 0) -> Iterator[tuple[str, Callable[[], Source]]]:
    if SCRATCH_MARK in path.name or depth > _MAX_DEPTH:
        return
    if not path.is_dir():
        yield name, partial(Stored.whole, path)
        return
    entries = path.iterdir()
    if not any(entry.name in (*_MARKERS, ".metadata") or is_shard_name(entry.name) for entry in entries):
        for entry in entries:  # and so not another checkpoint that was put inside this one
            yield from _walk(entry, f"{name}/{entry.name}", depth + 1)
