"""Which save, or which run, a user's path means."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import LATEST, LATEST_FILES, STEP_TAG, TRAINER_STATE
from shardwright.checkpoint.findings import Finding, from_error
from shardwright.errors import DamagedError, NotFoundError
from shardwright.runs import commit
from shardwright.runs.history import History, likely_step, trace
from shardwright.runs.saves import (
    Save,
    find_saves,
    holds_shards,
    legible_latest,
    list_saves,
    one_each,
    read_latest,
    save_at,
    save_in_file,
)
from shardwright.runs.validation.frameworks import point_latest
from shardwright.serialization.weights import WEIGHT_FILES
from shardwright.storage.addresses import locate_once
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.text import abbreviate, command
from shardwright.transfer.communicator import COMMUNICATOR

T = TypeVar("T")
C = TypeVar("C")
_MAX_ATTEMPTS = 20
_WHAT_TO_NAME = "Name a run folder, a checkpoint folder or a shard that DeepSpeed or FSDP saved."


class Choice(NamedTuple):
    """A save, and why it is the one meant."""

    save: Save
    reason: str


def choose_save(path: StoragePath, tag: str | None = None) -> Choice:
    """The save named by `tag`, else by `latest`, else the newest one. It may be damaged."""
    if not path.is_dir():
        if own := save_in_file(path):
            return Choice(own, "named by its path")
        path = _folder_of(path)
    if tag is not None:
        return Choice(_tagged(path, tag), "named by its tag")
    if own := save_at(path):
        return Choice(Save.at(_behind_link(path), own.format), "named by its path")
    if choice := _by_latest(path):
        return choice
    saves = list_saves(path)
    if not saves:
        raise NotFoundError("holds no checkpoint", file=path, advice=_WHAT_TO_NAME)
    save, reason = _newest(path, saves)
    pointed = _by_latest(save.root)
    return pointed or Choice(save, reason)


def _newest(path: StoragePath, saves: list[Save]) -> Choice:
    saves = one_each(one_run(path, saves))
    finished = [save for save in saves if not is_unfinished(save, saves)] or saves
    history = trace(finished)
    history.require_one_run(path)
    tip = history.line[-1]
    if not saves[1:]:
        return Choice(tip, "the only save")
    if ahead := [save for save in saves if likely_step(save) > likely_step(tip)]:
        return Choice(
            tip, "the newest save" if ahead[0] in finished else f"the newest finished save, unlike {ahead[0].path.name}"
        )
    return Choice(tip, "the highest step")


def is_unfinished(save: Save, saves: list[Save]) -> bool:
    """Whether a framework's folder lacks all that comes last in a save, as while a job is writing it."""
    if save.unstarted and commit.unfinished(save.root):
        return True
    if save.path != save.root or save.manifest or any((save.root / name).is_file() for name in (LATEST, TRAINER_STATE)):
        return False
    last = LATEST if save.format.tagged and not save.unstarted else TRAINER_STATE
    return any(other.path == other.root and (other.root / name).is_file() for other in saves for name in {LATEST, last})


def following_a_job(
    given: StoragePath, choose: Callable[[], C], saves: Callable[[C], Iterable[Save]], use: Callable[[C], T]
) -> T:
    """`use(choose())`, and again if it fails because a running job has meanwhile replaced or deleted the `saves`."""
    failure, tried = None, None
    for _ in range(_MAX_ATTEMPTS if COMMUNICATOR.get().size == 1 and isinstance(given, LocalPath) else 1):
        chosen = None
        try:
            choice = choose()
            chosen = [(save.folder, save.manifest and save.manifest.id) for save in saves(choice)]
            if failure is None or chosen != tried:
                return use(choice)
        except (DamagedError, NotFoundError) as error:
            if failure is None or chosen != tried:
                failure, tried = error, chosen
                continue
        break
    assert failure is not None
    raise failure


def names_a_save(name: str) -> bool:
    """Whether a file of this name stands for its folder's save."""
    return name in LATEST_FILES or formats.detect([name]) is not None


def names_one_model(given: StoragePath, tag: str | None, save: Save) -> bool:
    """Whether the user has picked this tag folder, and not just the checkpoint that holds it."""
    return save.tag == (tag or "").rstrip("/") or save.folder in (given, given.parent)


def _folder_of(file: StoragePath) -> StoragePath:
    if not file.is_file():
        raise file.not_found()
    if not names_a_save(file.name) and not ((own := save_at(file.parent)) and own.role_of(file)):
        raise NotFoundError("is not a checkpoint", file=file, advice=_WHAT_TO_NAME)
    return file.parent


def _behind_link(folder: StoragePath) -> StoragePath:
    """A link to a tag folder leads away from the framework's files, unless it is the link that lies among them."""
    if isinstance(folder, LocalPath) and os.path.islink(folder.path):
        real = LocalPath(os.path.realpath(folder.path))
        if (real.parent / LATEST).is_file() and not (folder.parent / LATEST).is_file():
            return real
    return folder


