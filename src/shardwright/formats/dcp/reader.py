"""Reads the state dict of a DCP folder."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from shardwright.checkpoint.format import ShardReport
from shardwright.errors import DamagedError
from shardwright.formats.dcp.items import DataFile, overwritten
from shardwright.formats.dcp.metadata import DATA_FILE, Span, TensorEntry, read_metadata
from shardwright.formats.state_dicts.trees import KeyPath, Tree, inert, nested, tiled
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.transfer.sources import Deferred

if TYPE_CHECKING:
    from shardwright.formats.dcp.compressed import Decoders, Inflated

_STEPS_TO_JUDGE = 3


class DcpFolder:
    """A folder whose data files are all there, at the right sizes. Each fault in them goes into the report.

    Attributes:
        tree: The state dict. A chunk's archive is opened when it is first read, or at once if `thorough`.
        ranks: How many wrote it, if that is known.
        sharded: The tensors that several of them had a part of.
    """

    def __init__(self, folder: StoragePath, report: ShardReport, thorough: bool) -> None:
        metadata = read_metadata(folder)
        self.file, self._thorough = metadata.file, thorough
        self._files: dict[str, DataFile] = {}
        self._tensors: dict[TensorEntry, Tensor] = {}  # `reshard` stores tied weights once
        idle = [each.name for each in folder.iterdir() if each.name not in metadata.spans and _is_empty(each)]
        numbers = [int(match[1]) for name in (*metadata.spans, *idle) if (match := DATA_FILE.fullmatch(name))]
        self.ranks = max(numbers) + 1 if numbers and metadata.by_ranks else None
        faults = []
        names = {folder / name: name for name in sorted(metadata.spans)}
        opened = opening_ahead(lambda path: DataFile(path, metadata.spans[names[path]], self._inflate), names)
        for path, name in names.items():
            try:
                file = self._files[name] = opened(path)
                if thorough:
                    report.records.update([file.records()])
                    report.unchecked.update([str(file.path)] if file.boxes else [])
            except DamagedError as error:
                faults.append(error)
        if faults:
            report.faults += faults
            raise faults[0]
        with interpreting(self.file):
            leaves = {path: self._leaf(path, entry) for path, entry in metadata.entries.items()}
            self.tree: Tree = nested(leaves)
            self.sharded = {
                leaves[path] for path, e in metadata.entries.items() if self.ranks and getattr(e, "sharded", 0)
            }
            self._require_one_step(metadata.entries, leaves)

    @cached_property
    def _decoders(self) -> Decoders:
        from shardwright.formats.dcp.compressed import Decoders

        return Decoders()

    def _inflate(self, file: StoragePath, spans: Sequence[Span]) -> Inflated:
        from shardwright.formats.dcp.compressed import Inflated  # few saves need zstd

        return Inflated(file, spans, self._decoders)

    def _leaf(self, path: KeyPath, entry: TensorEntry | Span) -> Any:
        if isinstance(entry, Span):
            return self._files[entry.file].value(entry)
        key, boxes = ".".join(map(str, path)), []
        shared = bool(entry.chunks) and not self._files[entry.chunks[0].span.file].boxes
        if shared and entry in self._tensors:
            return self._tensors[entry]
        for chunk in entry.chunks:
            find = partial(self._files[chunk.span.file].chunk, key, entry.dtype, chunk)
            source = find() if self._thorough else Deferred(math.prod(chunk.shape) * entry.dtype.itemsize, find)
            boxes.append((chunk.offsets, Tensor(entry.dtype, chunk.shape, source)))
        self._tensors[entry] = tiled(key, entry.dtype, entry.shape, boxes)
        return self._tensors[entry]

    def _require_one_step(self, entries: Mapping[KeyPath, TensorEntry | Span], leaves: Mapping[KeyPath, Any]) -> None:
        """A later save of the same model fits the old metadata. It shows if each file has a step count of its own."""
        counts: dict[str, list[Tensor]] = {}
        for path, entry in entries.items():
            is_count = isinstance(entry, TensorEntry) and not entry.shape and str(path[-1]).split(".")[-1] == "step"
            if isinstance(entry, TensorEntry) and is_count and len(path) > 1:
                counts.setdefault(entry.chunks[0].span.file, []).append(leaves[path])
        counts = {name: each for name, each in counts.items() if len(each) >= _STEPS_TO_JUDGE}
        first = {name: as_number(inert(each[0])) or 0 for name, each in counts.items()} if len(counts) > 1 else {}
        if len(set(first.values())) > 1 and all(as_number(inert(t)) == first[n] for n in counts for t in counts[n]):
            old, new = min(first, key=first.__getitem__), max(first, key=first.__getitem__)
            raise overwritten(self._files[new].path, f"it is at step {first[new]:g}, and {old} at {first[old]:g}")


def _is_empty(file: StoragePath) -> bool:
    """As the file of a rank that had nothing to write is."""
    return file.is_file() and not file.size()
