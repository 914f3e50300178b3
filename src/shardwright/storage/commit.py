"""The commit protocol: write under a temporary name, sync, rename, sync the folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk
from shardwright.storage.sinks import FileSink, Sink, writing
from shardwright.text import format_size

#: In the name of everything that is not yet, or no longer, committed. Such names also start with a dot.
SCRATCH_MARK = ".shardwright-tmp-"


def scratch_name(target: Path) -> Path:
    """An unused hidden name beside `target`, so that renaming never crosses filesystems."""
    return target.with_name(f".{target.name[:40]}{SCRATCH_MARK}{os.urandom(4).hex()}")


class Staging:
    """A file or folder that is being written and that nobody can see yet."""

    def __init__(self, shown: Path, target: Path) -> None:
        self.path = scratch_name(target)
        self._shown = shown
        self.folders: list[Path] = []

    def sink(self, name: str | None = None) -> Sink:
        """The staged file itself, or the file at the relative path `name` in the staged folder."""
        if name is None:
            return FileSink(self.path, self._shown)
        relative = Path(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise OutputError(f"the name {name!r} leads outside the output", file=self._shown)
        with writing(self._shown):
            self.folders += _make_folders((self.path / relative).parent)
        return FileSink(self.path / relative, self._shown / relative)


@contextlib.contextmanager
def staged(output: Path, *, folder: bool, size: int = 0, force: bool = False) -> Iterator[Staging]:
    """Make `output` appear whole when the block ends, or not at all. `size` is the free space it needs."""
    target = check_output(output, folder=folder, size=size, force=force)
    staging = Staging(output, target)
    parents: list[Path] = []
    try:
        with writing(output):
            parents += _make_folders(target.parent)
            if folder:
                staging.folders += _make_folders(staging.path)
        yield staging
        with writing(output):
            for made in reversed(staging.folders):
                disk.sync_folder(made)
            check_output(output, folder=folder, force=force)  # someone may have been quicker
            publish(staging.path, target)
            for made in parents:
                disk.sync_folder(made.parent)
    except BaseException:
        with contextlib.suppress(OSError):
            disk.remove(staging.path)
            for made in reversed(parents):
                made.rmdir()
        raise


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
        with contextlib.suppress(OSError):  # the output is whole; a hidden leftover is no reason to say otherwise
            disk.remove(old)


def _rename_back(new: Path, old: Path) -> None:
    if new.exists() and not old.exists():
        disk.rename(new, old)


def write_file(output: Path, data: bytes) -> None:
    """Create or replace a small file, durably and in one step."""
    with staged(output, folder=False, force=True) as staging:
        sink = staging.sink()
        try:
            sink.open(len(data))
            sink.write(0, memoryview(data))
            sink.close()
        finally:
            sink.abort()


def check_output(output: Path, *, folder: bool, size: int = 0, force: bool = False) -> Path:
    """Refuse an output that cannot work, before anything is written. Returns its absolute path."""
    # A link to a folder says where the folder should be. A link to a file is replaced, never written through.
    target = Path(os.path.realpath(output)) if folder else Path(os.path.realpath(output.parent), output.name)
    with writing(output):
        if target.exists() and target.is_dir() != folder:
            kinds = "a file, and the output is a folder" if folder else "a folder, and the output is a file"
            raise OutputError(f"is {kinds}", file=output, advice="Move it away, or choose another name.")
        if _occupied(target) and not force:
            advice = "Choose another name, or replace it with --force."
            raise OutputError("already exists", file=output, advice=advice, code="output-exists")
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
