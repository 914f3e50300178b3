"""One save, seen as a single folder although its files lie on several disks."""

from __future__ import annotations

import contextlib
import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright import formats
from shardwright.checkpoint.manifest import Lineage, ManifestCheck
from shardwright.checkpoint.state import Header
from shardwright.cluster.link import Link, linked, pull
from shardwright.distributed import phases
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.errors import DamagedError
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.sinks import Sink
from shardwright.text import abbreviate
from shardwright.transfer.executor import CopyItem, Progress, run
from shardwright.transfer.sources import Stored
from shardwright.transfer.verifier import ChecksumVerifier


@dataclass
class DiskFiles:
    """What one disk, or the mirror, holds of a save.

    Attributes:
        ranks: Those that can read it themselves.
        files: Sizes, by path from the save's root.
    """

    ranks: tuple[int, ...]
    mirror: bool
    files: dict[str, int]


class DistributedSave:
    """Each file is read from this rank's disk if it is there, else from a rank that has it, else from the mirror.

    Attributes:
        root: Where the save would be on a shared disk, as the user spelled it. It need not exist on this one.
        own: For each piece that this rank can read: its root and its tag folder.
        header: Set once the save has passed validation. It has no client state and no scheduler.
        lineage: Likewise: that of a save which continues this one.
        automatic: An automatic resume chose it, and not the script by name.
    """

    header: Header
    lineage: Lineage
    automatic = False

    def __init__(
        self,
        job: Job,
        channel: Channel,
        root: Path,
        tag: str,
        check: ManifestCheck,
        pieces: list[DiskFiles],
        own: Mapping[int, tuple[StoragePath, StoragePath]],
    ) -> None:
        self.job, self.channel = job, channel
        self.root, self.tag, self.check, self.manifest = root, tag, check, check.manifest
        self.pieces, self.own = pieces, own
        self.proven: set[str] = set()
        self._shown = Path(channel.decide(lambda: str(root), lambda roots: roots[0], "naming the save"))
        self._link: Link | None = None
        self._checksummed = False
        self._opened: dict[str, StoragePath] = {}
        self.refresh()

    def refresh(self) -> None:
        """Choose each file's copy. Call it after dropping one from `pieces`."""
        self.copies: dict[str, list[int]] = {}
        for index in sorted(range(len(self.pieces)), key=lambda index: self.pieces[index].mirror):
            for name in self.pieces[index].files:
                self.copies.setdefault(name, []).append(index)
        self._paths: dict[str, _DistributedPath] = {}
        self._opened = {}

    @property
    def folder(self) -> StoragePath:
        """The tag folder."""
        return self.path(self.tag)

    def path(self, name: str) -> StoragePath:
        """A file or folder, by its path from the root."""
        return self._paths.setdefault(name, _DistributedPath(self, name))

    def shown(self, name: str) -> str:
        """The same on every rank."""
        return str(self._shown / name)

    def copy(self, index: int, name: str) -> StoragePath:
        """A file in a piece that this rank can read."""
        root, folder = self.own[index]
        inside = name.removeprefix(f"{self.tag}/")
        return root / name if inside == name else folder / inside

    def local_path(self, name: str) -> Path | None:
        """Where the file is, if this rank reads it from its own disk."""
        index = self._choice(name)
        path = self.copy(index, name) if index in self.own else None
        return path.path if isinstance(path, LocalPath) else None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Collective: makes the other disks readable. On a shared disk it does nothing."""
        scattered = any(
            not self.pieces[indexes[0]].mirror and len(self._readers(indexes)) < self.job.world_size
            for indexes in {tuple(indexes) for indexes in self.copies.values()}
        )
        if self._link is not None or not scattered:
            yield
            return
        disks = [index for index in self.own if not self.pieces[index].mirror]
        offered = {self.shown(name): self.copy(index, name) for index in disks for name in self.pieces[index].files}
        with linked(self.job, self.channel, offered) as self._link:
            try:
                yield
            finally:
                self._link, self._opened = None, {}

    def run(self, plan: list[CopyItem], progress: Progress, *, checksummed: bool, only: str | None) -> ChecksumVerifier:
        """Carry out a plan of bulk reads.

        Args:
            checksummed: Its records have CRCs, so the link need add none.
            only: The shard that has its bulk, if it is this rank's alone. Else partly read records are left unchecked.
        """
        self._checksummed, self._opened, finish_checks = checksummed, {}, only is not None
        try:
            if only and self.local_path(only):
                return run(plan, progress=progress)
            if self._link is not None:
                return pull(plan, progress, finish_checks=finish_checks)
            return run(plan, progress=progress, finish_checks=finish_checks)
        finally:
            self._checksummed, self._opened = False, {}

    def open(self, name: str) -> StoragePath:
        return self._opened.get(name) or self._opened.setdefault(name, self._open(name))

    def _open(self, name: str) -> StoragePath:
        index = self._choice(name)
        if index in self.own:
            return self.copy(index, name)
        if self._link is None:
            raise RuntimeError(f"{name} is on another disk, and the save is not being served")
        ranks = self.pieces[index].ranks
        return self._link.place(
            ranks[self.job.rank % len(ranks)], self.shown(name), self.size(name), checksummed=self._checksummed
        )

    def size(self, name: str) -> int:
        return self.pieces[self._choice(name)].files[name]

    def _choice(self, name: str) -> int:
        if name not in self.copies:
            raise DamagedError("is missing", file=self.shown(name), code="file-missing")
        indexes = [index for index in self.copies[name] if not self.pieces[index].mirror] or self.copies[name]
        return next((index for index in indexes if index in self.own), indexes[self.job.rank % len(indexes)])

    def _readers(self, indexes: tuple[int, ...]) -> set[int]:
        return {rank for index in indexes if not self.pieces[index].mirror for rank in self.pieces[index].ranks}


class _DistributedPath(StoragePath):
    """A file or folder of a `DistributedSave`."""

    def __init__(self, union: DistributedSave, path: str) -> None:
        self._union, self._path = union, path

    def __str__(self) -> str:
        return self._union.shown(self._path)

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> StoragePath:
        return self._union.path(posixpath.dirname(self._path))

    def __truediv__(self, name: str) -> StoragePath:
        return self._union.path(posixpath.join(self._path, name))

    def is_dir(self) -> bool:
        return not self.is_file() and bool(self.iterdir())

    def is_file(self) -> bool:
        return self._path in self._union.copies

    def iterdir(self) -> list[StoragePath]:
        start = posixpath.join(self._path, "")
        names = {name[len(start) :].partition("/")[0] for name in self._union.copies if name.startswith(start)}
        return [self / name for name in sorted(names)]

    def size(self) -> int:
        return self._union.size(self._path)

    @property
    def distant(self) -> bool:
        """A peer's files do not count: the link has its own threads and messages."""
        return (
            self.is_file()
            and self._union._choice(self._path) in self._union.own
            and self._union.open(self._path).distant
        )

    @property
    def buffers_replies(self) -> bool:
        return self._union.open(self._path).buffers_replies

    @property
    def costly_requests(self) -> bool:
        return self._union.open(self._path).costly_requests

    def require_unchanged(self) -> None:
        self._union.open(self._path).require_unchanged()

    def view(self, offset: int, size: int) -> memoryview:
        return self._union.open(self._path).view(offset, size)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._union.open(self._path).read_into(offset, out)


