"""Writes that pass the page cache by, on local disks.

Every output is synced anyway. Through the cache, its bytes cost a copy and a fresh page each, under a lock that
one thread holds at a time, and they push out what the job is reading.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

#: Offsets and sizes are multiples of the largest page, so that no page is written both ways.
ALIGNMENT = 64 << 10
#: A smaller file gains less than waiting for each write costs.
LEAST_SIZE = 16 << 20

# On a network filesystem each such write would wait for a round trip, and on tmpfs there is nothing to pass by.
_EXT4, _XFS = 0xEF53, 0x58465342


def open_direct(path: Path, size: int) -> int | None:
    """A second descriptor for a file that will have `size` bytes, or None where it would not help."""
    if sys.platform != "linux" or size < LEAST_SIZE:
        return None
    status = (ctypes.c_long * 64)()  # room for a `struct statfs`, which starts with the type
    if ctypes.CDLL(None).statfs(os.fsencode(path), status) or status[0] not in (_EXT4, _XFS):
        return None
    try:
        return os.open(path, os.O_WRONLY | os.O_DIRECT)
    except OSError:
        return None
