"""Writes a save's files, or syncs those that others wrote, and gives each its entry in the manifest."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from shardwright.checkpoint.manifest import EntryBuilder, FileEntry
from shardwright.errors import DamagedError
from shardwright.storage import disk
from shardwright.storage.paths import LocalPath
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.sinks import FileSink, Sink, writing
from shardwright.tensors import Source
from shardwright.transfer import executor
from shardwright.transfer.executor import CopyItem, Progress
from shardwright.transfer.sources import Stored

# One checksums while the other writes. More only spin on the file's lock, on cores that training needs.
_THREADS = 2


class _Summing(Sink):
    """Passes bytes on, and makes the file's entry in the manifest from them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def open(self, size: int) -> None:
        self.builder = EntryBuilder(size)
        self._sink.open(size)

    def write(self, offset: int, data: memoryview) -> None:
        self.builder.add(offset, data)
        self._sink.write(offset, data)

    def close(self) -> None:
        self._sink.close()

    def abort(self) -> None:
        self._sink.abort()


def own_name(path: Path, rank: int) -> Path:
    """Where a rank writes `path` until the commit. With node-local storage several ranks write the same name."""
    return path.with_name(f"{SCRATCH_MARK}{rank}-{path.name}")


def write(
    sources: Mapping[str, Source], staging: Path, root: Path, rank: int, progress: Progress
) -> dict[str, FileEntry]:
    """Write and sync files under their `own_name` in `staging`. Errors name where they were going in `root`."""
    sinks = {name: _Summing(FileSink(own_name(staging / name, rank), root / name)) for name in sources}
    executor.run([CopyItem(sources[name], sink) for name, sink in sinks.items()], progress=progress, threads=_THREADS)
    return {name: sink.builder.entry(rank) for name, sink in sinks.items()}


def adopt(path: Path, rank: int) -> FileEntry | None:
    """Sync and checksum a file that a framework wrote. None if the script has since deleted it or is changing it."""
    sink = _Summing(Sink())
    try:
        executor.run([CopyItem(Stored.whole(LocalPath(path)), sink)], threads=_THREADS)
    except DamagedError:
        return None
    with writing(path):
        try:
            disk.sync_file(path)
        except FileNotFoundError:
            return None
    return sink.builder.entry(rank)
