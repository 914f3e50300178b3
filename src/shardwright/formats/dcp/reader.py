"""Reads the state dict of a DCP folder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.checkpoint.format import ShardReport
from shardwright.errors import DamagedError
from shardwright.formats.dcp.files import DATA_FILE
from shardwright.formats.dcp.index import Span
from shardwright.formats.dcp.items import DataFile, overwritten
from shardwright.formats.dcp.metadata import Layout, TensorEntry, read_metadata
from shardwright.formats.state_dicts.trees import KeyPath, Tree, inert, nested, tiled
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import UINT8, Source, Tensor
from shardwright.transfer.sources import DeferredChain, Zeros

if TYPE_CHECKING:
    from shardwright.formats.dcp.compressed import Decoders, Inflated

_STEPS_TO_JUDGE = 3
#: How many slabs are remembered once their archives have been opened.
_SLABS_KEPT = 1 << 14


class _Slabs(NamedTuple):
    """A layout's runs of whole rows: the numbers of each one's boxes, and the element at which it starts."""

    boxes: list[list[int]]
    starts: list[int]


class DcpFolder:
    """A folder whose data files are all there, at the right sizes. Each fault in them goes into the report.

    Attributes:
        tree: The state dict. A chunk's archive is opened when it is read, and also at once if `thorough`.
        ranks: How many wrote it, if that is known.
        sharded: The tensors that several of them had a part of.
    """

    def __init__(self, folder: StoragePath, report: ShardReport, thorough: bool) -> None:
        metadata = read_metadata(folder)
        self.file, self._index, self._entries = metadata.file, metadata.index, metadata.entries
        self._files: dict[str, DataFile] = {}
        self._tensors: dict[tuple[object, ...], tuple[TensorEntry, Tensor]] = {}
        self._slabs: dict[Layout, _Slabs] = {}
        self._starts: dict[tuple[Layout, int], list[int]] = {}
        self._slab = lru_cache(_SLABS_KEPT)(self._open_slab)
        last, spans = self._index.last_spans(), cache(self._index.by_file)
        idle = [each.name for each in folder.iterdir() if each.name not in last and _is_empty(each)]
        numbers = [int(match[1]) for name in (*last, *idle) if (match := DATA_FILE.fullmatch(name))]
        self.ranks = max(numbers) + 1 if numbers and metadata.by_ranks else None
        faults = []
        names = {folder / name: name for name in sorted(last)}

        def data_file(path: StoragePath) -> DataFile:
            return DataFile(path, last[names[path]], lambda: spans()[names[path]].in_order(), self._inflate)

        opened = opening_ahead(data_file, names)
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
            leaves = {path: self._leaf(path, entry, thorough) for path, entry in self._entries.items()}
            self.tree: Tree = nested(leaves)
            tensors = {path: entry for path, entry in self._entries.items() if isinstance(entry, TensorEntry)}
            self.sharded = {leaves[path] for path, entry in tensors.items() if self.ranks and entry.layout.sharded}
            self._require_one_step([entry for path, entry in tensors.items() if _is_step_count(path, entry)])

    @cached_property
    def _decoders(self) -> Decoders:
        from shardwright.formats.dcp.compressed import Decoders

        return Decoders()

    def _inflate(self, file: StoragePath, spans: Sequence[Span]) -> Inflated:
        from shardwright.formats.dcp.compressed import Inflated  # few saves need zstd

        return Inflated(file, spans, self._decoders)

    def _leaf(self, path: KeyPath, entry: TensorEntry | Span, thorough: bool) -> Any:
        if isinstance(entry, Span):
            return self._files[entry.file].value(entry)
        layout, size = entry.layout, entry.dtype.itemsize
        if layout not in self._slabs:
            self._slabs[layout] = _slabs(entry.key, layout)
        if (layout, size) not in self._starts:
            self._starts[layout, size] = [size * start for start in self._slabs[layout].starts]
        for slab in range(len(self._slabs[layout].boxes)) if thorough else ():
            self._slab(path, slab)
        tensor = Tensor(entry.dtype, layout.shape, DeferredChain(self._starts[layout, size], partial(self._slab, path)))
        first = self._index.span(entry.key, entry.rows[0]) if entry.rows else None
        if first is None or self._files[first.file].boxes:
            return tensor
        # `reshard` stores tied weights once.
        earlier = self._tensors.setdefault((entry.dtype, layout, first), (entry, tensor))
        return earlier[1] if earlier[0] is entry or self._spans(earlier[0]) == self._spans(entry) else tensor

    def _spans(self, entry: TensorEntry) -> list[Span]:
        return [self._index.span(entry.key, row) for row in entry.rows]

    def _open_slab(self, path: KeyPath, number: int) -> Source:
        entry, parts = self._entries[path], []
        assert isinstance(entry, TensorEntry)
        for each in self._slabs[entry.layout].boxes[number]:
            box, span = entry.layout.boxes[each], self._index.span(entry.key, entry.rows[each])
            source = self._files[span.file].chunk(entry.key, entry.dtype, box, span)
            parts.append(((0, *box.offsets[1:]), Tensor(entry.dtype, box.shape, source)))
        if len(parts) == 1:
            return source
        return tiled(entry.key, entry.dtype, (*box.shape[:1], *entry.layout.shape[1:]), parts).source

    def _require_one_step(self, entries: Sequence[TensorEntry]) -> None:
        """A later save of the same model fits the old metadata. It shows where several files have step counts."""
        held: dict[str, list[tuple[TensorEntry, Span]]] = {}
        for entry in entries:
            for span in self._index.spans_of(entry.key):
                held.setdefault(span.file, []).append((entry, span))
        held = {name: each for name, each in held.items() if len(each) >= _STEPS_TO_JUDGE}
        first = {name: self._count(*each[0]) for name, each in held.items()} if len(held) > 1 else {}
        if len(set(first.values())) > 1 and all(self._count(*each) == first[n] for n in held for each in held[n]):
            old, new = min(first, key=first.__getitem__), max(first, key=first.__getitem__)
            raise overwritten(self._files[new].path, f"it is at step {first[new]:g}, and {old} at {first[old]:g}")

    def _count(self, entry: TensorEntry, span: Span) -> float:
        source = self._files[span.file].chunk(entry.key, entry.dtype, entry.layout.boxes[0], span)
        return as_number(inert(Tensor(entry.dtype, (), source))) or 0


def _slabs(key: str, layout: Layout) -> _Slabs:
    """Raises unless the boxes tile the tensor."""
    hollow = [(box.offsets, Tensor(UINT8, box.shape, Zeros(math.prod(box.shape)))) for box in layout.boxes]
    tiled(key, UINT8, layout.shape, hollow)
    by_row: dict[int, list[int]] = {}
    for number, box in enumerate(layout.boxes):
        by_row.setdefault(sum(box.offsets[:1]), []).append(number)
    rows, width = sorted(by_row), math.prod(layout.shape[1:])
    return _Slabs([by_row[row] for row in rows], [*(row * width for row in rows), math.prod(layout.shape)])


def _is_step_count(path: KeyPath, entry: TensorEntry) -> bool:
    return len(path) > 1 and not entry.layout.shape and str(path[-1]).split(".")[-1] == "step"


def _is_empty(file: StoragePath) -> bool:
    """As the file of a rank that had nothing to write is."""
    return file.is_file() and not file.size()
