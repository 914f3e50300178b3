"""Holds back what would cost a background save: the process's exit, and the script's work on its folders."""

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

from shardwright import formats
from shardwright.checkpoint.conventions import LATEST
from shardwright.distributed import pending
from shardwright.distributed.job import log
from shardwright.storage.scratch import SCRATCH_MARK

#: Audit events, and which of their arguments is the folder.
_EVENTS = {"shutil.rmtree": 0, "os.rename": 0, "shutil.move": 0, "shutil.copytree": 0, "shutil.make_archive": 2}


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
def guard_folders() -> None:
    """Make the script wait where it deletes an older checkpoint, or moves or copies the pending one.

    Scripts do that right after a save returns. An audit hook sees it however the function was imported.
    """
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (saving := pending.path()) is None:
        return
    given = Path(os.path.realpath(os.fsdecode(arguments[_EVENTS[event]] or ".")))
    if SCRATCH_MARK in str(given) or threading.current_thread().name.startswith("shardwright"):
        return
    saving = Path(os.path.realpath(saving))
    unwritten = saving.is_relative_to(given) or (given.is_relative_to(saving) and not given.exists())
    if unwritten or (event == "shutil.rmtree" and _may_be_checkpoint(given, saving)):
        pending.wait(forget=False)


def _may_be_checkpoint(folder: Path, saving: Path) -> bool:
    if folder.is_relative_to(saving) or folder.parent == saving.parent:
        return True
    # A script may keep a folder for each save, around the tag folder, so cousins count if they hold a save.
    return folder.is_relative_to(saving.parent.parent) and ((folder / LATEST).exists() or _holds_shards(folder))


def _holds_shards(folder: Path) -> bool:
    return any(formats.is_shard(path.name) for pattern in ("*", "*/*") for path in folder.glob(pattern))
