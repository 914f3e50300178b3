"""The hidden names under which an output is written, and how a later attempt takes over an earlier one's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk

#: In the name of everything that is not yet, or no longer, committed. Such names also start with a dot.
SCRATCH_MARK = ".shardwright-tmp-"


def scratch_name(target: Path) -> Path:
    """An unused hidden name beside `target`, so that renaming never crosses filesystems."""
    return target.with_name(_start(target) + os.urandom(4).hex())


def _start(target: Path) -> str:
    return f".{target.name[:40]}{SCRATCH_MARK}"


@contextlib.contextmanager
def resumable_folder(target: Path, shown: object) -> Iterator[Path]:
    """A hidden folder with whatever the last attempt at `target` left. It stays afterwards, if it has files.

    A lock keeps a second attempt out, but on NFS and Lustre it may hold on this node only. So the folder is also
    renamed: an attempt that is still running elsewhere loses it, and cannot publish what the two have mixed.
    """
    start = f"{_start(target)}resume-{zlib.crc32(os.fsencode(target.name)):08x}-"
    own = target.with_name(start + os.urandom(4).hex())
    earlier = next((entry for entry in target.parent.iterdir() if entry.name.startswith(start)), None)
    if earlier is None:
        disk.make_folder(own)
    with _locked(earlier or own, shown):
        if earlier:
            disk.rename(earlier, own)
        try:
            yield own
        finally:
            if not files_in(own):
                discard(own)


@contextlib.contextmanager
def _locked(folder: Path, shown: object) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError("is being written by another process", file=shown, advice="Wait for that one.") from None
        except OSError:
            pass  # some network filesystems lock nothing
        yield
    finally:
        os.close(descriptor)


def files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def discard(path: Path) -> None:
    """A hidden leftover is no reason to fail, or to hide why something else did."""
    with contextlib.suppress(OSError):
        disk.remove(path)
