"""Tells a staging folder that another job is writing from one that a crash has left.

The job holds a lock on a file beside or in the folder, which the system drops when the process ends, however it ends.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardwright.storage.renames import make_folders
from shardwright.storage.scratch import SCRATCH_MARK, files_in

#: Where locks may not reach other nodes, a save that another host has written to this recently may be under way.
QUIET_SECONDS = 15 * 60
_SUFFIX = ".owner"
#: Before the name of a new checkpoint folder that is staged as a whole. The 0 makes Accelerate sort it first.
NEW = f"{SCRATCH_MARK}0-new-"

_mine: set[Path] = set()


class Claim(NamedTuple):
    """The lock of a job on its staging folder."""

    file: Path
    descriptor: int

    def release(self) -> None:
        _mine.discard(self.file)
        os.close(self.descriptor)  # first, since NFS cannot delete an open file
        with contextlib.suppress(OSError):
            self.file.unlink()


def lock_file(staging: Path) -> Path:
    """That of a whole checkpoint folder lies inside it, since Accelerate takes all that is beside one for folders."""
    whole = staging.name.startswith(NEW)
    return staging / f"{SCRATCH_MARK}whole{_SUFFIX}" if whole else staging.with_name(staging.name + _SUFFIX)


def claim(staging: Path) -> Claim:
    """Call it before the folder is made."""
    file = lock_file(staging)
    while True:
        make_folders(file.parent)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # some filesystems lock nothing, and a full disk fails the save anyway
            os.write(descriptor, os.fsencode(os.uname().nodename))
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        if file.exists():  # a neighbour may have swept it away before it was locked
            _mine.add(file)
            return Claim(file, descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def _unowned(file: Path) -> Iterator[bool]:
    """Whether no live job holds this file. None can take it during the block."""
    if file in _mine:  # closing any descriptor of it would drop this process's lock
        yield False
        return
    try:
        descriptor = os.open(file, os.O_RDONLY)
    except OSError as error:
        yield isinstance(error, FileNotFoundError)
        return
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            free = True
        except OSError as error:
            free = error.errno not in (errno.EAGAIN, errno.EACCES)
        yield free
    finally:
        os.close(descriptor)


def is_owned(staging: Path) -> bool:
    """Whether a live process is known to be writing it."""
    with _unowned(lock_file(staging)) as free:
        return not free


def may_be_owned(staging: Path) -> bool:
    """Whether another host made it lately. Lustre and NFS can be mounted so that a lock holds on one node only."""
    with contextlib.suppress(OSError):
        file = lock_file(staging)
        if file.read_bytes() not in (b"", os.fsencode(os.uname().nodename)):
            return time.time() - max(path.lstat().st_mtime for path in (file, *files_in(staging))) < QUIET_SECONDS
    return False


def may_be_under_way(staging: Path) -> bool:
    return is_owned(staging) or may_be_owned(staging)


def sweep(root: Path) -> None:
    """Remove the lock files of jobs that have gone, once their staging folders have."""
    for file in root.glob(f"{SCRATCH_MARK}*{_SUFFIX}"):
        staging = file.with_name(file.name.removesuffix(_SUFFIX))
        if not staging.exists() and not may_be_owned(staging):
            with _unowned(file) as free, contextlib.suppress(OSError):
                if free:
                    file.unlink()
