"""Every call that changes a local disk. Callers write `disk.sync(...)`, so that a test can fail or drop any one."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
from pathlib import Path

# How a filesystem says that it has no such operation. 524 is the kernel's own ENOTSUPP, which NFS and Lustre let out.
_ABSENT = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOENT, errno.ESTALE}
_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE, _SYNC_FILE_RANGE_WRITE = -100, 2, 2


def _linux_call(name: str, *arguments: object) -> bool:
    """Call what the `os` module lacks. False where the system, the filesystem or a sandbox declines."""
    function = getattr(_LIBC, name, None)
    if function is None:
        return False
    if function(*arguments) == 0:
        return True
    code = ctypes.get_errno()
    if code in _FAULTS:
        raise OSError(code, os.strerror(code))
    return False


def make_folder(path: Path) -> None:
    os.mkdir(path)


def copy_access(old: Path, new: Path) -> None:
    """Give a file or folder the group, mode, ACLs and striping of the one that it replaces, where that is allowed."""
    with contextlib.suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
    with contextlib.suppress(OSError):
        before = new.stat()
        shutil.copystat(old, new)
        os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
        if before.st_gid != old.stat().st_gid:  # what the old group might do is not for this one
            new.chmod(stat.S_IMODE(old.stat().st_mode) & ~stat.S_IRWXG)


def renames_folders(unused: Path, also_unused: Path) -> bool:
    """Try it, with two names that are free. Buckets that are mounted as disks often cannot."""
    os.mkdir(unused)
    try:
        (unused / "entry").touch()  # gcsfuse does rename an empty one
        os.rename(unused, also_unused)
    except OSError as error:
        return not refuses_folders(error)
    finally:
        for path in (unused, also_unused):
            shutil.rmtree(path, ignore_errors=True)
    return True


def refuses_folders(error: OSError) -> bool:
    """Whether a folder's rename failed because the filesystem does not do that."""
    return error.errno in _ABSENT | {errno.EPERM, errno.EXDEV, errno.EMFILE}


def create(path: Path, mode: int = 0o666) -> int:
    """A descriptor for a new file, with what the umask leaves of `mode`."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def reserve(descriptor: int, size: int) -> None:
    """Claim the space now, where that is cheap. `os.posix_fallocate` would write every block where it is not."""
    if size:
        _linux_call("fallocate", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def write(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Have the disk start on these bytes, so that the closing sync finds little left to do."""
    _linux_call("sync_file_range", descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _ABSENT:  # with no sync to be had, closing the file is all there is
            raise


def sync_file(path: Path) -> None:
    """For a file that someone else wrote."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable, on filesystems that can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _ABSENT | {errno.EACCES, errno.EBADF}:
            raise


def rename(old: Path, new: Path) -> None:
    moved = os.lstat(old)
    try:
        os.replace(old, new)
    except OSError:
        # When a reply is lost NFS asks again, and reports that the second request found nothing to rename.
        with contextlib.suppress(OSError):
            if not os.path.lexists(old) and os.path.samestat(moved, os.lstat(new)):
                return
        raise


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False, with nothing done, where the filesystem cannot."""
    return _linux_call("renameat2", _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there. What can go has gone even if this raises."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
            shutil.rmtree(path)  # finds nothing, or says why something stayed
        else:
            path.unlink()
