"""A save as it lies on a disk, and the search for those under a path."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint import manifest as manifests
from shardwright.checkpoint.conventions import (
    ACCELERATE,
    LATEST_FILES,
    STEP_TAG,
    TRAINER_STAGING,
    VERL_MODELS,
    VERL_STEP,
    VERL_TRACKER,
)
from shardwright.checkpoint.format import FileRole, Format
from shardwright.checkpoint.manifest import THINNED_NAME, Lineage, Manifest, ManifestCheck
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.runs.history import oldest_first
from shardwright.storage.documents import decode_text
from shardwright.storage.paths import DeniedError, StoragePath, UnreachableError
from shardwright.storage.single import as_folder

# Lightning's default is the deepest: lightning_logs/version_0/checkpoints/NAME.ckpt/checkpoint.
_MAX_DEPTH = 5
MAX_FOLDERS = 20_000
_MAX_LATEST = 4096


@dataclass(frozen=True)
class Save:
    """One save, finished or not. Two are equal if their paths are.

    Attributes:
        root: The folder that has `latest` and the framework's files.
        folder: The one with the shards. It is `root` itself in a format without tags, and if `unstarted`.
        manifest_check: Set for a union of several disks, where each has checked its own files.
    """

    root: StoragePath
    folder: StoragePath
    format: Format = field(default=formats.DEFAULT, compare=False)
    manifest_check: ManifestCheck | None = field(default=None, compare=False)

    @classmethod
    def at(cls, folder: StoragePath, format: Format = formats.DEFAULT) -> Save:
        return cls(folder.parent if format.tagged else folder, folder, format)

    @classmethod
    def of_file(cls, file: StoragePath) -> Save:
        return cls.at(as_folder(file), formats.ONE_FILE)

    @property
    def tag(self) -> str:
        return self.folder.name

    @property
    def name(self) -> str:
        return self.path.name if self.path == self.folder else f"{self.root.name}/{self.tag}"

    @property
    def unstarted(self) -> bool:
        """Whether it is a framework's folder that has no tag folder."""
        return self.format.tagged and self.root == self.folder

    @property
    def foreign(self) -> bool:
        """Whether it must be converted before a DeepSpeed engine can load it."""
        return not self.format.writing.zero

    @cached_property
    def path(self) -> StoragePath:
        """What to resume from: the framework's folder for this save alone, or else the tag folder."""
        if conventions.is_fixed_tag(self.tag):
            return self.root
        return (
            self.root if conventions.is_checkpoint_folder(self.root.name) and not _is_a_run(self.root) else self.folder
        )

    @property
    def run(self) -> StoragePath:
        """The folder that holds this save and the run's others."""
        return self.path.parent

    def shards(self) -> list[StoragePath]:
        try:
            entries = self.folder.iterdir() if self.format.tagged else self.format.list_files(self.folder)
        except DamagedError:  # a job or a prune has just deleted it
            return []
        return [file for file in entries if (role := self.role_of(file)) and role.shard]

    def role_of(self, file: StoragePath) -> FileRole | None:
        return self.format.role_of(self._inside(file))

    def _inside(self, file: StoragePath) -> str:
        starts = (f"{layer}/" for layer in self.folder.layers)
        return next((str(file).removeprefix(start) for start in starts if str(file).startswith(start)), file.name)

    def mode(self) -> int:
        """The most that a file made of this save's tensors may allow."""
        shards = self.shards()
        modes = [shard.mode(self._inside(shard).count("/")) for shard in shards]
        modes += [shard.mode(self._inside(shard).count("/") + 1 + self.format.tagged) for shard in shards[:1]]
        return functools.reduce(operator.and_, modes, self.run_mode())

    def run_mode(self) -> int:
        """The most that a copy of any of its files may allow, where `root` is one of a run's checkpoint folders."""
        mode = 0o666
        if self.path == self.root and (self.format.tagged or conventions.is_checkpoint_folder(self.root.name)):
            for root in self.root.layers:
                with contextlib.suppress(DeniedError):  # a key to a bucket may open this checkpoint alone
                    mode &= root.mode(1) if root.is_dir() else mode
        return mode

    @cached_property
    def manifest(self) -> Manifest | None:
        """Its manifest, unless that is damaged or out of date. Validation reports both."""
        try:
            found = manifests.read(self.folder)
            if found is None:
                return None
            entries = ((found.files.get(shard.name), shard) for shard in self.shards())
            errors = (
                manifests.mismatch(entry, shard) if entry else manifests.unlisted(shard) for entry, shard in entries
            )
            return None if manifests.is_stale(errors) else found
        except UnreachableError:
            raise
        except ShardwrightError:
            return None

    @cached_property
    def step(self) -> int | None:
        """None if neither a manifest nor the shards can tell."""
        if self.manifest:
            return self.manifest.step
        try:
            header = self.format.read_header(self.folder)
        except ShardwrightError:
            return None
        return header.step if header else None

    @property
    def created(self) -> float:
        """When a job saved it, or 0. Only a manifest can tell: a file's own time is lost in a copy."""
        return self.manifest.created if self.manifest and self.manifest.made_by == "job" else 0

    @property
    def lineage(self) -> Lineage | None:
        return self.manifest.lineage if self.manifest else None

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset([manifests.key_of(self.manifest.id) if self.manifest else self.digest])

    @cached_property
    def digest(self) -> str:
        """Its key without a manifest: a hash of its tag and the end of its first shard, where the checksums are."""
        end = b""
        with contextlib.suppress(DamagedError, DeniedError):
            roles = {shard: self.role_of(shard) for shard in self.shards()}
            for shard in sorted(roles, key=lambda shard: not ((role := roles[shard]) and role.optimizer))[:1]:
                end = manifests.read_tail(shard)
        return manifests.key_of(hashlib.sha256(os.fsencode(self.tag) + end).hexdigest())

    @cached_property
    def thinned(self) -> bool:
        if self.manifest or not (self.folder / THINNED_NAME).is_file():
            return False
        return not any((role := self.format.role_of(shard.name)) and role.optimizer for shard in self.shards())

    def models(self) -> list[Save]:
        """The saves of all the engines that were saved with it, whether or not they are there. It is among them."""
        tags = set(self.manifest.tags if self.manifest and self.tag in self.manifest.tags else [self.tag])
        if self.path != self.folder and not STEP_TAG.match(self.tag):
            with contextlib.suppress(DamagedError):
                beside = (each for each in self.root.iterdir() if not STEP_TAG.match(each.name) and each.is_dir())
                tags |= {each.name for each in beside if _is_a_model_beside(each, self.tag)}
        numbers = [int(tag.rpartition("_")[2]) for tag in tags if conventions.is_model_tag(tag) and tag[-1].isdigit()]
        if numbers:  # Accelerate counts its models, and leaves no gap
            tags |= {f"{ACCELERATE.tag}_{number}".removesuffix("_0") for number in range(min(max(numbers), 64))}
        return [self if tag == self.tag else Save(self.root, self.root / tag) for tag in sorted(tags)]


