"""From a user's path to a survey, however damaged the save is. Shared by the commands that report on saves."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.containers.weights import WEIGHT_FILES
from shardwright.errors import DamagedError, NotFoundError
from shardwright.runs.choose import choose_save, one_run
from shardwright.runs.health.findings import Finding, from_error
from shardwright.runs.health.framework_files import point_latest
from shardwright.runs.saves import Save, list_saves
from shardwright.storage.addresses import locate
from shardwright.storage.places import Place
from shardwright.text import command

Paths = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Chosen:
    """`findings` are those of the choice itself: a `latest` that leads nowhere."""

    given: Place
    save: Save
    reason: str
    findings: tuple[Finding, ...] = ()


def choose(path: str | os.PathLike[str], tag: str | None, also: Paths) -> Chosen:
    """As every command chooses, except that a dangling `latest` is reported and the newest save taken."""
    given = locate(path, also)
    try:
        return Chosen(given, *choose_save(given, tag))
    except NotFoundError:
        if tag is None and given.is_dir() and not list_saves(given):
            names = [entry.name for entry in given.iterdir()]
            if "trainer_state.json" in names and any(name.startswith(WEIGHT_FILES) for name in names):
                return Chosen(given, Save(given, given), "named by its path")
        raise
    except DamagedError as error:
        if error.code != "latest-dangling":
            raise
        folder = given if given.is_dir() else given.parent
        saves = one_run(folder, list_saves(folder))
        save = saves[-1] if saves else Save(folder, folder)
        has_shards = str(save.root) != str(save.folder)
        fix = point_latest(save.root, save.tag) if has_shards else command("latest", save.run)
        return Chosen(given, save, "the highest step", (from_error(error, folder, fix, "resuming"),))


def run_saves(place: Place) -> list[list[Save]]:
    """A run's checkpoints, oldest first. One has several saves if Accelerate was given several models."""
    advice = "Name the folder that holds the run's checkpoints."
    if not place.is_dir():
        raise NotFoundError("is not a folder", file=place, advice=advice) if place.is_file() else place.not_found()
    saves = one_run(place, list_saves(place))
    if not saves:
        raise NotFoundError("holds no DeepSpeed checkpoint", file=place, advice=advice)
    by_path: dict[str, list[Save]] = {}
    for save in saves:
        by_path.setdefault(str(save.path), []).append(save)
    return list(by_path.values())
