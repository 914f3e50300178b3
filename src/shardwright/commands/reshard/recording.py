"""The new save's manifest, from checksums taken while its files are written."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from shardwright import formats
from shardwright.checkpoint import conventions, manifest
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.manifest import EntryBuilder, Manifest
from shardwright.tensors import Source
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.reader import Reader
from shardwright.transfer.sources import Raw


class ManifestRecorder:
    """Sees each file on its way out, and then makes the manifests. `steps` has each tag that gets a manifest, with its
    step.
    """

    def __init__(self, steps: Mapping[str, int], world_size: int, framework: str) -> None:
        self._steps, self._world_size, self._framework = steps, world_size, framework
        self._sums: dict[str, EntryBuilder] = {}

    def watch(self, name: str, source: Source) -> Source:
        """The same bytes. `name` is the file's path from `latest`."""
        self._sums[name] = EntryBuilder(source.size)
        return _Watched(source, self._sums[name])

    def manifests(self) -> dict[str, Source]:
        """Every process calls this, once its files are written."""
        mine = {name: sums.entry(self._rank(name)) for name, sums in self._sums.items() if name != LATEST}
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
        role = formats.role_of(name.partition("/")[2])
        rank = role.rank if role else conventions.rng_rank(name)
        return rank if rank and rank < self._world_size else 0


class _Watched(Source):
    __slots__ = ("_source", "_sums")

    def __init__(self, source: Source, sums: EntryBuilder) -> None:
        self._source, self._sums, self.size = source, sums, source.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        self._source.fill(start, out, reader)
        reader.then(lambda: self._sums.add(start, out))
