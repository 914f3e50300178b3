"""A bounded store of small blocks, for plans of very many tiny reads.

Cut for a thousand ranks, a small tensor gives each a few bytes, and the next rank wants the bytes that follow.
"""

from __future__ import annotations

import threading
from collections import OrderedDict

from shardwright.storage.places import Place
from shardwright.transfer.ledger import Record

BLOCK = 8 << 10
_MOST_BLOCKS = 4096


class Blocks:
    """Shared by the threads of a transfer."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[Place, int, int], memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def read_into(self, record: Record, offset: int, out: memoryview) -> None:
        """Bytes of a record, which the caller has still to enter in the ledger."""
        while True:
            within = offset % BLOCK
            begin = offset - within
            key = record.file, record.start + begin, min(BLOCK, record.size - begin)
            data = (self._held.get(key) or self._load(key))[within : within + len(out)]
            out[: len(data)] = data
            if len(data) == len(out):
                return
            offset, out = begin + BLOCK, out[len(data) :]

    def _load(self, key: tuple[Place, int, int]) -> memoryview:
        file, position, size = key
        data = memoryview(file.read(position, size))
        with self._lock:
            self._held[key] = data
            if len(self._held) > _MOST_BLOCKS:
                self._held.popitem(last=False)
        return data
