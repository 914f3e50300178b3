"""The one walk through a tree of folders. Its callers say what to enter and what to leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from shardwright.storage.paths import StoragePath

P = TypeVar("P", StoragePath, Path)


def walk(
    entries: Iterable[P], inside: Callable[[P], Iterable[P] | None], prefix: str = "", depth: float = math.inf
) -> Iterator[tuple[str, P]]:
    """The files among `entries` and up to `depth` levels below them, each with `prefix` and its relative path.

    `inside` gives None for what counts as a file, and otherwise the entries to go on with: none, to leave it out.
    """
    for entry in entries:
        below = inside(entry)
        if below is None:
            yield prefix + entry.name, entry
        elif depth:
            yield from walk(below, inside, f"{prefix}{entry.name}/", depth - 1)
