"""Writes a save's files, or syncs those that others wrote, and gives each its entry in the manifest."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardwright.checkpoint.manifest import CHUNK, TAIL, FileEntry
from shardwright.checksums import PartialCrc
from shardwright.errors import DamagedError
from shardwright.storage import disk
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import FileSink, Sink, writing
from shardwright.tensors import Source
from shardwright.transfer import executor
from shardwright.transfer.executor import CopyItem, Progress
from shardwright.transfer.sources import Raw, Stored

# One checksums while the other writes. More only spin on the file's lock, on cores that training needs.
_THREADS = 2


class _Summing(Sink):
    """Passes bytes on, and keeps the CRC-32 of each chunk and of the tail."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def open(self, size: int) -> None:
        self._size = size
        self._chunks = [PartialCrc(min(CHUNK, size - start)) for start in range(0, size, CHUNK)]
        self._tail = PartialCrc(min(TAIL, size))
        self._sink.open(size)

    def write(self, offset: int, data: memoryview) -> None:
        self._chunks[offset // CHUNK].add(offset % CHUNK, data)  # a chunk is a whole number of windows
        before = self._size - self._tail.size - offset
        if before < len(data):
            self._tail.add(max(-before, 0), data[max(before, 0) :])
        self._sink.write(offset, data)

    def close(self) -> None:
        self._sink.close()

    def abort(self) -> None:
        self._sink.abort()

    def entry(self, rank: int) -> FileEntry:
        return FileEntry(self._size, rank, "".join(f"{chunk.crc:08x}" for chunk in self._chunks), self._tail.crc)


def own_name(path: Path, rank: int) -> Path:
    """Where a rank writes `path` until the commit. With node-local storage several ranks write the same name."""
    return path.with_name(f"{SCRATCH_MARK}{rank}-{path.name}")


def write(
    sources: Mapping[str, Source], staging: Path, root: Path, rank: int, progress: Progress
) -> dict[str, FileEntry]:
    """Write and sync files under their `own_name` in `staging`. Errors name where they were going in `root`."""
    sinks = {name: _Summing(FileSink(own_name(staging / name, rank), root / name)) for name in sources}
    executor.run([CopyItem(sources[name], sink) for name, sink in sinks.items()], progress=progress, threads=_THREADS)
    return {name: sink.entry(rank) for name, sink in sinks.items()}


def write_small(path: Path, data: bytes, shown: Path) -> None:
    """Write and sync a new file in a folder that nobody reads yet."""
    with writing(shown):
        disk.remove(path)
    executor.run([CopyItem(Raw(data), FileSink(path, shown))])


def adopt(path: Path, rank: int) -> FileEntry | None:
    """Sync and checksum a file that a framework wrote. None if the script has since deleted it or is changing it."""
    sink = _Summing(Sink())
    try:
        executor.run([CopyItem(Stored.whole(LocalPath(path)), sink)], threads=_THREADS)
    except DamagedError:
        return None
    with writing(path):
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            disk.sync(descriptor)
        finally:
            os.close(descriptor)
    return sink.entry(rank)


def walk(folder: Path) -> Iterator[str]:
    """The relative path of each file at any depth, less our own scratch."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if SCRATCH_MARK not in name]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in names if SCRATCH_MARK not in name)


def make_folders(path: Path) -> None:
    """Create `path` and its parents. Their names are durable only after `sync_names`."""
    if not path.is_dir():
        make_folders(path.parent)
        try:
            disk.make_folder(path)
        except FileExistsError:
            if not path.is_dir():
                raise


def sync_names(folder: Path, top: Path | None = None) -> None:
    """Sync `folder` and those above it, as far as `top` or the end of its filesystem."""
    device = folder.stat().st_dev
    for each in (folder, *folder.parents):
        if each.stat().st_dev != device:
            return
        disk.sync_folder(each)
        if each == top:
            return
