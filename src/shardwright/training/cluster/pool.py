"""One save, seen as a single folder although its files lie on several disks."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright.errors import DamagedError
from shardwright.runs.manifest import Manifest
from shardwright.storage.places import LocalPlace, Place
from shardwright.training.channel import Channel
from shardwright.training.cluster.link import Link, linked, pull
from shardwright.training.job import Job
from shardwright.transfer.executor import Move, Progress, run
from shardwright.transfer.ledger import Ledger

_MIRROR_WINDOW = 16 << 20


@dataclass
class Piece:
    """What one disk, or the mirror, holds of a save.

    Attributes:
        ranks: Those that can read it themselves.
        files: Sizes, by path from the save's root.
        edited: The framework's files among them that differ from the manifest.
    """

    ranks: tuple[int, ...]
    mirror: bool
    files: dict[str, int]
    edited: set[str]


class Pool:
    """Each file is read from this rank's disk if it is there, else from a rank that has it, else from the mirror.

    Attributes:
        root: Where the save would be on a shared disk, as the user spelled it. It need not exist on this one.
        own: For each piece that this rank can read: its root and its tag folder.
    """

    def __init__(
        self,
        job: Job,
        channel: Channel,
        root: Path,
        tag: str,
        manifest: Manifest | None,
        pieces: list[Piece],
        own: Mapping[int, tuple[Place, Place]],
    ) -> None:
        self.job, self.channel = job, channel
        self.root, self.tag, self.manifest = root, tag, manifest
        self.pieces, self.own = pieces, own
        self.proven: set[str] = set()
        self._shown = Path(channel.decide(lambda: str(root), lambda roots: roots[0], "naming the save"))
        self._link: Link | None = None
        self._checksummed = False
        self._opened: dict[str, Place] = {}
        self.refresh()

    def refresh(self) -> None:
        """Choose each file's copy. Call it after dropping one from `pieces`."""
        self.copies: dict[str, list[int]] = {}
        for index in sorted(range(len(self.pieces)), key=lambda index: self.pieces[index].mirror):
            for name in self.pieces[index].files:
                self.copies.setdefault(name, []).append(index)
        for name, indexes in self.copies.items():
            self.copies[name] = [index for index in indexes if name not in self.pieces[index].edited] or indexes
        self._places: dict[str, _Pooled] = {}
        self._opened = {}

    @property
    def folder(self) -> Place:
        """The tag folder."""
        return self.place(self.tag)

    def place(self, name: str) -> Place:
        """A file or folder, by its path from the root."""
        return self._places.setdefault(name, _Pooled(self, name))

    def shown(self, name: str) -> str:
        """The same on every rank."""
        return str(self._shown / name)

    def copy(self, index: int, name: str) -> Place:
        """A file in a piece that this rank can read."""
        root, folder = self.own[index]
        inside = name.removeprefix(f"{self.tag}/")
        return root / name if inside == name else folder / inside

    def local_path(self, name: str) -> Path | None:
        """Where the file is, if this rank reads it from its own disk."""
        index = self._choice(name)
        place = self.copy(index, name) if index in self.own else None
        return place.path if isinstance(place, LocalPlace) else None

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

    def run(self, plan: list[Move], progress: Progress, *, checksummed: bool, only: str | None) -> Ledger:
        """Carry out a plan of bulk reads.

        Args:
            checksummed: Its records have CRCs, so the link need add none.
            only: The shard that has its bulk, if it is this rank's alone. Else partly read records are left unchecked.
        """
        self._checksummed, self._opened, settle = checksummed, {}, only is not None
        try:
            if only and self.local_path(only):
                return run(plan, progress=progress)
            if self._link is not None:
                return pull(plan, progress, settle=settle)
            mirrored = any(self.pieces[indexes[0]].mirror for indexes in self.copies.values())
            return run(plan, progress=progress, settle=settle, window=_MIRROR_WINDOW if mirrored else None)
        finally:
            self._checksummed, self._opened = False, {}

    def open(self, name: str) -> Place:
        return self._opened.get(name) or self._opened.setdefault(name, self._open(name))

    def _open(self, name: str) -> Place:
        index = self._choice(name)
        if index in self.own:
            return self.copy(index, name)
        if self._link is None:
            raise RuntimeError(f"{name} is on another disk, and the pool is not being served")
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


class _Pooled(Place):
    def __init__(self, pool: Pool, path: str) -> None:
        self._pool, self._path = pool, path

    def __str__(self) -> str:
        return self._pool.shown(self._path)

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> Place:
        return self._pool.place(posixpath.dirname(self._path))

    def __truediv__(self, name: str) -> Place:
        return self._pool.place(posixpath.join(self._path, name))

    def is_dir(self) -> bool:
        return not self.is_file() and bool(self.iterdir())

    def is_file(self) -> bool:
        return self._path in self._pool.copies

    def iterdir(self) -> list[Place]:
        start = posixpath.join(self._path, "")
        names = {name[len(start) :].partition("/")[0] for name in self._pool.copies if name.startswith(start)}
        return [self / name for name in sorted(names)]

    def size(self) -> int:
        return self._pool.size(self._path)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._pool.open(self._path).read_into(offset, out)
