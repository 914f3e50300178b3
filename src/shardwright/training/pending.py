"""The one save that this process may have in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.training.job import log


@dataclass
class _Task:
    path: Path
    done: threading.Event = field(default_factory=threading.Event)  # Thread.join is not safe to interrupt
    thread: threading.Thread | None = None
    error: BaseException | None = None


_task: _Task | None = None


def start(path: Path, work: Callable[[], None]) -> None:
    """Finish the save of `path` in a thread. A failure is logged at once, and raised by the next `wait`."""
    global _task
    wait()
    task = _Task(path)

    def run() -> None:
        try:
            work()
        except BaseException as error:
            task.error = error
            log.error("The background save of %s failed: %s", path, error)
        finally:
            task.done.set()

    task.thread = threading.Thread(target=run, name="shardwright-save")
    task.thread.start()
    _task = task


def path() -> Path | None:
    """Where a save is being written, or has failed without anyone being told."""
    task = _task
    return task.path if task and (task.error or not task.done.is_set()) else None


def wait(*, forget: bool = True) -> None:
    """Wait for the background save and raise its error. Unless `forget`, the next call raises it again."""
    global _task
    task = _task
    if task is None or task.thread is threading.current_thread():
        return
    task.done.wait()
    if forget:
        _task = None
    if task.error:
        raise task.error
