"""The commit protocol on a filesystem: write under a hidden name, sync, rename, sync the folder.

Every output is made of these steps: a command's, a job's save, and a model that joins a folder's other files.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.scratch import discard, files_in, resumable_folder, scratch_name
from shardwright.storage.sinks import FileSink, Sink, writing
from shardwright.storage.space import require_space
from shardwright.storage.staging import Staging, already_exists, is_marker, wrong_kind

#: Seconds within which a shared filesystem shows another node's new folder. NFS caches lookups for up to 60.
VISIBLE_WITHIN = 65.0


class LocalStaging(Staging):
    def __init__(self, shown: Path, path: Path) -> None:
        self.path, self._shown = path, shown
        self._given = [path]

    @property
    def ticket(self) -> str:
        return self.path.name

    def sink(self, name: str | None = None, mode: int = 0o666) -> Sink:
        if name is None:
            return FileSink(self.path, self._shown, mode & _mode_of(self._shown))
        relative = self._inside(name, self._shown)
        self._require(self.path)  # made anew, it would lack the files before this one
        with writing(self._shown):
            make_folders((self.path / relative).parent, below=self.path)
        self._given.append(self.path / relative)
        return FileSink(self.path / relative, self._shown / relative, mode & _mode_of(self._shown / relative))

    def reopen(self) -> StoragePath:
        return LocalPath(self.path)

    def seal(self) -> None:
        """Make the staged names durable, once it is clear that nobody has tidied any away."""
        for path in self._given:
            self._require(path)
        sync_tree(self.path)

    def _require(self, path: Path) -> None:
        if not os.path.lexists(path):
            cause = f"cannot be finished: another process removed {path}"
            raise OutputError(cause, file=self._shown, advice="Run the command again, and only once at a time.")


class _JoinedStaging(LocalStaging):
    def sink(self, name: str | None = None, mode: int = 0o666) -> Sink:
        deadline = time.monotonic() + VISIBLE_WITHIN
        while not os.path.isdir(self.path):
            if time.monotonic() > deadline:
                advice = "Write to a shared filesystem or an object store, or start one process."
                raise OutputError("is not on a filesystem that all processes share", file=self._shown, advice=advice)
            time.sleep(0.2)
        return super().sink(name, mode)


def join_locally(output: Path, ticket: str) -> Staging:
    return _JoinedStaging(output, Path(os.path.realpath(output)).with_name(ticket))


@contextlib.contextmanager
def staged_locally(
    output: Path, *, folder: bool, size: int = 0, force: bool = False, resumable: bool = False
) -> Iterator[LocalStaging]:
    """With `resumable`, a folder that has files in it outlives a failure, hidden, and the next attempt finds it."""
    target = check_local(output, folder, 0 if resumable else size, force)
    parents: list[Path] = []
    with contextlib.ExitStack() as stack:
        with writing(output):
            stack.callback(_remove_empty, parents)
            parents += make_folders(target.parent)
            if folder and not disk.renames_folders(scratch_name(target), scratch_name(target)):
                cause = "is on a filesystem that cannot rename folders, so it could not appear whole"
                raise OutputError(cause, file=output, advice="If that is a mounted bucket, write to its URL instead.")
            if resumable:
                path = stack.enter_context(resumable_folder(target, output))
                require_space(path, size - sum(file.stat().st_size for file in files_in(path)), output)
            else:
                path = scratch_name(target)
                stack.callback(discard, path)
                if folder:
                    disk.make_folder(path)
            if folder and target.is_dir():
                disk.copy_access(target, path)
        staging = LocalStaging(output, path)
        yield staging
        with writing(output):
            staging.seal()
            check_local(output, folder, 0, force)  # someone may have been quicker
            publish(path, target)
            for parent in parents:
                disk.sync_folder(parent.parent)


def publish(staged: Path, target: Path) -> None:
    """Give a synced file or folder its name. A folder that had the name is deleted only once that is durable.

    After a failure the names are as they were, except that a file which has been replaced stays replaced.
    """
    old = None
    inherit_access(target, staged)
    with contextlib.ExitStack() as undo:
        if staged.is_dir() and _occupied(target):
            old = swap_in(staged, target, scratch_name(target))
            undo.callback(swap_in, old, target, staged)
        else:
            if not _occupied(target):
                undo.callback(_rename_back, target, staged)
            disk.rename(staged, target)
        disk.sync_folder(target.parent)
        undo.pop_all()
    if old is not None:
        discard(old)


def _mode_of(replaced: Path) -> int:
    try:
        return replaced.stat().st_mode & 0o666 | 0o600
    except OSError:
        return 0o666


def inherit_access(old: Path, new: Path, *, top: bool = True) -> None:
    """Give `new`, and all in it, the access of what it replaces under the same name.

    A file that only its owner may use, such as the copy of a private one, stays so.
    """
    if not old.exists() or new.is_symlink() or old.is_dir() != new.is_dir():
        return
    if new.is_dir():
        for entry in new.iterdir():
            inherit_access(old / entry.name, entry)
    if top:
        private = new.is_file() and not new.stat().st_mode & 0o077
        disk.copy_access(old, new)
        if private and new.stat().st_mode & 0o077:
            new.chmod(new.stat().st_mode & 0o700)


def swap_in(new: Path, target: Path, aside: Path) -> Path:
    """Put a folder in the place of another, in one step where the filesystem can exchange names.

    Returns where the old one is now: at `new`, or else at `aside`.
    """
    if disk.exchange(new, target):
        return new
    disk.rename(target, aside)
    try:
        disk.rename(new, target)
    except BaseException:
        _rename_back(aside, target)
        raise
    return aside


def rename_all(renames: Iterable[tuple[Path, Path]], top: Path, undo: contextlib.ExitStack | None = None) -> None:
    """Make each (old, new) rename, and then make all the new names durable. They lie below `top`."""
    folders = set()
    for old, new in renames:
        make_folders(new.parent)
        inherit_access(new, old)
        disk.rename(old, new)
        folders.add(new.parent)
        if undo:
            undo.callback(disk.rename, new, old)
    for folder in sorted(folders):
        sync_parents(folder, top)


def merge(staged: Path, target: Path, names: Collection[str], stale: Collection[str], aside: Path) -> None:
    """Move synced files into a folder whose other files stay. Those replaced, and the `stale` ones, go to `aside`.

    Several files cannot be replaced in one step. So the old markers go first and the new ones come last: a crash in
    between leaves a folder that fails to load, and never one that loads a mixture. A failure is undone.
    """
    old = sorted({*stale, *(name for name in names if os.path.lexists(target / name))})
    inherit_access(target, staged, top=False)
    with contextlib.ExitStack() as undo:
        rename_all([(target / name, aside / name) for name in old if is_marker(name)], target, undo)
        rename_all([(target / name, aside / name) for name in old if not is_marker(name)], target, undo)
        rename_all([(staged / name, target / name) for name in names if not is_marker(name)], target, undo)
        markers = sorted(filter(is_marker, names), key=lambda name: not name.endswith("config.json"))
        rename_all([(staged / name, target / name) for name in markers], target, undo)
        undo.pop_all()


def sync_tree(folder: Path) -> None:
    """Make every name below `folder` durable."""
    for each, _, _ in os.walk(folder, topdown=False):
        disk.sync_folder(Path(each))


def sync_parents(folder: Path, top: Path | None = None) -> None:
    """Sync `folder` and those above it, as far as `top` or the end of its filesystem."""
    device = folder.stat().st_dev
    for each in (folder, *folder.parents):
        if each.stat().st_dev != device:
            return
        disk.sync_folder(each)
        if each == top:
            return


def _rename_back(new: Path, old: Path) -> None:
    if new.exists() and not old.exists():
        disk.rename(new, old)


def check_local(output: Path, folder: bool, size: int, force: bool) -> Path:
    """Refuse an output that cannot work. Returns its absolute path."""
    with writing(output):
        # A link to a folder says where the folder should be. A link to a file is replaced, never written through.
        target = Path(os.path.realpath(output)) if folder else Path(os.path.realpath(output.parent), output.name)
        above = next(parent for parent in (*target.parents, target) if parent.exists())
        if not above.is_dir():
            raise OutputError(f"cannot be made, because {above} is a file", file=output, advice="Check the path.")
        if target.exists() and target.is_dir() != folder:
            raise wrong_kind(output, folder)
        if _occupied(target) and not force:
            raise already_exists(output)
        if target.is_dir() and (fixed := _why_fixed(target)):
            raise OutputError(fixed, file=output, advice="Name a new folder inside it.")
        if target.is_dir() and not os.access(target, os.W_OK):
            raise OutputError("is read-only", file=output, advice="Choose another name.")
    require_space(above, size, output)
    return target


def _why_fixed(folder: Path) -> str | None:
    """Why another folder cannot take this one's name."""
    if os.path.ismount(folder):
        return "is a mount point"
    with contextlib.suppress(FileNotFoundError):  # the current folder has been deleted
        if Path.cwd().is_relative_to(folder):
            return "holds the current folder"
    return None if os.access(folder.parent, os.W_OK) else "cannot be replaced, as the folder above it is read-only"


def _occupied(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def make_folders(path: Path, below: Path | None = None) -> list[Path]:
    """Create `path` and its parents, except `below` and above. Returns those that were new, outermost first."""
    chain = [folder for folder in (*reversed(path.parents), path) if below is None or below in folder.parents]
    new = [folder for folder in chain if not folder.is_dir()]
    for folder in new:
        try:
            disk.make_folder(folder)
        except FileExistsError:  # another node's, which a cache here may not show yet
            if folder.is_file():
                raise
    return new


def _remove_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in reversed(folders):
            folder.rmdir()
