"""Sources that only choose and arrange bytes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from shardwright.checksums import PartialCrc
from shardwright.errors import DamagedError
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source
from shardwright.transfer.reader import Reader
from shardwright.transfer.stripes import MANY, THIN, Stripes
from shardwright.transfer.verifier import Record


class Stored(Source):
    """One record of a file."""

    __slots__ = ("record",)

    def __init__(self, record: Record) -> None:
        self.record, self.size = record, record.size

    @classmethod
    def whole(cls, file: StoragePath) -> Stored:
        """A file for which we hold no checksum."""
        return cls(Record(file, 0, file.size(), None, ""))

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        reader.read(self.record, start, out)


class Raw(Source):
    """Bytes that are already in memory."""

    __slots__ = ("data",)

    def __init__(self, data: bytes | memoryview) -> None:
        self.data, self.size = data, len(data)

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        out[:] = memoryview(self.data)[start : start + len(out)]


class Zeros(Source):
    """Padding."""

    __slots__ = ()

    def __init__(self, size: int) -> None:
        self.size = size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        out[:] = bytes(len(out))


class Slice(Source):
    """A stretch of another source."""

    __slots__ = ("offset", "source")

    def __init__(self, source: Source, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > source.size:
            raise ValueError(f"bytes {offset} to {offset + size} lie outside a source of {source.size}")
        self.source, self.offset, self.size = source, offset, size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        self.source.fill(self.offset + start, out, reader)


class Deferred(Source):
    """Bytes that are costly to find, and are looked for when they are first wanted."""

    __slots__ = ("_find", "_found")

    def __init__(self, size: int, find: Callable[[], Source]) -> None:
        self.size, self._find = size, find
        self._found: Source | None = None

    def resolve(self) -> Source:
        if self._found is None:
            self._found = self._find()
        return self._found

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        self.resolve().fill(start, out, reader)


class _Restricted(Slice):
    __slots__ = ("_mode",)

    def __init__(self, source: Source, mode: int) -> None:
        super().__init__(source, 0, source.size)
        self._mode = mode & source.mode

    @property
    def mode(self) -> int:
        return self._mode


def restricted(source: Source, mode: int) -> Source:
    """The same bytes, for a file that must be no more readable than `mode` allows."""
    return source if mode & source.mode == source.mode else _Restricted(source, mode)


class Chain(Source):
    """Sources end to end. Every byte of it comes from exactly one of them."""

    __slots__ = ("parts", "starts")

    def __init__(self, parts: Iterable[Source]) -> None:
        self.parts: Sequence[Source] = [part for part in parts if part.size]
        self.starts = list(accumulate((part.size for part in self.parts), initial=0))
        self.size = self.starts[-1]

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        index = bisect_right(self.starts, start) - 1
        start -= self.starts[index]
        while out:
            part = self.parts[index]
            count = part.size - start
            part.fill(start, out[:count], reader)
            out, start, index = out[count:], 0, index + 1


class DeferredChain(Chain):
    """A Chain of parts that are costly to find and to keep. `find(index)` is asked for one each time it is wanted.

    `starts` ends with the size of the whole, and many chains can share it.
    """

    __slots__ = ()

    def __init__(self, starts: list[int], find: Callable[[int], Source]) -> None:
        self.parts, self.starts, self.size = _Found(len(starts) - 1, find), starts, starts[-1]


class _Found(Sequence[Source]):
    def __init__(self, count: int, find: Callable[[int], Source]) -> None:
        self._indices, self._find = range(count), find

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Source:  # type: ignore[override]
        return self._find(self._indices[index])


def checked_file(file: StoragePath, records: Iterable[Record]) -> Source:
    """All of a file's bytes, checked as they are read wherever one of `records` covers them."""
    whole, position = Stored.whole(file), 0
    parts: list[Source] = []
    for record in sorted((each for each in records if each.size), key=lambda each: each.start):
        if record.start < position:
            raise DamagedError("its records overlap", file=file, code="file-corrupt")
        parts += [Slice(whole, position, record.start - position), Stored(record._replace(file=file))]
        position = record.start + record.size
    return Chain([*parts, Slice(whole, position, whole.size - position)])


class Striped(Source):
    """The `stripe` bytes at `offset` of each part in turn, cut off at `size`.

    This is a ZeRO-3 parameter. All parameters share one list of parts, so a thousand ranks cost no more than one.
    """

    __slots__ = ("offset", "parts", "stripe")

    def __init__(self, parts: Sequence[Source], offset: int, stripe: int, size: int) -> None:
        if size > stripe * len(parts):
            raise ValueError(f"{len(parts)} stripes of {stripe} bytes cannot hold {size}")
        self.parts, self.offset, self.stripe, self.size = parts, offset, stripe, size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        if not out:
            return
        wanted = Stripes(self.offset, self.stripe, start, out)
        if self.stripe <= THIN and len(self.parts) >= MANY and len(out) > self.stripe:
            reader.read_stripes(self.parts, wanted)
        else:
            wanted.read_each(self.parts, reader)


class Summed(Source):
    """Another source, whose CRC-32 builds up in `running` as it goes by."""

    __slots__ = ("running", "source")

    def __init__(self, source: Source) -> None:
        self.source, self.size, self.running = source, source.size, PartialCrc(source.size)

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        self.source.fill(start, out, reader)
        reader.then(lambda: self.running.add(start, out))


class Trailer(Source):
    """Bytes made from the CRC-32 of something earlier in the same file, so that the file is written in one pass.

    The executor hands out windows in order, so whatever is awaited here is already in another thread's hands.
    """

    __slots__ = ("make", "running")

    def __init__(self, running: PartialCrc, make: Callable[[int], bytes]) -> None:
        self.running, self.make, self.size = running, make, len(make(0))

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        def finish() -> None:
            while not self.running.complete:
                reader.wait_for_others()
            out[:] = self.make(self.running.crc)[start : start + len(out)]

        reader.then(finish)
