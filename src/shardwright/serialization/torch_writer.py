"""A `torch.save` zip file as one source, laid out in advance so that threads can write it in a single pass.

`zipfile` can only append, one member after another, from one thread.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from shardwright.serialization import pickler
from shardwright.tensors import Source
from shardwright.transfer.sources import Chain, Raw, Summed, Trailer

_ALIGNMENT = 64  # torch.load(mmap=True) relies on it
_ZIP64_FROM = 0xFFFFFFFF
_FLAGS = 0x0808  # names are UTF-8, and the CRC follows the data
_DATE = 0x0021  # 1980-01-01: the same input gives the same bytes


def torch_file(value: Any, stem: str = "archive") -> Source:
    """The bytes of a file from which `torch.load` gives `value`. See `serialization.inert` for what that may hold."""
    pickle, storages = pickler.dumps(value)
    return torch_zip(pickle, [storage.open() for storage in storages], stem)


def torch_zip(pickle: bytes, storages: Sequence[Source], stem: str = "archive") -> Source:
    """As `torch_file`, for a pickle that is made already. It refers to each storage by its place in the list."""
    names = ["data.pkl", "byteorder", *_data_names(len(storages)), "version"]
    members = zip(names, [Raw(pickle), Raw(b"little"), *storages, Raw(b"3\n")], strict=True)
    folder, offset = f"{stem}/".encode(), 0
    body: list[Source] = []
    directory: list[Source] = []
    for empty, run in groupby(members, lambda member: not member[1].size):
        if empty:
            headers, entries = _empty_members(tuple(name for name, _ in run), len(folder), offset)
            body.append(Raw(folder.join(headers)))
            directory.append(Raw(folder.join(entries)))
            offset += body[-1].size
            continue
        for member, source in run:
            name, data = folder + member.encode(), Summed(source)
            header = _local_header(name, data.size, offset)
            body += [Raw(header), data, Trailer(data.running, partial(_descriptor, data.size))]
            directory.append(Trailer(data.running, partial(_directory_entry, name, data.size, offset)))
            offset += sum(part.size for part in body[-3:])
    end = _end(len(names), sum(entry.size for entry in directory), offset)
    return Chain([*body, *directory, Raw(end)])


@lru_cache(2)
def _data_names(count: int) -> list[str]:
    return [f"data/{key}" for key in range(count)]


@lru_cache(16)
def _empty_members(members: tuple[str, ...], folder: int, offset: int) -> tuple[list[bytes], list[bytes]]:
    """Their local headers and their directory entries, cut where a folder's name of `folder` bytes goes.

    ZeRO-3 saves one for each parameter on every rank, and the ranks' files differ only in that name.
    """
    headers, entries = [b""], [b""]
    for member in members:
        name = bytes(folder) + member.encode()
        header = _local_header(name, 0, offset) + _descriptor(0, 0)
        for cuts, whole, at in ((headers, header, 30), (entries, _directory_entry(name, 0, offset, 0), 46)):
            cuts[-1] += whole[:at]
            cuts.append(whole[at + folder :])
        offset += len(header)
    return headers, entries


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    extra = struct.pack("<HHQQ", 1, 16, 0, 0) if size >= _ZIP64_FROM else b""
    sizes = 0xFFFFFFFF if extra else 0
    padding = -(offset + 30 + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fixed = struct.pack("<4s5H3I2H", b"PK\x03\x04", 45, _FLAGS, 0, 0, _DATE, 0, sizes, sizes, len(name), len(extra))
    return fixed + name + extra


def _descriptor(size: int, crc: int) -> bytes:
    return struct.pack("<4sIQQ" if size >= _ZIP64_FROM else "<4sIII", b"PK\x07\x08", crc, size, size)


def _directory_entry(name: bytes, size: int, offset: int, crc: int) -> bytes:
    wide = [number for number in (size, size, offset) if number >= _ZIP64_FROM]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    fixed = struct.pack("<4s6H3I", b"PK\x01\x02", 45, 45, _FLAGS, 0, 0, _DATE, crc, _narrow(size), _narrow(size))
    return fixed + struct.pack("<5H2I", len(name), len(extra), 0, 0, 0, 0, _narrow(offset)) + name + extra


def _end(count: int, size: int, offset: int) -> bytes:
    end64 = struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
    short = min(count, 0xFFFF)
    return (
        end64 + locator + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, _narrow(size), _narrow(offset), 0)
    )


def _narrow(number: int) -> int:
    return 0xFFFFFFFF if number >= _ZIP64_FROM else number