def _is_a_run(folder: StoragePath) -> bool:
    """A bare engine's run folder may be called checkpoint-1 too. It has several tags, and nothing of Trainer's."""
    try:
        names = [entry.name for entry in folder.iterdir()]
    except ShardwrightError:
        return False
    return not any(map(conventions.is_trainers, names)) and sum(bool(STEP_TAG.fullmatch(name)) for name in names) > 1


def _is_a_model_beside(folder: StoragePath, tag: str) -> bool:
    if conventions.is_fixed_tag(tag):
        return conventions.is_model_tag(tag) and conventions.is_model_tag(folder.name)
    return not folder.name.startswith(".") and not folder.name.endswith("_universal") and holds_shards(folder)


def format_of(folder: StoragePath) -> Format | None:
    """The format of the shards that lie directly in `folder`, if there are any."""
    return _format_among(folder.iterdir()) if folder.is_dir() else None


def _format_among(entries: list[StoragePath]) -> Format | None:
    models = [entry for entry in entries if entry.name in VERL_MODELS and entry.is_dir()]
    inner = [f"{model.name}/{entry.name}" for model in models for entry in model.iterdir()]
    return formats.detect([*(entry.name for entry in entries), *inner])


def save_at(folder: StoragePath) -> Save | None:
    """The save whose own folder this is."""
    return _save_among(folder, folder.iterdir())


def _save_among(folder: StoragePath, entries: list[StoragePath]) -> Save | None:
    """A folder that holds checkpoints is a run, whatever loose files lie in it too."""
    found = _format_among(entries)
    for entry in entries if found and not found.tagged else ():
        if found and not found.role_of(entry.name) and not entry.name.startswith(".") and entry.is_dir():
            with contextlib.suppress(DamagedError, DeniedError):
                inner, outer = map(conventions.is_checkpoint_folder, (entry.name, folder.name))
                numbered = inner and not outer
                if holds_shards(entry) or (numbered and any(not each.unstarted for each in find_saves(entry, 1))):
                    return None
    return Save.at(folder, found) if found else None


def holds_shards(folder: StoragePath) -> bool:
    """Whether it is a tag folder."""
    found = format_of(folder)
    return found is not None and found.tagged


