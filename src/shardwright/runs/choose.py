"""Which save a user's path means."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from shardwright.errors import DamagedError, NotFoundError
from shardwright.layouts.files import is_shard_name
from shardwright.runs.saves import Save, find_saves, holds_shards, list_saves
from shardwright.storage.places import LocalPlace, Place
from shardwright.text import some

_MOST_LATEST = 4096
_FRAMEWORK_TAGS = ("pytorch_model", "checkpoint")  # Accelerate and Lightning use one tag for every save


class Choice(NamedTuple):
    save: Save
    reason: str


def choose_save(place: Place, tag: str | None = None) -> Choice:
    """The save named by `tag`, else by `latest`, else the one with the highest step. It may be damaged."""
    if not place.is_dir():
        place = _folder_of(place)
    if tag is not None:
        return Choice(_tagged(place, tag), "named by its tag")
    if holds_shards(place):
        return Choice(Save.at(_behind_link(place)), "named by its path")
    if choice := _by_latest(place):
        return choice
    saves = list_saves(place)
    if not saves:
        advice = "Name a run folder, a checkpoint folder or a shard: the shards' names end in _states.pt."
        raise NotFoundError("holds no DeepSpeed checkpoint", file=place, advice=advice)
    saves = one_run(place, saves)
    return _by_latest(saves[-1].root) or Choice(saves[-1], "the highest step" if saves[1:] else "the only save")


def read_latest(root: Place) -> str | None:
    """The tag that a folder's `latest` names, however it was typed. None if the file is absent or blank."""
    for file in (root / "latest", root / "latest_universal"):
        if file.is_file():
            lines = file.read_text(_MOST_LATEST).replace("\0", "").replace("\ufeff", "").strip().splitlines()
            lines = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
            if len(set(lines)) > 1:
                advice = "Leave only the tag in it, or choose a save with --tag."
                raise DamagedError("has more than one line", file=file, advice=advice, code="latest-dangling")
            return lines[0].strip("\"'").rstrip("/\\") or None if lines else None
    return None


def _folder_of(file: Place) -> Place:
    if not file.is_file():
        raise file.not_found()
    if not is_shard_name(file.name) and file.name not in ("latest", "latest_universal"):
        advice = "Name a run folder, a checkpoint folder or a shard: the shards' names end in _states.pt."
        raise NotFoundError("is not a DeepSpeed checkpoint", file=file, advice=advice)
    return file.parent


def _behind_link(folder: Place) -> Place:
    """A link to a tag folder leads away from the framework's files, unless it is the link that lies among them."""
    if isinstance(folder, LocalPlace) and os.path.islink(folder.path):
        real = LocalPlace(os.path.realpath(folder.path))
        if (real.parent / "latest").is_file() and not (folder.parent / "latest").is_file():
            return real
    return folder


def _inside(root: Place, tag: str) -> Place | None:
    """The folder that a tag stands for. None if there is none, or if the tag leads out of `root`."""
    path = PurePosixPath(tag.removeprefix(f"{root}/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        return None
    folder = root / str(path)
    return folder if folder.is_dir() else None


def _tagged(place: Place, tag: str) -> Save:
    saves = list(find_saves(place))
    folder = _inside(place, tag)
    if folder and holds_shards(folder):
        return Save(place, folder)
    matches = [save for save in saves if tag.rstrip("/") in (save.tag, save.root.name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        advice = f"Name one by its path: {some([save.folder for save in matches])}."
        raise NotFoundError(f"holds several saves with the tag {tag!r}", file=place, advice=advice)
    raise NotFoundError(f"holds no save with the tag {tag!r}", file=place, advice=_offer(saves))


def _by_latest(root: Place) -> Choice | None:
    tag = read_latest(root)
    if tag is None:
        return None
    if folder := _inside(root, tag):
        inner = [] if holds_shards(folder) else list(find_saves(folder))
        return Choice(inner[0] if len(inner) == 1 else Save(root, folder), "named by latest")
    # A renamed folder is still the save that `latest` means, if the step proves it or it could be no other.
    saves = [save for save in find_saves(root) if str(save.root) == str(root)]
    number = re.fullmatch(r"global_step(\d{1,18})", tag)
    renamed = [save for save in saves if save.step == int(number[1])] if number else []
    if len(renamed) == 1 or (tag in _FRAMEWORK_TAGS and len(saves) == 1):
        return Choice((renamed or saves)[0], f"latest names {tag}, which has been renamed")
    cause = f"names {tag[:200]!r}, which is not a folder beside it"
    raise DamagedError(cause, file=root / "latest", advice=_offer(saves), code="latest-dangling")


def _offer(saves: list[Save]) -> str:
    if not saves:
        return "No save is there. Check the path."
    return f"Choose one of the saves that are there with --tag: {some([save.tag for save in saves], 5)}."


def one_run(place: Place, saves: list[Save]) -> list[Save]:
    """Steps of different runs cannot be compared.

    A run's folder often holds a copy, a link or a resharded form of one of its saves too. Those are passed over, as
    long as each is a single step that is not ahead of the run's own.
    """
    runs = {str(save.run) for save in saves}
    if len(runs) < 2:
        return saves
    own = [save for save in saves if str(save.run) == str(place)]
    newest = max((save.step or 0 for save in own), default=-1)
    guests = [save for save in saves if save not in own]
    steps = {str(save.run): save.step for save in guests}
    rivals = [save for save in guests if save.step is None or save.step > newest or save.step != steps[str(save.run)]]
    if not rivals:
        return own
    advice = f"Name one checkpoint, or move {rivals[0].run} out of it." if own else f"Name one: {some(sorted(runs))}."
    raise NotFoundError("holds the saves of several runs", file=place, advice=advice)
