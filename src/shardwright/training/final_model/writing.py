"""All ranks write the weights' files at once.

Only the ranks of one machine ever write into one file: they share a page cache, whereas two NFS clients that write
parts of one page can undo each other. So on one machine each rank writes what it holds, and nothing is sent. On
several, each file falls to one machine on each disk, and the tensors pass through the job's collectives, one at a time.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from shardwright.backends.deepspeed.tensors import LocalShard, ShardedTensor
from shardwright.storage import disk
from shardwright.storage.sinks import Sink, writing
from shardwright.tensors import FP16, DType, Source
from shardwright.training.final_model.plan import FileSpan, pieces
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.finite import all_finite
from shardwright.transfer.reader import Reader
from shardwright.transfer.sources import Slice
from shardwright.transfer.views import Strided


class Elements(Source):
    """A flat tensor on any device, in the type that the file has.

    `not_finite` is called for a number that overflows fp16, and with `trained` for any NaN or infinity.
    """

    __slots__ = ("dtype", "not_finite", "trained", "values")

    def __init__(self, values: Any, dtype: DType, not_finite: Callable[[], object], trained: bool = False) -> None:
        self.values, self.dtype, self.not_finite, self.trained = values, dtype, not_finite, trained
        self.size = values.numel() * dtype.itemsize

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        values = self.values[start // self.dtype.itemsize :][: len(out) // self.dtype.itemsize]
        if self.dtype.itemsize == 1:
            torch.frombuffer(out, dtype=torch.uint8).copy_(values.view(torch.uint8))
            return
        target = torch.frombuffer(out, dtype=getattr(torch, self.dtype.name))
        target.copy_(values)
        watched = self.trained or (self.dtype == FP16 and values.dtype != target.dtype)
        if watched and self.dtype.is_float and not all_finite(out, self.dtype):
            self.not_finite()


class Range(Sink):
    """A stretch of a file that exists, and that another step syncs."""

    def __init__(self, path: Path, offset: int, shown: Path) -> None:
        self._path, self._offset, self._shown = path, offset, shown
        self._descriptor = -1

    def open(self, size: int) -> None:
        with writing(self._shown):
            self._descriptor = os.open(self._path, os.O_WRONLY)

    def write(self, offset: int, data: memoryview) -> None:
        with writing(self._shown):
            disk.write(self._descriptor, self._offset + offset, data)
            disk.start_writeback(self._descriptor, self._offset + offset, len(data))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with writing(self._shown):
                os.close(descriptor)

    abort = close


class Writer:
    """One rank's part. `machines` are the ranks of each machine that sees this rank's disk."""

    def __init__(
        self, files: Mapping[str, Source], folder: Path, shown: Path, rank: int, machines: Sequence[Sequence[int]]
    ) -> None:
        self._files, self._folder, self._shown = files, folder, shown
        self._team = next(ranks for ranks in machines if rank in ranks)
        self._place = self._team.index(rank)
        self._mine = list(files)[machines.index(self._team) :: len(machines)]
        self._led = self._mine[self._place :: len(self._team)]  # this rank creates and syncs them
        self.not_finite: set[str] = set()
        self.written = 0

    def create(self) -> None:
        for name in self._led:
            with writing(self._shown / name):
                self._folder.mkdir(exist_ok=True)
                descriptor = disk.create(self._folder / name)
                try:
                    disk.reserve(descriptor, self._files[name].size)
                finally:
                    os.close(descriptor)

    def write(self, *, one_machine: bool, progress: Callable[[int, int], None]) -> None:
        """Collective. A rank that cannot write stays in step with the others, and raises at the end."""
        where = places(self._files)
        direct = [live for live in where if one_machine and live.held is not None]
        rest = where.keys() - set(direct)
        moves = [move for live in direct if live.held for move in self._moves(live, live.held, where[live])]
        for name in self._led:
            headers = (piece for piece in pieces(self._files[name]) if not _leaves(piece.source))
            moves += [CopyItem(Slice(p.source, p.start, p.size), self._range(name, p.offset)) for p in headers]
        errors: list[Exception] = []
        self._run(moves, errors, None if rest else progress)
        # A tensor from each file in turn, so that all the machines write at the same time.
        queues: dict[str, list[ShardedTensor]] = defaultdict(list)
        for live in filter(rest.__contains__, where):
            queues[where[live][0][0]].append(live)
        done, total = 0, sum(live.size for live in rest)
        for batch in zip_longest(*queues.values()):
            moves = []
            for live in filter(None, batch):
                with live.whole() as values:
                    if any(name in self._mine for name, _ in where[live]):
                        start, stop = (values.numel() * (self._place + i) // len(self._team) for i in (0, 1))
                        moves += self._moves(
                            live, LocalShard(start, values[start:stop].to("cpu", copy=True)), where[live]
                        )
                done += live.size
            self._run(moves, errors, None)
            progress(done, total)
        for lives, spots in rearranged(self._files).items():
            self._write_rearranged(lives, spots, errors)
            progress(done, total)
        if errors:
            raise errors[0]

    def sync(self) -> None:
        for name in self._led:
            with writing(self._shown / name):
                disk.sync_file(self._folder / name)

    def _write_rearranged(
        self, lives: Sequence[ShardedTensor], spots: Iterable[tuple[str, FileSpan]], errors: list[Exception]
    ) -> None:
        """Every rank has these tensors whole for a moment, and writes its share of what is made from them."""
        with contextlib.ExitStack() as stack:
            for live in lives:
                live.gathered = self._elements(live, stack.enter_context(live.whole()))
                stack.callback(setattr, live, "gathered", None)
            moves, width = [], lives[0].dtype.itemsize
            for name, piece in spots:
                start, stop = (piece.size // width * (self._place + i) // len(self._team) * width for i in (0, 1))
                if start < stop and name in self._mine:
                    part = Slice(piece.source, piece.start + start, stop - start)
                    moves.append(CopyItem(part, self._range(name, piece.offset + start)))
            self._run(moves, errors, None)

    def _elements(self, live: ShardedTensor, values: Any) -> Elements:
        return Elements(values, live.dtype, lambda: self.not_finite.add(live.name), live.trained)

    def _moves(self, live: ShardedTensor, held: LocalShard, spots: Iterable[tuple[str, FileSpan]]) -> list[CopyItem]:
        source = self._elements(live, held.values)
        begins, moves = held.start * live.dtype.itemsize, []
        for name, piece in spots:
            first, last = max(begins, piece.start), min(begins + source.size, piece.start + piece.size)
            if first < last and name in self._mine:
                sink = self._range(name, piece.offset + first - piece.start)
                moves.append(CopyItem(Slice(source, first - begins, last - first), sink))
        return moves

    def _range(self, name: str, offset: int) -> Range:
        return Range(self._folder / name, offset, self._shown / name)

    def _run(self, moves: list[CopyItem], errors: list[Exception], progress: Callable[[int, int], None] | None) -> None:
        try:
            if moves and not errors:
                run(moves, progress=progress)
                self.written += sum(move.source.size for move in moves)
        except Exception as error:
            errors.append(error)


def places(files: Mapping[str, Source]) -> dict[ShardedTensor, list[tuple[str, FileSpan]]]:
    """Where each tensor goes: to several places if it is tied, or split into experts."""
    where: dict[ShardedTensor, list[tuple[str, FileSpan]]] = defaultdict(list)
    for name, source in files.items():
        for piece in pieces(source):
            if isinstance(piece.source, ShardedTensor):
                where[piece.source].append((name, piece))
    return dict(where)


def rearranged(files: Mapping[str, Source]) -> dict[tuple[ShardedTensor, ...], list[tuple[str, FileSpan]]]:
    """The stretches of the files that hold tensors' elements in another order, by the tensors that they need."""
    where: dict[tuple[ShardedTensor, ...], list[tuple[str, FileSpan]]] = defaultdict(list)
    for name, source in files.items():
        for piece in pieces(source):
            if not isinstance(piece.source, ShardedTensor) and (lives := _leaves(piece.source)):
                where[lives].append((name, piece))
    return dict(where)


