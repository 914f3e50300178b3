"""How much room a filesystem has, where its word can be taken."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.text import format_size

MOUNTS = Path("/proc/self/mountinfo")


def require_space(near: Path, size: int, output: object) -> None:
    """Refuse early what would fail late. Quotas do not show here, so a write may still find the disk full."""
    free = _free_space(near) if size > 0 else None
    if free is not None and free < size:
        raise OutputError(
            f"needs {format_size(size)}, and the disk has {format_size(free)} of free space",
            file=output,
            advice="Free some space, or write to another disk.",
            code="disk-full",
        )


def _free_space(near: Path) -> int | None:
    """None if unknown. Zero often stands for that, and a disk that is truly full fails the first write anyway."""
    try:
        folder = next(folder for folder in (near, *near.parents) if folder.exists())
        return None if _is_fuse(folder) else shutil.disk_usage(folder).free or None
    except OSError:
        return None


def _is_fuse(folder: Path) -> bool:
    """Such a mount reports what its author chose: the size of a local cache, or a constant."""
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            if line.split()[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return line.partition(" - ")[2].startswith(("fuse ", "fuse."))
    return False
