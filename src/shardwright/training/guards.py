"""Makes a background save safe for code that does not know of it: what would notice the save, or cost it, waits."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from shardwright import formats
from shardwright.checkpoint.conventions import LATEST
from shardwright.distributed import pending
from shardwright.distributed.job import log
from shardwright.runs.history import with_any_numbers
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.training import interception
from shardwright.training.interception import Use

#: A job that runs one of these may be asking for its own end.
_SCHEDULER_COMMANDS = ("scontrol", "scancel")


@functools.cache
def guard_exit(wait: Callable[[], None]) -> None:
    """Call `wait` as Python exits, and make the exit status 1 if it raises."""
    process = os.getpid()

    def leave() -> None:
        if os.getpid() != process:
            return
        try:
            wait()
        except Exception as error:
            log.error("Exiting with status 1, because a save failed: %s", error)
            atexit.unregister(leave)
            with contextlib.suppress(Exception):
                atexit._run_exitfuncs()
                sys.stdout.flush()
            os._exit(1)  # Python ignores what an exit handler raises

    # This earlier hook runs while thread pools still take work, which an upload needs.
    getattr(threading, "_register_atexit", atexit.register)(leave)


class FolderGuard:
    """Holds back the script's use of the paths that one background save will change.

    The thread that saved waits for all of the save, with its rotation and `after_save`. Other threads and forked
    children wait only until it is published, because `after_save` may be waiting for them.

    Args:
        checkpoint: What the framework calls the checkpoint: `root`, or a tag folder in it.
        staging: The hidden folder whose entries will move into `root`.
        rotates: Whether the save ends by deleting older checkpoints, whose names differ from its own in a number.
    """

    def __init__(self, checkpoint: Path, root: Path, staging: Path, tags: Collection[str], rotates: bool) -> None:
        self._given = checkpoint
        self._checkpoint, self._root = (Path(os.path.realpath(path)) for path in (checkpoint, root))
        self._staging, self._new = staging, not root.exists()
        self._names = {LATEST, *(Path(tag).parts[0] for tag in tags)}
        self._rotated = with_any_numbers(checkpoint.name) if rotates else None
        #: Paths that steps after the save will change.
        self._later = {Path(os.path.realpath(root / tag)) for tag in tags if (root / tag).is_symlink()}
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._published, self._failed = threading.Event(), False
        self._pipe: list[int] = []  # tells forked children, by closing
        self._inside = threading.local()
        self._real_folder = functools.lru_cache(4096)(os.path.realpath)

    def run(self, work: Callable[[], None]) -> None:
        """Do `work` in the background. It must call `published` once the files have their names."""
        global _guard

        def guarded() -> None:
            try:
                work()
            except BaseException:
                self._failed = not self._published.is_set()
                raise
            finally:
                self.published()

        pending.wait()
        self._pipe = list(os.pipe())
        _guard = self
        interception.observe(self._observe)
        pending.start(self._given, guarded, self._release)
        if _in_signal_handler():  # the job is about to be ended, and perhaps by the handler itself
            pending.wait()

    def published(self) -> None:
        self._published.set()
        self._close_pipe(keep=1)

    def cover(self, path: Path) -> None:
        with self._unobserved():
            self._later.add(Path(os.path.realpath(path.parent), path.name))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._inside.busy = True
        try:
            yield
        finally:
            self._inside.busy = False

    def _close_pipe(self, keep: int) -> None:
        while len(self._pipe) > keep:
            os.close(self._pipe.pop())

    def _release(self) -> None:
        global _guard
        if _guard is self:
            _guard = None
            interception.observe(None)
            self._close_pipe(keep=0)

    def _observe(self, use: Use, given: str) -> None:
        if getattr(self._inside, "busy", False) or threading.current_thread().name.startswith("shardwright"):
            return
        forked = os.getpid() != self._process
        if forked and self._child_may_go_on(0):
            self._release()
            return
        owner = not forked and threading.get_ident() == self._thread
        held = False
        with self._unobserved(), contextlib.suppress(OSError, ValueError):  # the call will say what is wrong with it
            held = owner if use is Use.EXIT else use is Use.SPAWN or self._concerns(use, given)
        if not held:
            return
        if forked:
            self._child_may_go_on(None)
        elif use is Use.EXIT:
            with contextlib.suppress(Exception):  # it is logged, and this call must not return
                pending.wait(forget=False)
        elif owner:
            pending.wait(forget=False)
        else:
            self._published.wait()
            if self._failed:
                pending.wait(forget=False)

    def _child_may_go_on(self, milliseconds: int | None) -> bool:
        poll = select.poll()
        for descriptor in self._pipe:
            poll.register(descriptor, select.POLLIN)
        return not self._pipe or bool(poll.poll(milliseconds))

    def _concerns(self, use: Use, given: str) -> bool:
        if not given or SCRATCH_MARK in given:
            return False
        folder, name = os.path.split(given if os.path.isabs(given) else os.path.join(os.getcwd(), given))
        lasting = not folder.startswith("/proc/")  # a descriptor's number is soon used again
        named = Path(self._real_folder(folder) if lasting else os.path.realpath(folder), name)
        path = Path(os.path.realpath(named)) if name == ".." or named.is_symlink() else named
        if self._will_change(named) or self._will_change(path):
            return True
        if use is Use.LIST:
            return path in (self._root, self._checkpoint.parent) or any(path == p.parent for p in [*self._later])
        if use in (Use.COMMAND, Use.MESSAGE):
            return name in _SCHEDULER_COMMANDS or self._root.is_relative_to(path)
        if use in (Use.MOVE, Use.REMOVE_TREE) and self._root.is_relative_to(path):
            return True
        # The older checkpoints are all that a crash would leave.
        if use is Use.REMOVE_TREE:
            return self._may_be_checkpoint(path)
        if use in (Use.MOVE, Use.REMOVE):
            return any(self._may_be_checkpoint(each) and _holds_save(each) for each in (path, path.parent))
        return False

    def _will_change(self, path: Path) -> bool:
        if any(path.is_relative_to(later) for later in [*self._later]):
            return True
        if not path.is_relative_to(self._root):
            run = self._checkpoint.parent
            beside = path.parts[len(run.parts) :][:1] if path.is_relative_to(run) else ()
            return any(self._rotated and self._rotated.fullmatch(name) for name in beside)
        top = path.parts[len(self._root.parts) :][:1]
        return self._new or any(name in self._names or os.path.lexists(self._staging / name) for name in top)

    def _may_be_checkpoint(self, folder: Path) -> bool:
        saving = self._checkpoint
        if saving.is_relative_to(folder):
            return False
        if folder.parent == saving.parent:
            return True
        # A script may keep a folder for each save, around the tag folder, so cousins count if they hold a save.
        return folder.is_relative_to(saving.parent.parent) and _holds_save(folder)


_guard: FolderGuard | None = None


def after_save(step: Callable[[], None], changes: Path) -> None:
    """Run `step` once the background save is durable, or now. Until then the path that it `changes` is guarded too."""
    if guard := _guard:
        guard.cover(changes)
    pending.then(step)


def _holds_save(folder: Path) -> bool:
    shards = (formats.is_shard(path.name) for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return (folder / LATEST).exists() or any(shards)


def _in_signal_handler() -> bool:
    handlers: set[Any] = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            handlers.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code not in handlers:
        frame = frame.f_back
    return frame is not None


os.register_at_fork(after_in_child=lambda: _guard._close_pipe(keep=1) if _guard else None)
