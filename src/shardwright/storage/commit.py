"""The commit protocol: write under a temporary name, sync, rename, sync the folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk
from shardwright.storage.addresses import Target
from shardwright.storage.places import LocalPlace, Place
from shardwright.storage.sinks import FileSink, Sink, writing
from shardwright.storage.staging import Staging, already_exists
from shardwright.text import format_size

#: In the name of everything that is not yet, or no longer, committed. Such names also start with a dot.
SCRATCH_MARK = ".shardwright-tmp-"
#: Seconds within which a shared filesystem shows another node's new folder. NFS caches lookups for up to 60.
VISIBLE_WITHIN = 65.0


def scratch_name(target: Path) -> Path:
    """An unused hidden name beside `target`, so that renaming never crosses filesystems."""
    return target.with_name(f".{target.name[:40]}{SCRATCH_MARK}{os.urandom(4).hex()}")


class LocalStaging(Staging):
    def __init__(self, shown: Path, path: Path) -> None:
        self.path, self._shown = path, shown

    @property
    def ticket(self) -> str:
        return self.path.name

    def sink(self, name: str | None = None) -> Sink:
        if name is None:
            return FileSink(self.path, self._shown)
        relative = self._inside(name, self._shown)
        with writing(self._shown):
            _make_folders((self.path / relative).parent)
        return FileSink(self.path / relative, self._shown / relative)

    def reopen(self) -> Place:
        return LocalPlace(self.path)


def staged(output: Target, *, folder: bool, size: int = 0, force: bool = False) -> AbstractContextManager[Staging]:
    """Make `output` appear whole when the block ends, or not at all. `size` is the free space it needs."""
    if isinstance(output, Path):
        return staged_locally(output, folder=folder, size=size, force=force)
    from shardwright.storage.uploads import check_upload, uploading

    return uploading(output, check_upload(output, folder=folder, force=force))


@contextlib.contextmanager
def staged_locally(
    output: Path, *, folder: bool, size: int = 0, force: bool = False, resumable: bool = False
) -> Iterator[LocalStaging]:
    """With `resumable`, a folder that has files in it outlives a failure, hidden, and the next attempt finds it."""
    target = _check_local(output, folder, 0 if resumable else size, force)
    path = target.with_name(f".{target.name[:200]}{SCRATCH_MARK}resume") if resumable else scratch_name(target)
    parents: list[Path] = []
    with contextlib.ExitStack() as stack:
        with writing(output):
            stack.callback(_remove_empty, parents)
            parents += _make_folders(target.parent)
            if not resumable:
                stack.callback(_discard, path)
            if folder:
                _make_folders(path)
            if resumable:
                stack.enter_context(_claimed(path, output))
                _check_local(output, folder, size - sum(file.stat().st_size for file in _files(path)), force)
        yield LocalStaging(output, path)
        with writing(output):
            for made, _, _ in os.walk(path, topdown=False):
                disk.sync_folder(Path(made))
            _check_local(output, folder, 0, force)  # someone may have been quicker
            publish(path, target)
            for parent in parents:
                disk.sync_folder(parent.parent)


def join(output: Target, ticket: str) -> Staging:
    """Another process's staging of the same output. That process publishes it."""
    if not isinstance(output, Path):
        from shardwright.storage.uploads import join_upload

        return join_upload(output, ticket)
    path = Path(os.path.realpath(output)).with_name(ticket)
    return _JoinedStaging(output, path)


class _JoinedStaging(LocalStaging):
    def sink(self, name: str | None = None) -> Sink:
        deadline = time.monotonic() + VISIBLE_WITHIN
        while not self.path.is_dir():
            if time.monotonic() > deadline:
                advice = "Write to a shared filesystem or an object store, or start one process."
                raise OutputError("is not on a filesystem that all processes share", file=self._shown, advice=advice)
            time.sleep(0.2)
        return super().sink(name)


@contextlib.contextmanager
def _claimed(path: Path, output: Path) -> Iterator[None]:
    """Keep a second attempt out of a resumable folder, and remove the folder if it ends up with no files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError("is being written by another process", file=output, advice="Wait for that one.") from None
        except OSError:
            pass  # some network filesystems lock nothing
        try:
            yield
        finally:
            if not _files(path):
                _discard(path)
    finally:
        os.close(descriptor)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        disk.remove(path)


def _remove_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in reversed(folders):
            folder.rmdir()


def publish(staged: Path, target: Path) -> None:
    """Give a synced file or folder its name. A folder that had the name is deleted only once that is durable.

    After a failure the names are as they were, except that a file which has been replaced stays replaced.
    """
    old = None
    with contextlib.ExitStack() as undo:
        if staged.is_dir() and _occupied(target):
            if disk.exchange(staged, target):
                old = staged
                undo.callback(disk.exchange, staged, target)
            else:
                old = scratch_name(target)
                undo.callback(_rename_back, old, target)
                disk.rename(target, old)
        if old != staged:
            if not _occupied(target):
                undo.callback(_rename_back, target, staged)
            disk.rename(staged, target)
        disk.sync_folder(target.parent)
        undo.pop_all()
    if old is not None:
        _discard(old)  # the output is whole; a hidden leftover is no reason to say otherwise


def _rename_back(new: Path, old: Path) -> None:
    if new.exists() and not old.exists():
        disk.rename(new, old)


def write_file(output: Target, data: bytes) -> None:
    """Create or replace a small file, durably and in one step."""
    with staged(output, folder=False, force=True) as staging:
        sink = staging.sink()
        try:
            sink.open(len(data))
            sink.write(0, memoryview(data))
            sink.close()
        except BaseException:
            sink.abort()
            raise


def check_output(output: Target, *, folder: bool, size: int = 0, force: bool = False) -> None:
    """Refuse an output that cannot work, before anything is written."""
    if isinstance(output, Path):
        _check_local(output, folder, size, force)
    else:
        from shardwright.storage.uploads import check_upload

        check_upload(output, folder=folder, force=force)


def _check_local(output: Path, folder: bool, size: int, force: bool) -> Path:
    """Returns the output's absolute path."""
    # A link to a folder says where the folder should be. A link to a file is replaced, never written through.
    target = Path(os.path.realpath(output)) if folder else Path(os.path.realpath(output.parent), output.name)
    with writing(output):
        if target.exists() and target.is_dir() != folder:
            kinds = "a file, and the output is a folder" if folder else "a folder, and the output is a file"
            raise OutputError(f"is {kinds}", file=output, advice="Move it away, or choose another name.")
        if _occupied(target) and not force:
            raise already_exists(output)
        if folder and (os.path.ismount(target) or Path.cwd().is_relative_to(target)):
            advice = "Name a new folder inside it."
            raise OutputError("is a mount point or holds the current folder", file=output, advice=advice)
        usage = shutil.disk_usage(next(parent for parent in target.parents if parent.exists()))
    if usage.total and usage.free < size:  # some FUSE mounts report no size at all
        raise OutputError(
            f"needs {format_size(size)}, and the disk has {format_size(usage.free)} of free space",
            file=output,
            advice="Free some space, or write to another disk.",
            code="disk-full",
        )
    return target


def _occupied(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _make_folders(path: Path) -> list[Path]:
    """Create `path` and its parents. Returns those that were new, outermost first."""
    new = [folder for folder in (*reversed(path.parents), path) if not folder.is_dir()]
    for folder in new:
        try:
            disk.make_folder(folder)
        except FileExistsError:
            if not folder.is_dir():
                raise
    return new
