"""The new save's manifest, from checksums taken while its files are written."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping

from shardwright.checkpoint import manifest
from shardwright.checkpoint.manifest import FileEntry, Manifest
from shardwright.checksums import PartialCrc
from shardwright.tensors import Source
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.reader import Reader
from shardwright.transfer.sources import Raw


class Recorder:
    """`steps` has each tag that gets a manifest, with its step."""

    def __init__(self, steps: Mapping[str, int], world_size: int, framework: str) -> None:
        self._steps, self._world_size, self._framework = steps, world_size, framework
        self._sums: dict[str, _Sums] = {}

    def watch(self, name: str, source: Source) -> Source:
        """The same bytes. `name` is the file's path from `latest`."""
        self._sums[name] = _Sums(source.size)
        return _Watched(source, self._sums[name])

    def manifests(self) -> dict[str, Source]:
        """Every process calls this, once its files are written."""
        mine = {name: sums.entry(self._rank(name)) for name, sums in self._sums.items() if name != "latest"}
        entries = {name: entry for share in COMMUNICATOR.get().share(mine) for name, entry in share.items()}
        beside = {name: entry for name, entry in entries.items() if name.partition("/")[0] not in self._steps}
        files: dict[str, Source] = {}
        for tag, step in self._steps.items():
            inside = {name.removeprefix(f"{tag}/"): e for name, e in entries.items() if name.startswith(f"{tag}/")}
            made = Manifest(os.urandom(16).hex(), step, self._world_size, time.time(), inside, beside, self._framework)
            files[f"{tag}/{manifest.NAME}"] = Raw(made.encode())
        return files

    def _rank(self, name: str) -> int:
        """The rank that would have written the file."""
        match = re.search(r"(?:zero_pp_rank|rng_state|random_states)_(\d+)[^/]*$", name)
        return int(match[1]) if match and int(match[1]) < self._world_size else 0


class _Sums:
    def __init__(self, size: int) -> None:
        self._size, self._tail_start = size, max(size - manifest.TAIL, 0)
        self._chunks = [PartialCrc(min(manifest.CHUNK, size - start)) for start in range(0, size, manifest.CHUNK)]
        self._tail = PartialCrc(size - self._tail_start)

    def add(self, start: int, data: memoryview) -> None:
        self._tail.add(max(start - self._tail_start, 0), data[max(self._tail_start - start, 0) :])
        while data:
            index, offset = divmod(start, manifest.CHUNK)
            count = manifest.CHUNK - offset
            self._chunks[index].add(offset, data[:count])
            start, data = start + count, data[count:]

    def entry(self, rank: int) -> FileEntry:
        if not all(running.complete for running in self._chunks):
            raise RuntimeError("a file was not written in full")
        return FileEntry(self._size, rank, "".join(f"{running.crc:08x}" for running in self._chunks), self._tail.crc)


class _Watched(Source):
    __slots__ = ("_source", "_sums")

    def __init__(self, source: Source, sums: _Sums) -> None:
        self._source, self._sums, self.size = source, sums, source.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        self._source.fill(start, out, reader)
        reader.then(lambda: self._sums.add(start, out))