def _leaves(source: Source) -> tuple[ShardedTensor, ...]:
    if isinstance(source, ShardedTensor):
        return (source,)
    parts = [source.source] if isinstance(source, Slice | Strided) else getattr(source, "parts", ())
    return tuple(dict.fromkeys(live for part in parts for live in _leaves(part)))


def mapped(files: Mapping[str, Source], folder: Path) -> dict[ShardedTensor, Any]:
    """The written tensors, read from their files only as they are used. Changes to them stay in memory.

    Those that are `rearranged` are left out.
    """
    maps = {}
    for name in files:
        with (folder / name).open("rb") as file:
            maps[name] = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    tensors, shuffled = {}, {live for lives in rearranged(files) for live in lives}
    for live, spots in places(files).items():
        if live in shuffled:
            continue
        parts = {p.start: (name, p) for name, p in sorted(spots, key=lambda spot: spot[1].start)}.values()
        (name, first), *_ = parts
        if all(each == name and p.offset - p.start == first.offset for each, p in parts):
            data = _own_storage(maps[name][first.offset : first.offset + live.size])
        else:
            data = torch.cat([maps[each][p.offset : p.offset + p.size] for each, p in parts])
        tensors[live] = data.view(getattr(torch, live.dtype.name)).view(live.shape)
    return tensors


def _own_storage(part: Any) -> Any:
    """safetensors refuses tensors that share a storage, and `torch.save` would write all of it."""
    return torch.from_numpy(part.numpy())
