"""A `torch.save` file around a pickle that is already made."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardwright.containers.torch_writer import _descriptor, _directory_entry, _end, _local_header
from shardwright.tensors import Source
from shardwright.transfer.sources import Chain, Raw, Summed, Trailer


def torch_zip(pickle: bytes, storages: Sequence[Source], stem: str = "archive") -> Source:
    members: dict[str, Source] = {"data.pkl": Raw(pickle), "byteorder": Raw(b"little")}
    members |= {f"data/{key}": storage for key, storage in enumerate(storages)}
    members["version"] = Raw(b"3\n")

    body: list[Source] = []
    directory: list[Source] = []
    offset = 0
    for member, source in members.items():
        name, data = f"{stem}/{member}".encode(), Summed(source)
        parts = [
            Raw(_local_header(name, data.size, offset)),
            data,
            Trailer(data.tally, partial(_descriptor, data.size)),
        ]
        directory.append(Trailer(data.tally, partial(_directory_entry, name, data.size, offset)))
        body += parts
        offset += sum(part.size for part in parts)
    end = _end(len(directory), sum(entry.size for entry in directory), offset)
    return Chain([*body, *directory, Raw(end)])