def list_saves(path: StoragePath) -> list[Save]:
    """Every save at or below `path`, by step."""
    return oldest_first(find_saves(path))


def find_saves(path: StoragePath, levels: int = _MAX_DEPTH) -> Iterator[Save]:
    """As `list_saves`, in no order and with no file opened. Hidden and `tmp-checkpoint-*` folders are passed over.

    A search that cannot be finished is an error, since what is left may hold the newest save. The folders inside a
    checkpoint, such as its samples, do not count towards the limit.
    """
    budget = iter(range(MAX_FOLDERS))

    def below(folder: StoragePath, depth: int, counted: bool) -> Iterator[Save]:
        entries = folder.iterdir()
        if (own := _save_among(folder, entries)) or STEP_TAG.fullmatch(folder.name):
            yield own or Save.at(folder)
            return
        found, counted = False, counted and not conventions.is_checkpoint_folder(folder.name)
        for entry in entries if depth < levels else ():
            if entry.name.startswith((".", f"{TRAINER_STAGING}checkpoint-")) or not entry.is_dir():
                continue
            if counted and next(budget, None) is None:
                cause = f"has more than {MAX_FOLDERS:,} folders below it, too many to search for saves"
                advice = f"Name one checkpoint, or move those in {folder} elsewhere."
                raise UnsupportedError(cause, file=path, advice=advice, code="over-limit")
            try:
                for save in below(entry, depth + 1, counted):
                    found = True
                    yield save
            except DamagedError:
                continue  # a job has just deleted it
            except DeniedError:
                # Closed to us, as lost+found is. But a save that we may not read may still be the newest.
                if STEP_TAG.fullmatch(entry.name) or conventions.is_numbered_folder(entry.name):
                    found = True
                    yield Save.at(entry)
        if not found and conventions.is_numbered_folder(folder.name):
            yield Save(folder, folder)
        elif not found and VERL_STEP.fullmatch(folder.name) and (folder.parent / VERL_TRACKER).is_file():
            yield Save.at(folder, formats.FORMATS["ranks"])
        elif not found and depth < levels:
            yield from filter(None, (save_in_file(entry) for entry in entries if not entry.name.startswith(".")))

    return below(path, 0, counted=True)


def save_in_file(path: StoragePath) -> Save | None:
    """The save that a file is by itself, if its name says so."""
    return Save.of_file(path) if formats.ONE_FILE.role_of(path.name) and path.is_file() else None


def checkpoints_in(run: StoragePath) -> list[Save]:
    """One save for each checkpoint that lies directly in a run's folder."""
    return one_each(save for save in find_saves(run, levels=2) if save.run == run) if run.is_dir() else []


def one_each(saves: Iterable[Save]) -> list[Save]:
    """The first save of each checkpoint. One has several if Accelerate was given several models."""
    first: dict[StoragePath, Save] = {}
    for save in sorted(saves, key=lambda save: str(save.folder)):
        first.setdefault(save.path, save)
    return list(first.values())


def siblings(folder: StoragePath) -> list[StoragePath]:
    """The first thousand entries beside `folder`, and none if the folder above may not be listed."""
    try:
        return folder.parent.iterdir()[:1000]
    except ShardwrightError:
        return []


def legible_latest(root: StoragePath) -> str | None:
    """As `read_latest`, for a caller that can do without it: None if the file cannot be read. Validation says why."""
    try:
        return read_latest(root)
    except UnreachableError:
        raise
    except ShardwrightError:
        return None


def read_latest(root: StoragePath) -> str | None:
    """The tag that a folder's `latest` names, however it was typed. None if the file is absent or blank."""
    for file in (root / name for name in LATEST_FILES):
        if file.is_file():
            advice, data = "Leave only the tag in it, or choose a save with --tag.", file.read_bytes(_MAX_LATEST)
            try:
                text = decode_text(data.strip(b"\0"), file)  # a crash can leave zeros
            except DamagedError as error:
                raise DamagedError(error.cause, file=file, advice=error.advice, code="latest-dangling") from None
            lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
            if len(set(lines)) > 1:
                raise DamagedError("has more than one line", file=file, advice=advice, code="latest-dangling")
            return lines[0].strip("\"'").rstrip("/\\") or None if lines else None
    if (root / VERL_TRACKER).is_file():
        step = (root / VERL_TRACKER).read_bytes(_MAX_LATEST).strip()
        if step.isdigit():  # Megatron's file has the same name
            megatrons = f"iter_{int(step):07}"
            return megatrons if (root / megatrons).is_dir() else f"global_step_{int(step)}"
    return None
