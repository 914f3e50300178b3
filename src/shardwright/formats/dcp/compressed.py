"""A data file whose items were compressed with zstd, seen as the file that they would have made without that."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import zstandard

from shardwright.errors import DamagedError
from shardwright.formats.dcp.index import Span
from shardwright.storage.paths import StoragePath, VirtualFile

_BLOCK = 1 << 20
_END = 4096  # the pickle and the zip's directory lie within this much of an item's ends
_MAX_BLOCKS, _MAX_DECODERS = 24, 8


class Decoders:
    """An item can only be decoded from its start, so a few decoders stay where they are, and recent blocks are kept."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Span, int], bytes] = OrderedDict()
        self._open: OrderedDict[Span, tuple[int, Iterator[bytes]]] = OrderedDict()
        self._lock = threading.Lock()

    def block(self, file: StoragePath, span: Span, number: int) -> bytes:
        with self._lock:
            if (span, number) in self._blocks:
                return self._blocks[span, number]
            following, decoder = self._open.pop(span, (number + 1, None))
            if decoder is None or following > number:
                following, decoder = 0, _decoded(file, span)
            for each in range(following, number + 1):
                data = next(decoder, b"")
                _keep(self._blocks, (span, each), data, _MAX_BLOCKS)
            _keep(self._open, span, (number + 1, decoder), _MAX_DECODERS)
            return data


def _keep(cache: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)


def _decoded(file: StoragePath, span: Span) -> Iterator[bytes]:
    item = VirtualFile(str(file), file.name, span.length, lambda at, out: file.read_into(span.offset + at, out))
    try:
        with zstandard.ZstdDecompressor().stream_reader(item.open(), read_across_frames=True) as stream:
            while data := stream.read(_BLOCK):
                yield data
    except zstandard.ZstdError as error:
        cause = f"was altered or overwritten: the item at byte {span.offset:,} cannot be decompressed"
        raise DamagedError(cause, file=file, code="file-corrupt") from error


class Inflated:
    """Making one decodes each item once, since nothing records their sizes.

    Attributes:
        places: Each item's offset and length in `path`.
    """

    def __init__(self, file: StoragePath, spans: Iterable[Span], decoders: Decoders) -> None:
        self._file, self._decoders, self._spans = file, decoders, sorted(set(spans))
        self.places: dict[Span, tuple[int, int]] = {}
        self._ends: list[tuple[bytes, bytes]] = []
        self._starts = [0]
        for span in self._spans:
            head, tail, size = b"", b"", 0
            for data in _decoded(file, span):
                head, tail, size = head or data[:_END], (tail + data[-_END:])[-_END:], size + len(data)
            self.places[span] = self._starts[-1], size
            self._ends.append((head, tail))
            self._starts.append(self._starts[-1] + size)
        self.path = VirtualFile(str(file), file.name, self._starts[-1], self._read_into)

    def _read_into(self, offset: int, out: memoryview) -> None:
        while out:
            index = bisect_right(self._starts, offset) - 1
            (head, tail), at, left = self._ends[index], offset - self._starts[index], self._starts[index + 1] - offset
            if left <= len(tail):
                data = memoryview(tail)[-left:]
            elif at < len(head):
                data = memoryview(head)[at:]
            else:
                data = memoryview(self._decoders.block(self._file, self._spans[index], at // _BLOCK))[at % _BLOCK :]
            if not data:
                raise DamagedError("changed while it was being read", file=self._file, code="file-changed")
            count = min(len(data), len(out))
            out[:count] = data[:count]
            offset, out = offset + count, out[count:]
