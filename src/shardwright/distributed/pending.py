"""The one save that this process may have in the background."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path

from shardwright.distributed.job import log
from shardwright.errors import ShardwrightError


class _Task:
    def __init__(self, path: Path, work: Callable[[], None], over: Callable[[], None]) -> None:
        self.path, self.over = path, over
        self.steps = [work]
        self.lock = threading.Lock()
        self.done = threading.Event()  # Thread.join is not safe to interrupt
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="shardwright-save", daemon=False)

    def _run(self) -> None:
        try:
            while True:
                with self.lock:
                    if not self.steps:
                        self.over()
                        self.done.set()
                        return
                    step = self.steps.pop(0)
                step()
        except BaseException as error:
            self.error = error
            origin = error.__cause__ or error
            unforeseen = None if isinstance(origin, ShardwrightError | OSError) else origin
            log.error("The background save of %s failed: %s", self.path, error, exc_info=unforeseen)
            self.done.set()


_task: _Task | None = None


def start(path: Path, work: Callable[[], None], over: Callable[[], None] = lambda: None) -> None:
    """Finish the save of `path` in a thread. A failure is logged at once, and raised by the next `wait`.

    `over` is called once the save has succeeded, or `wait` has raised its error for the last time.
    """
    global _task
    wait()
    _task = _Task(path, work, over)
    try:
        _task.thread.start()
    except RuntimeError:  # no more threads, as while Python exits
        _task = None
        over()
        work()


def then(step: Callable[[], None]) -> None:
    """Run `step` once the background save is durable, or now if there is none. If the save fails, it never runs."""
    if task := _task:
        with task.lock:
            if not task.done.is_set():
                task.steps.append(step)
                return
        if task.error:
            return
    step()


def wait(*, forget: bool = True) -> None:
    """Wait for the background save and raise its error. Unless `forget`, the next call raises it again."""
    global _task
    task = _task
    if task is None or task.thread is threading.current_thread():
        return
    task.done.wait()
    if forget:
        _task = None
        task.over()
    if task.error:
        raise task.error


def _drop() -> None:
    global _task
    _task = None


os.register_at_fork(after_in_child=_drop)  # a data loader's worker has no writer thread to wait for