def _inside(root: StoragePath, tag: str) -> StoragePath | None:
    """The folder that a tag stands for. None if there is none, or if the tag leads out of `root`."""
    path = PurePosixPath(tag.removeprefix(f"{root}/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        return None
    folder = root / str(path)
    return folder if folder.is_dir() else None


def _tagged(path: StoragePath, tag: str) -> Save:
    saves = list(find_saves(path))
    folder = _inside(path, tag)
    if folder and holds_shards(folder):
        return Save(path, folder)
    if folder and (own := save_at(folder)):
        return own
    matches = [save for save in saves if tag.rstrip("/") in (save.tag, save.root.name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        advice = f"Name one by its path: {abbreviate([save.folder for save in matches])}."
        raise NotFoundError(f"holds several saves with the tag {tag!r}", file=path, advice=advice)
    raise NotFoundError(f"holds no save with the tag {tag!r}", file=path, advice=_offer(saves))


def _by_latest(root: StoragePath) -> Choice | None:
    tag = read_latest(root)
    if tag is None:
        return None
    if folder := _inside(root, tag):
        inner = [] if holds_shards(folder) else list(find_saves(folder))
        return Choice(inner[0] if len(inner) == 1 else Save(root, folder), "named by latest")
    # A renamed folder is still the save that `latest` means, if the step proves it or it could be no other.
    saves = [save for save in find_saves(root) if save.root == root]
    number = STEP_TAG.fullmatch(tag)
    renamed = [save for save in saves if save.step == int(number[1])] if number else []
    if len(renamed) == 1 or (conventions.is_fixed_tag(tag) and len(saves) == 1):
        return Choice((renamed or saves)[0], f"latest names {tag}, which has been renamed")
    cause = f"names {tag[:200]!r}, which is not a folder beside it"
    raise DamagedError(cause, file=root / LATEST, advice=_offer(saves), code="latest-dangling")


def _offer(saves: list[Save]) -> str:
    if not saves:
        return "No save is there. Check the path."
    return f"Choose one of the saves that are there with --tag: {abbreviate([save.tag for save in saves], 5)}."


def one_run(path: StoragePath, saves: list[Save]) -> list[Save]:
    """The saves of the one run that `path` means, since steps of different runs cannot be compared.

    A run's folder often holds a copy, a link or a resharded form of one of its saves too. Those are passed over, as
    long as each is a single step that is not ahead of the run's own. So are exports and conversions to other formats.
    """
    for preferred in (lambda save: save.format.tagged, lambda save: save.format is not formats.ONE_FILE):
        if any(preferred(save) and not save.unstarted for save in saves):
            saves = [save for save in saves if preferred(save) or _is_a_frameworks(save)]
    runs = {save.run for save in saves}
    if len(runs) < 2:
        return saves
    own = [save for save in saves if save.run == path]
    newest = max((save.step or 0 for save in own), default=-1)
    guests = [save for save in saves if save not in own]
    steps = {save.run: save.step for save in guests}
    rivals = [save for save in guests if save.step is None or save.step > newest or save.step != steps[save.run]]
    if not rivals:
        return own
    advice = (
        f"Name one checkpoint, or move {rivals[0].run} out of it."
        if own
        else f"Name one: {abbreviate(sorted(map(str, runs)))}."
    )
    raise NotFoundError("holds the saves of several runs", file=path, advice=advice)


def _is_a_frameworks(save: Save) -> bool:
    return save.format is not formats.ONE_FILE and conventions.is_checkpoint_folder(save.path.name)


Paths = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Chosen:
    """A choice for a command that reports damage. `findings` are those of the choice itself: a `latest` that leads
    nowhere.
    """

    given: StoragePath
    save: Save
    reason: str
    findings: tuple[Finding, ...] = ()

    def findings_besides(self, others: Iterable[Finding]) -> list[Finding]:
        """Its findings, less those of a kind that validation has reported already."""
        reported = {each.code for each in others}
        return [each for each in self.findings if each.code not in reported]

    def other_models(self, tag: str | None) -> list[Save]:
        """The other engines of the same save, unless the user has named one."""
        return (
            []
            if names_one_model(self.given, tag, self.save)
            else [each for each in self.save.models() if each != self.save]
        )


def choose(path: str | os.PathLike[str], tag: str | None, also: Paths) -> Chosen:
    """As every command chooses, except that a dangling `latest` is reported and the newest save taken."""
    given = locate_once(path, also)
    try:
        return Chosen(given, *choose_save(given, tag))
    except NotFoundError:
        if tag is None and given.is_dir() and not list_saves(given):
            names = [entry.name for entry in given.iterdir()]
            if TRAINER_STATE in names and any(name.startswith(WEIGHT_FILES) for name in names):
                return Chosen(given, Save(given, given), "named by its path")
        raise
    except DamagedError as error:
        if error.code != "latest-dangling":
            raise
        folder = given if given.is_dir() else given.parent
        saves = list_saves(folder)
        save, reason = _newest(folder, saves) if saves else (Save(folder, folder), "the highest step")
        fix = command("latest", save.run) if save.unstarted else point_latest(save.root, save.tag)
        return Chosen(given, save, reason, (from_error(error, folder, fix, "resuming"),))


def run_history(path: StoragePath) -> History[Save]:
    """The checkpoints of the run that `path` means, with one save standing for each."""
    advice = "Name the folder that holds the run's checkpoints."
    if not path.is_dir():
        raise NotFoundError("is not a folder", file=path, advice=advice) if path.is_file() else path.not_found()
    saves = one_each(one_run(path, list_saves(path)))
    if not saves:
        raise NotFoundError("holds no checkpoint", file=path, advice=advice)
    tag = legible_latest(saves[0].run)
    history = trace(saves, named=next((save for save in saves if tag and save.folder == save.run / tag), None))
    history.require_one_run(path)
    return history
