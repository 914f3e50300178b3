"""Reads a pickle of millions of small objects, without holding its bytes or what it never refers to again."""

from __future__ import annotations

import re
from bisect import bisect_left
from typing import Any

from shardwright.serialization.inert import Global
from shardwright.serialization.unpickler import MAX_BYTES, MAX_OPERATIONS, Machine, PickleLimitError, evaluate
from shardwright.storage.paths import StoragePath

_WINDOW = 1 << 20
_NEW_OBJECT, _FRAME, _FRAME_HEADER = 0x81, 0x95, 9
#: Whatever may be a LONG_BINGET, also inside a number or a text. Keeping an entry too many does no harm.
_FETCH = re.compile(rb"j(?=(...[\x00-\x0f]))", re.DOTALL)


class Memo(dict[int, Any]):
    """A pickle's memo, with only the entries that a look through the file shows may be fetched.

    Attributes:
        count: The number of entries that have been made, kept or not.
    """

    def __init__(self, file: StoragePath) -> None:
        found: set[bytes] = set()
        for start in range(0, file.size(), _WINDOW):
            found.update(_FETCH.findall(file.read(start, min(_WINDOW + 4, file.size() - start))))
            if len(found) > MAX_OPERATIONS:
                raise PickleLimitError(f"more than {MAX_OPERATIONS:,} shared values")
        self._wanted = {*range(256), *(int.from_bytes(each, "little") for each in found)}  # BINGET reaches 256
        self._in_order = [*sorted(self._wanted), 1 << 62]
        self._names: dict[str, list[int]] = {}
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def __setitem__(self, index: int, value: Any) -> None:
        self.count += 1
        if index in self._wanted:
            super().__setitem__(index, value)
            if isinstance(value, str | Global):
                self._names.setdefault(str(value), []).append(index)

    def next_wanted(self) -> int:
        """Entries before this one can be passed over by adding to `count`."""
        return self._in_order[bisect_left(self._in_order, self.count)]

    def fetch_pattern(self, name: str) -> bytes | None:
        """A regular expression for the opcodes that fetch a text, or a class by its dotted name."""
        indices = self._names.get(name, [])[:4]
        codes = (b"h%c" % index if index < 256 else b"j" + index.to_bytes(4, "little") for index in indices)
        return b"(?:%b)" % b"|".join(map(re.escape, codes)) if indices else None


class LongPickle(Machine):
    """A pickle without tensors, for a reader that only picks fields from it. Its depth is not checked.

    From protocol 4 on a pickle comes in frames, and only the next few are in memory.
    """

    memo: Memo

    def __init__(self, file: StoragePath) -> None:
        super().__init__(b"", 0, _refuse)
        self.file, self._size, self.memo = file, file.size(), Memo(file)
        self.steps = {code: step for code, step in self.steps.items() if code != _NEW_OBJECT}
        self._cover(2)  # PROTO

    def read(self, operations: int) -> Any:
        return evaluate(self, operations)[0]

    def shortcut(self, kind: Global) -> bool:
        """Called in place of NEWOBJ. A subclass may do the work of many opcodes at once, and then returns True."""
        return False

    def other(self, code: int) -> None:
        if code == _NEW_OBJECT:
            if not (isinstance(self.stack[-2], Global) and self.shortcut(self.stack[-2])):
                self.call(new=True)
            return
        super().other(code)
        if code == _FRAME:
            self._cover(int.from_bytes(self.data[self.position - 8 : self.position], "little"))

    def _cover(self, length: int) -> None:
        """Have the next `length` bytes at hand with the header of the frame after them, or else all that is left."""
        left = self._size - self.behind - self.position
        self._load(min(length + _FRAME_HEADER, left), left)
        if length < left and self.data[self.position + length] != _FRAME:
            self._load(left, left)

    def _load(self, length: int, left: int) -> None:
        if length > MAX_BYTES:
            raise PickleLimitError(f"more than {MAX_BYTES >> 20} MiB that are not in frames")
        if self.position + length > len(self.data):
            self.behind, self.position = self.behind + self.position, 0
            self.data = self.file.read(self.behind, min(max(length, _WINDOW), left))


def _refuse(_saved: Any) -> Any:
    raise ValueError("it has tensor data of its own")
