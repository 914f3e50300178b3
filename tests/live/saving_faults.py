"""Two ways to break a save at every one of its file operations, after SQLite's crash tests."""

import contextlib
import errno
import fcntl
import hashlib
import os
import pickle
import re
import threading
from pathlib import Path

OPERATIONS = ("make_folder", "create", "reserve", "write", "sync", "sync_folder", "rename", "exchange", "remove")


@contextlib.contextmanager
def intercepted(around):
    """Send each call that changes a disk through ``around(name, real, *args)``."""
    from shardwright.storage import disk

    real = {name: getattr(disk, name) for name in OPERATIONS}
    for name in OPERATIONS:
        setattr(disk, name, lambda *args, name=name: around(name, real[name], *args))
    try:
        yield
    finally:
        for name in OPERATIONS:
            setattr(disk, name, real[name])


class Failing:
    """Fails the Nth operation, once or from then on."""

    def __init__(self, number, *, lasting):
        self.left, self.lasting = number, lasting

    def __call__(self, name, real, *args):
        self.left -= 1
        if self.left == -1 or (self.lasting and self.left < 0):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*args)

    @property
    def reached(self):
        return self.left < 0


def likeness(top):
    """Equal for folders that differ only in random names and in the id and time of a save."""

    def content(path):
        if path.name == "shardwright.json":
            return re.findall(rb'"step": \d+', path.read_bytes())
        return path.is_file() and hashlib.sha1(path.read_bytes()).digest()

    return repr(sorted((re.sub(r"[0-9a-f]{8,}", "", str(path)), repr(content(path))) for path in Path(top).rglob("*")))


class PowerCuts:
    """Records what a power cut would leave of ``top`` before each operation of any rank.

    A file's bytes are safe once it is synced, and a folder's names once the folder is. Each cut gives three images:
    all that is unsynced dropped, the names kept and the bytes dropped, and everything kept.
    """

    def __init__(self, top, notes, *, exchange=True):
        self.top, self.notes, self.exchange = Path(top), Path(notes), exchange
        self._held = {}  # open, so that no inode's number is used twice
        self._lock = threading.Lock()
        (self.notes / "images").mkdir(parents=True, exist_ok=True)

    def sync_everything(self):
        for path in [self.top, *self.top.rglob("*")]:
            self._note(path)

    def __call__(self, name, real, *args):
        with self._lock, (self.notes / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if name not in ("reserve", "write"):
                self.cut()
            result = False if name == "exchange" and not self.exchange else real(*args)
            if name in ("sync", "sync_folder"):
                self._note(Path(f"/proc/self/fd/{args[0]}") if name == "sync" else args[0])
            return result

    def cut(self):
        for names, data in ((False, False), (True, False), (True, True)):
            with contextlib.suppress(FileNotFoundError):  # a framework is at work on another rank
                image = self.image(names=names, data=data)
                file = self.notes / "images" / _signature(image)
                if not file.exists():
                    file.write_bytes(pickle.dumps(image))

    def image(self, *, names, data):
        """Each file's bytes by path, and None for each folder."""
        if names:
            paths = {str(path.relative_to(self.top)): path for path in self.top.rglob("*")}
            read = Path.read_bytes if data else lambda path: self._noted(self._inode(path), b"")
            return {name: None if path.is_dir() else read(path) for name, path in paths.items()}
        return dict(self._synced(self._inode(self.top), ""))

    def images(self):
        return [pickle.loads(file.read_bytes()) for file in sorted((self.notes / "images").iterdir())]

    def _synced(self, inode, prefix):
        for name, (child, folder) in self._noted(inode, {}).items():
            yield prefix + name, None if folder else self._noted(child, b"")
            if folder:
                yield from self._synced(child, f"{prefix}{name}/")

    def _inode(self, path):
        inode = path.stat().st_ino
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_PATH)
        return inode

    def _note(self, path):
        if path.is_dir():
            content = {}
            for child in path.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    content[child.name] = self._inode(child), child.is_dir()
        else:
            content = path.read_bytes()
        (self.notes / str(self._inode(path))).write_bytes(pickle.dumps(content))

    def _noted(self, inode, default):
        file = self.notes / str(inode)
        return pickle.loads(file.read_bytes()) if file.exists() else default


def _signature(image):
    """Images are alike if they differ only in scratch that has no marker, or in DeepSpeed's scripts."""
    ready = tuple(name.removesuffix(".shardwright-tmp-ready") for name in image if name.endswith("-tmp-ready"))
    counted = [
        (name, data)
        for name, data in sorted(image.items())
        if ("shardwright-tmp" not in name or name.startswith(ready)) and not name.endswith(".py")
    ]
    return hashlib.sha1(
        repr([(name, data and hashlib.sha1(data).digest()) for name, data in counted]).encode()
    ).hexdigest()


def restore(image, top):
    for name, data in sorted(image.items()):
        path = Path(top, name)
        path.mkdir(parents=True, exist_ok=True) if data is None else path.write_bytes(data)
    for marker in Path(top).rglob(".shardwright-tmp-ready"):  # as it was: written after the old `latest`
        marker.touch()
