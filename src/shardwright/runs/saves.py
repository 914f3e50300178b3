"""Lists the saves under a path, oldest first."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from shardwright.errors import DamagedError, ShardwrightError
from shardwright.formats.deepspeed.files import TagFolder, is_shard_name
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.storage.paths import StoragePath, is_denied

# Lightning's default is the deepest: lightning_logs/version_0/checkpoints/NAME.ckpt/checkpoint.
_MAX_DEPTH = 5
_MAX_FOLDERS = 20_000
_DEFAULT_TAG = re.compile(r"global_step\d+")
_FRAMEWORK_ROOT = re.compile(r"checkpoint[-_]\d+")  # Trainer's and Accelerate's
_OWN_ROOT = re.compile(r"(?:tmp-)?checkpoint[-_]\d")


@dataclass(frozen=True, eq=False)
class Save:
    """One call of `save_checkpoint`, finished or not.

    Attributes:
        root: The folder that the call was given: it has `latest` and the framework's files.
        folder: The tag folder, with the shards. It is `root` itself for a save that never got that far.
    """

    root: StoragePath
    folder: StoragePath

    @classmethod
    def at(cls, folder: StoragePath) -> Save:
        return cls(folder.parent, folder)

    @property
    def tag(self) -> str:
        return self.folder.name

    @cached_property
    def path(self) -> StoragePath:
        """What to resume from: the framework's folder for this save alone, or else the tag folder."""
        if self.tag == "checkpoint" or self.tag.startswith("pytorch_model"):
            return self.root
        return self.root if _OWN_ROOT.match(self.root.name) and not _is_a_run(self.root) else self.folder

    @property
    def run(self) -> StoragePath:
        """The folder that holds this save and the run's others."""
        return self.path.parent

    @cached_property
    def step(self) -> int | None:
        """As a model file records it. None if the first two cannot be read."""
        try:
            groups = TagFolder.scan(self.folder).groups.values()
        except ShardwrightError:
            return None
        for path in [p for shards in groups for p in (shards.model, *shards.rank_models.values()) if p][:2]:
            try:
                return ModelFile(path).step
            except ShardwrightError:
                continue
        return None

    @property
    def number(self) -> int | None:
        """The number in the folder's name, which is usually the step."""
        for name in (self.folder.name, self.root.name):
            numbers = re.findall(r"step[=_-]?(\d{1,18})", name) or re.findall(r"\d{1,18}", name)
            if numbers and not name.startswith("pytorch_model"):
                return int(numbers[-1])
        return None


def _is_a_run(folder: StoragePath) -> bool:
    """A bare engine's run folder may be called checkpoint-1 too. It has several tags, and nothing of Trainer's."""
    try:
        names = [entry.name for entry in folder.iterdir()]
    except ShardwrightError:
        return False
    trainers = any(name.startswith(("training_args", "trainer_state", "rng_state")) for name in names)
    return not trainers and sum(bool(_DEFAULT_TAG.fullmatch(name)) for name in names) > 1


def holds_shards(folder: StoragePath) -> bool:
    return folder.is_dir() and any(is_shard_name(entry.name) for entry in folder.iterdir())


def list_saves(path: StoragePath) -> list[Save]:
    """Every save at or below `path`, by step, with the number in the name breaking ties.

    A save whose step cannot be read must not slip behind older ones, so then the names decide.
    """
    saves = list(find_saves(path))
    if len(saves) < 2:
        return saves
    if all(save.step is not None for save in saves):
        return sorted(saves, key=lambda save: (save.step, save.number or 0, str(save.folder)))
    if all(save.number is not None for save in saves):
        return sorted(saves, key=lambda save: (save.number, save.step or 0, str(save.folder)))
    return sorted(saves, key=lambda save: (_likely_step(save), save.number or 0, str(save.folder)))


def _likely_step(save: Save) -> float:
    if save.step is not None:
        return save.step
    names_the_step = "step" in save.tag + save.root.name or save.tag.startswith("checkpoint-")
    return save.number if names_the_step and save.number is not None else float("inf")


def find_saves(path: StoragePath) -> Iterator[Save]:
    """As `list_saves`, in no order and with no file opened. Hidden and `tmp-checkpoint-*` folders are passed over."""
    budget = iter(range(_MAX_FOLDERS))

    def below(folder: StoragePath, depth: int) -> Iterator[Save]:
        entries = folder.iterdir()
        if any(is_shard_name(entry.name) for entry in entries) or _DEFAULT_TAG.fullmatch(folder.name):
            yield Save.at(folder)
            return
        found = False
        for entry in entries if depth < _MAX_DEPTH else ():
            if (
                not entry.name.startswith((".", "tmp-checkpoint-"))
                and entry.is_dir()
                and next(budget, None) is not None
            ):
                try:
                    for save in below(entry, depth + 1):
                        found = True
                        yield save
                except ShardwrightError as error:
                    if not isinstance(error, DamagedError) and not is_denied(error):
                        raise  # it may hold the newest save
                    # Gone, or closed to us as lost+found is. But a save that we may not read is still the newest.
                    if _DEFAULT_TAG.fullmatch(entry.name) or _FRAMEWORK_ROOT.fullmatch(entry.name):
                        found = True
                        yield Save.at(entry)
        if not found and _FRAMEWORK_ROOT.fullmatch(folder.name):
            yield Save(folder, folder)

    return below(path, 0)


_MAX_LATEST = 4096


def read_latest(root: StoragePath) -> str | None:
    """The tag that a folder's `latest` names, however it was typed. None if the file is absent or blank."""
    for file in (root / "latest", root / "latest_universal"):
        if file.is_file():
            lines = file.read_text(_MAX_LATEST).replace("\0", "").replace("\ufeff", "").strip().splitlines()
            lines = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
            if len(set(lines)) > 1:
                advice = "Leave only the tag in it, or choose a save with --tag."
                raise DamagedError("has more than one line", file=file, advice=advice, code="latest-dangling")
            return lines[0].strip("\"'").rstrip("/\\") or None if lines else None
    return None
