"""What a save or load is doing right now, for progress lines and heartbeats."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class Phase:
    """One stretch of work. `text` reads like "writing run/checkpoint-4"; `done` and `total` count bytes."""

    text: str
    background: bool = False
    loading: bool = False
    done: int = 0
    total: int = 0
    started: float = field(default_factory=time.monotonic)

    def progress(self, done: int, total: int) -> None:
        self.done, self.total = done, total


_open: list[Phase] = []


@contextlib.contextmanager
def phase(text: str, *, background: bool = False, loading: bool = False) -> Iterator[Phase]:
    """Announce what this thread does until the block ends. `background` means that training goes on meanwhile."""
    entry = Phase(text, background, loading)
    _open.append(entry)
    try:
        yield entry
    finally:
        _open.remove(entry)


def current() -> list[Phase]:
    """The open phases of all threads, oldest first."""
    return list(_open)
