"""The checkpoint formats. Code outside them reaches one only through these functions and the `Format` protocol.

A format's own module knows only the names of its files. It imports its reader and its writer when they are first used,
so that a command pays for one format.
"""

from __future__ import annotations

from collections.abc import Collection

from shardwright.checkpoint.format import FileRole, Format
from shardwright.formats.dcp import DcpFormat
from shardwright.formats.deepspeed import DeepSpeedFormat
from shardwright.formats.fsdp import FsdpFormat
from shardwright.formats.lightning import LightningFileFormat
from shardwright.formats.ranks import RanksFormat
from shardwright.formats.thinned import ThinnedFormat

#: By the name that `reshard` gives each. The first is assumed for a folder in which a save never got to write.
FORMATS: dict[str, Format] = {
    "native": DeepSpeedFormat(),
    "dcp": DcpFormat(),
    "fsdp": FsdpFormat(),
    "ranks": RanksFormat(),
}
DEFAULT = FORMATS["native"]
#: For a checkpoint that is a file, and not a folder.
ONE_FILE: Format = LightningFileFormat()
_DETECTED = (*FORMATS.values(), ThinnedFormat([each for each in FORMATS.values() if not each.tagged]))


def detect(names: Collection[str]) -> Format | None:
    """The format of a folder that has these entries."""
    return next((each for each in _DETECTED if each.detect(names)), None)


def role_of(name: str) -> FileRole | None:
    """What a relative path is in a tag folder."""
    return next(filter(None, (each.role_of(name) for each in FORMATS.values() if each.tagged)), None)


def is_shard(name: str) -> bool:
    """Whether a file of this name makes its folder a tag folder."""
    role = role_of(name)
    return role is not None and role.shard
