"""Holds back the two things that would cost a background save: the process's exit, and deleting an older checkpoint."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwright.storage.commit import SCRATCH_MARK
from shardwright.training import pending
from shardwright.training.job import log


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


@functools.cache
def guard_deletions() -> None:
    """Make `shutil.rmtree` wait if it is given the pending checkpoint, a folder beside it or one above it.

    Scripts rotate their own checkpoints right after a save returns. An audit hook sees that however it was imported.
    """
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "shutil.rmtree" or (saving := pending.path()) is None:
        return
    doomed = Path(os.path.realpath(os.fsdecode(arguments[0])))
    if SCRATCH_MARK in str(doomed) or threading.current_thread().name.startswith("shardwright"):
        return
    saving = Path(os.path.realpath(saving))
    # A script may keep a folder for each save, around the tag folder, so cousins count if they hold a save.
    cousin = doomed.is_relative_to(saving.parent.parent) and ((doomed / "latest").exists() or _holds_shards(doomed))
    if saving.is_relative_to(doomed) or doomed.is_relative_to(saving) or doomed.parent == saving.parent or cousin:
        pending.wait(forget=False)


def _holds_shards(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*_states.pt", "*/*_states.pt"))
