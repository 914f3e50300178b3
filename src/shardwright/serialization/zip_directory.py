"""The directory at the end of a zip file.

ZeRO-3 saves a member for each parameter on every rank, a million in all, and `zipfile` takes seconds over those.
"""

from __future__ import annotations

import struct

from shardwright.storage.paths import StoragePath

_END = struct.Struct("<4s8x2I2x")
_LOCATOR = struct.Struct("<4sI8xI")
_END64 = struct.Struct("<4s36x2Q")
_ENTRY = struct.Struct("<4s6xH4x3I3H8xI")
_ZIP64 = 0xFFFFFFFF
_TAILS = (2 << 10, (64 << 10) + 128)  # the second has room for the longest comment

#: How it is compressed, its CRC-32, its size, and where its local header is.
Member = tuple[int, int, int, int]


class DirectoryError(Exception):
    """The directory, or the record that leads to it, is damaged."""


def find_directory(path: StoragePath, size: int) -> tuple[int, int] | None:
    """Where the directory starts, and its length. None if the file does not end as a zip does."""
    for length in (min(each, size) for each in _TAILS):
        tail = path.read(size - length, length)
        at = tail.rfind(b"PK\x05\x06", 0, max(length - _END.size + 4, 0))
        if at >= _LOCATOR.size + _END64.size or (at >= 0 and length == size):
            break
    else:
        return None
    _, count, start = _END.unpack_from(tail, at)
    locator = at - _LOCATOR.size
    if locator >= _END64.size and tail.startswith(b"PK\x06\x07", locator):
        _, disk, disks = _LOCATOR.unpack_from(tail, locator)
        at = locator - _END64.size
        signature, count, start = _END64.unpack_from(tail, at)
        if disk or disks > 1 or signature != b"PK\x06\x06":
            raise DirectoryError
    if start + count != size - length + at:
        raise DirectoryError
    return start, count


def parse_directory(data: bytes) -> tuple[str, dict[str, Member]]:
    """The folder of the first member, and all members by their names below their folders."""
    text, members = data.decode("latin-1"), dict[str, Member]()
    at = count = 0
    try:
        while at < len(data):
            signature, method, crc, packed, size, name, extra, comment, offset = _ENTRY.unpack_from(data, at)
            if signature != b"PK\x01\x02":
                raise DirectoryError
            start = at + 46
            stop = start + name
            if size == _ZIP64 or offset == _ZIP64:
                size, _, offset = _widened([size, packed, offset], data[stop : stop + extra])
            members[text[start:stop].partition("/")[2]] = method, crc, size, offset
            at = stop + extra + comment
            count += 1
    except struct.error as error:
        raise DirectoryError from error
    if not 0 < count == len(members) or at != len(data):
        raise DirectoryError
    first = data[_ENTRY.size :][: _ENTRY.unpack_from(data)[5]]
    return first.partition(b"/")[0].decode(errors="replace"), members


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Those that do not fit in 32 bits follow each other in the extra field of kind 1."""
    while True:
        kind, length = struct.unpack_from("<2H", extra)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_ZIP64)}Q", extra[4 : 4 + length]))
            return [next(wide) if number == _ZIP64 else number for number in numbers]
        extra = extra[4 + length :]
