"""Where each item of a DCP folder lies, as rows of numbers: a large job has millions."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.tensors import Shape

_ROW = 4


class Span(NamedTuple):
    """Where one item lies."""

    file: str
    offset: int
    length: int
    compressed: bool = False


class Index:
    """The items of each key. A row has the numbers of a place and of a file, then an offset and a length.

    Attributes:
        places: The number of each place in a tensor at which a chunk starts. None is that of any other value.
    """

    def __init__(self) -> None:
        self.places: dict[Shape | None, int] = {}
        self._rows: dict[str, array[int]] = {}
        self._numbers: dict[tuple[str, bool], int] = {}
        self._files: list[tuple[str, bool]] = []

    def rows(self, key: str) -> array[int]:
        """For the reader to extend."""
        return self._rows.setdefault(key, array("q"))

    def place(self, offsets: Shape | None) -> int:
        return self.places.setdefault(offsets, len(self.places))

    def file(self, name: str, compressed: bool) -> int:
        if (name, compressed) not in self._numbers:
            self._numbers[name, compressed] = len(self._files)
            self._files.append((name, compressed))
        return self._numbers[name, compressed]

    def by_place(self, key: str) -> dict[int, int]:
        """The row of each of a key's places. Where several ranks saved one, that is the first."""
        places = self.rows(key)[::_ROW]
        return dict(zip(reversed(places), reversed(range(len(places))), strict=True))

    def span(self, key: str, row: int) -> Span:
        _, file, offset, length = self._rows[key][_ROW * row : _ROW * (row + 1)]
        name, compressed = self._files[file]
        return Span(name, offset, length, compressed)

    def spans_of(self, key: str) -> list[Span]:
        return [self.span(key, row) for row in range(len(self.rows(key)) // _ROW)]

    def last_spans(self) -> dict[str, Span]:
        """The item that reaches furthest in each file."""
        ends = [(-1, -1)] * len(self._files)
        for file, offset, length in self._all():
            if offset + length >= ends[file][0]:
                ends[file] = max(ends[file], (offset + length, offset))
        by_end = sorted(zip(ends, self._files, strict=True))
        return {name: Span(name, start, end - start, packed) for (end, start), (name, packed) in by_end if end >= 0}

    def by_file(self) -> dict[str, FileSpans]:
        """Every item, repeats and empty chunks included."""
        found = {name: FileSpans(name, array("q")) for name, _ in self._files}
        for file, offset, length in self._all():
            name, compressed = self._files[file]
            found[name].numbers.extend((offset, length, compressed))
        return found

    def _all(self) -> Iterator[tuple[int, int, int]]:
        for rows in self._rows.values():
            yield from zip(rows[1::_ROW], rows[2::_ROW], rows[3::_ROW], strict=True)


class FileSpans(NamedTuple):
    """The items of one file."""

    name: str
    numbers: array[int]

    def in_order(self) -> list[Span]:
        rows = zip(self.numbers[::3], self.numbers[1::3], self.numbers[2::3], strict=True)
        return [Span(self.name, offset, length, bool(packed)) for offset, length, packed in sorted(set(rows))]
