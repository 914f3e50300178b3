"""What kind of filesystem a path is on."""

from __future__ import annotations

import ctypes
import os
import sys

# The types that Linux's `statfs` reports.
EXT4, XFS = 0xEF53, 0x58465342
_NETWORKED = {
    0x6969,  # NFS
    0x0BD00BD0,  # Lustre
    0x47504653,  # GPFS
    0x19830326,  # BeeGFS
    0x18031977,  # Weka
    0x00C36400,  # CephFS
    0xAAD7AAEA,  # PanFS
    0xFF534D42,  # CIFS
    0xFE534D42,  # SMB2
    0x01021997,  # 9p
    0x65735546,  # FUSE, which buckets are mounted through
}
_SLOW = 0.003  # seconds that no read from memory or flash takes
_READS_TO_JUDGE = 3


def filesystem_type(path: str | os.PathLike[str]) -> int | None:
    status = (ctypes.c_long * 64)()  # room for a `struct statfs`, which starts with the type
    if sys.platform != "linux" or ctypes.CDLL(None).statfs(os.fsencode(path), status):
        return None
    kind: int = status[0] & 0xFFFFFFFF
    return kind


class Mount:
    """One filesystem. It is distant if its type is a network's, or else for as long as no read has been quick."""

    def __init__(self, path: str) -> None:
        self._networked = filesystem_type(path) in _NETWORKED
        self._slow_reads, self._quick = 0, False

    @property
    def distant(self) -> bool:
        return self._networked or (not self._quick and self._slow_reads >= _READS_TO_JUDGE)

    def note_read(self, seconds: float) -> None:
        if seconds < _SLOW:
            self._quick = True
        else:
            self._slow_reads += 1


_MOUNTS: dict[int, Mount] = {}


def mount_of(path: str, status: os.stat_result) -> Mount:
    return _MOUNTS.get(status.st_dev) or _MOUNTS.setdefault(status.st_dev, Mount(path))