def verify_checksums(union: DistributedSave, wanted: Callable[[str], bool] = lambda name: True) -> bool:
    """Collective. Drops bad copies, and says whether there were any. Raises if a file has no good one."""
    listed = union.manifest.files if union.manifest else {}
    inside = {name: name.removeprefix(f"{union.tag}/") for name in union.copies if name.startswith(f"{union.tag}/")}
    names = [n for n, short in inside.items() if (short in listed or formats.is_shard(short)) and n not in union.proven]
    names = list(filter(wanted, names))
    copies = [(index, name) for name in names for index in union.copies[name]]
    copies = [
        (index, name) for index, name in copies if not union.pieces[index].mirror or index == union.copies[name][0]
    ]
    mine = [copy for turn, copy in enumerate(copies) if _checker(union, *copy, turn) == union.job.rank]

    def check() -> tuple[dict[tuple[int, str], DamagedError], set[str]]:
        failures, unchecked = {}, set()
        for index, name in mine:
            file = union.copy(index, name)
            try:
                if union.manifest and inside[name] in listed:
                    sources = [union.manifest.source(listed[inside[name]], file)]
                else:
                    sources = [Stored(record) for record in open_torch_file(file).records()]
                with phases.phase(f"checking {file}", loading=True) as phase:
                    if run([CopyItem(source, Sink()) for source in sources], progress=phase.progress).unchecked:
                        unchecked.add(inside[name])
            except DamagedError as error:
                failures[index, name] = error
        return failures, unchecked

    reports = union.channel.decide(check, lambda each: [one for one in each if any(one)], f"checking {union.folder}")
    failures = {copy: error for found, _ in reports for copy, error in found.items()}
    for (_, name), error in failures.items():
        if all((index, name) in failures for index in union.copies[name]):
            raise error
    for index, name in failures:
        del union.pieces[index].files[name]
    union.refresh()
    for (index, _), error in failures.items():
        where = f"rank {union.pieces[index].ranks[0]}'s disk"
        union.job.say(f"Using another copy in place of the one on {where}: {error.summary}", logging.WARNING)
    if unchecked := sorted({name for _, found in reports for name in found}):
        union.job.say(
            f"Unchecked, because they were saved without checksums: {abbreviate(unchecked)}.", logging.WARNING
        )
    union.proven.update(names)
    return bool(failures)


def _checker(union: DistributedSave, index: int, name: str, turn: int) -> int:
    """The rank that is about to load the file, if it can, so that the load finds it in the page cache."""
    ranks = union.pieces[index].ranks
    role = formats.role_of(name.removeprefix(f"{union.tag}/"))
    return role.rank if role and role.rank is not None and role.rank in ranks else ranks[-1 - turn % len(ranks)]
