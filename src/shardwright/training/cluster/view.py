"""A scratch folder that looks to a framework as the save would on a shared disk. The save itself is never changed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardwright.storage.sinks import FileSink, writing
from shardwright.tensors import Source
from shardwright.training.cluster.pool import Pool
from shardwright.transfer.executor import Move, run
from shardwright.transfer.sources import Raw, Stored


class View:
    def __init__(self, pool: Pool, path: Path) -> None:
        self._pool, self.path = pool, path

    def add(self, name: str) -> None:
        """A link to the pool's file if this disk has it, else a copy."""
        if local := self._pool.local_path(name):
            self.link(name, local)
        else:
            self.write(name, Stored.whole(self._pool.place(name)))

    def link(self, name: str, target: Path) -> None:
        with writing(self.path):
            os.symlink(target.absolute(), self._new(name))

    def write(self, name: str, content: Source | bytes) -> None:
        source = Raw(content) if isinstance(content, bytes) else content
        run([Move(source, FileSink(self._new(name), self.path / name))])

    def _new(self, name: str) -> Path:
        with writing(self.path):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name


@contextlib.contextmanager
def scratch_view(pool: Pool) -> Iterator[View]:
    """It has the root's name, in which scripts find the step, and starts with `latest` and an empty tag folder."""
    with tempfile.TemporaryDirectory(prefix="shardwright-", ignore_cleanup_errors=True) as scratch:
        view = View(pool, Path(scratch, pool.root.resolve().name or "run"))
        (view.path / pool.tag).mkdir(parents=True)
        view.write("latest", pool.tag.encode())
        yield view
