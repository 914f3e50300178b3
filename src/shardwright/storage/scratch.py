"""Hidden names: for an output that is being written, and for one that is being deleted."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk
from shardwright.storage.staging import is_marker

#: In the name of everything that is not yet, or no longer, committed. Such names also start with a dot.
SCRATCH_MARK = ".shardwright-tmp-"


# Accelerate sorts whatever it finds by the first number in the name, and resumes from the last. These sort first.
_TRASH = f"{SCRATCH_MARK}0-old-"
_ANY_TRASH = re.compile(rf"(?:{re.escape(_TRASH)}|\.shardwright-pruned-)[0-9a-f]+")  # release 0.1 had both names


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


def relative_files(folder: Path) -> Iterator[str]:
    """The relative path of each file at any depth, less those under our hidden names."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if SCRATCH_MARK not in name]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in names if SCRATCH_MARK not in name)


def delete(path: Path, trash_folder: Path | None = None) -> None:
    """Take a file or folder out of sight in one step, so that nobody finds half of it, and then remove it.

    Meanwhile it lies in `trash_folder`, by default its own. `empty_trash` removes what a crash leaves there.
    What cannot be removed keeps its name, and raises.
    """
    require_removable(path)
    trash = (trash_folder or path.parent) / (_TRASH + os.urandom(8).hex())
    try:
        disk.rename(path, trash)
    except FileNotFoundError:  # another process was quicker
        return
    except OSError as error:
        guarded = error.errno == errno.EPERM and path.parent.stat().st_mode & stat.S_ISVTX
        if guarded or not disk.refuses_folders(error) or path.is_symlink() or not path.is_dir():
            raise
        for marker in (file for file in files_in(path) if is_marker(file.name)):  # so that it never passes for whole
            disk.remove(marker)
        remove(path)
        return
    disk.sync_folder(trash.parent)
    try:
        remove(trash)
    except OSError:
        with contextlib.suppress(OSError):
            disk.rename(trash, path)
        raise


def require_removable(path: Path) -> None:
    """Raise if a folder in this tree is write-protected, even for root, or otherwise keeps us from emptying it."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    for folder, _, names in () if path.is_symlink() else os.walk(path, onerror=refuse):
        with contextlib.suppress(FileNotFoundError):  # another process is deleting it too
            status = os.stat(folder)
            closed = not status.st_mode & stat.S_IWUSR or not os.access(folder, os.W_OK | os.X_OK)
            if status.st_mode & stat.S_ISVTX and os.geteuid() not in (0, status.st_uid):
                closed |= any(os.lstat(Path(folder, name)).st_uid != os.geteuid() for name in names)
            if closed and os.path.isdir(folder):
                raise PermissionError(errno.EACCES, "it is write-protected", folder)


def empty_trash(folder: Path) -> None:
    """Remove what an interrupted `delete` had hidden in `folder`."""
    for name in sorted(filter(_ANY_TRASH.fullmatch, os.listdir(folder))):
        with contextlib.suppress(OSError):  # one that must stay does not keep the others
            remove(folder / name)


def remove(path: Path) -> None:
    """Remove a file or a tree, also while another process does the same, which makes calls of both fail.

    NFS keeps a file that is open somewhere, under a name that cannot be deleted. In the trash, that waits for later.
    """
    for _ in range(100):
        try:
            disk.remove(path)
        except OSError as error:
            if error.errno == errno.EBUSY and _ANY_TRASH.fullmatch(path.name):
                return
            if error.errno not in (errno.ENOTEMPTY, errno.ESTALE):
                raise
        if not os.path.lexists(path):
            return
