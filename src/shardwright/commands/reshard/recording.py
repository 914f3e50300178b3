"""The new save's manifest, from checksums taken while its files are written."""

from __future__ import annotations

import os
import time

from shardwright import formats
from shardwright.checkpoint import conventions, manifest
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.manifest import EntryBuilder, Manifest
from shardwright.commands.reshard.plan import ReshardPlan
from shardwright.tensors import Source
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.reader import Reader
from shardwright.transfer.sources import Raw, restricted


class ManifestRecorder:
    """Sees each file on its way out, and then makes a manifest for each tag."""

    def __init__(self, plan: ReshardPlan, world_size: int, framework: str) -> None:
        self._plan, self._world_size, self._framework = plan, world_size, framework
        self._steps = {tag: each.expected.step or 0 for tag, each in plan.saves.items() if tag}
        self._sums: dict[str, EntryBuilder] = {}

    def watch(self, name: str, source: Source) -> Source:
        """The same bytes. `name` is the file's path from `latest`."""
        self._sums[name] = EntryBuilder(source.size)
        return restricted(_Watched(source, self._sums[name]), source.mode)

    def manifests(self) -> dict[str, Source]:
        """Every process calls this, once its files are written."""
        mine = {name: sums.entry(self._rank(name)) for name, sums in self._sums.items() if name != LATEST}
        entries = {name: entry for share in COMMUNICATOR.get().share(mine) for name, entry in share.items()}
        beside = {name: entry for name, entry in entries.items() if name.partition("/")[0] not in self._steps}
        files: dict[str, Source] = {}
        save_id = os.urandom(16).hex()
        for tag, step in self._steps.items():
            inside = {name.removeprefix(f"{tag}/"): e for name, e in entries.items() if name.startswith(f"{tag}/")}
            made = Manifest(
                save_id,
                step,
                self._world_size,
                time.time(),
                inside,
                beside,
                self._framework,
                lineage=self._plan.lineage,
                tags=tuple(self._steps),
                made_by="reshard",
                recorded=self._plan.recorded.get(tag, {}),
            )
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
