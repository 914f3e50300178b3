"""A scratch folder that looks to a framework as the save would on a shared disk. The save itself is never changed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardwright.checkpoint.conventions import LATEST
from shardwright.cluster.union import DistributedSave
from shardwright.storage.sinks import FileSink, writing
from shardwright.tensors import Source
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Raw, Stored


class ScratchFolder:
    def __init__(self, union: DistributedSave, path: Path) -> None:
        self._union, self.path = union, path

    def add(self, name: str) -> None:
        """A link to the save's file if this disk has it, else a copy."""
        if local := self._union.local_path(name):
            self.link(name, local)
        else:
            self.write(name, Stored.whole(self._union.path(name)))

    def link(self, name: str, target: Path) -> None:
        with writing(self.path):
            os.symlink(target.absolute(), self._new(name))

    def write(self, name: str, content: Source | bytes) -> None:
        source = Raw(content) if isinstance(content, bytes) else content
        run([CopyItem(source, FileSink(self._new(name), self.path / name))])

    def _new(self, name: str) -> Path:
        with writing(self.path):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name


@contextlib.contextmanager
def scratch_view(union: DistributedSave) -> Iterator[ScratchFolder]:
    """It has the root's name, in which scripts find the step, and starts with `latest` and an empty tag folder."""
    with tempfile.TemporaryDirectory(prefix="shardwright-", ignore_cleanup_errors=True) as scratch:
        view = ScratchFolder(union, Path(scratch, union.root.resolve().name or "run"))
        (view.path / union.tag).mkdir(parents=True)
        view.write(LATEST, union.tag.encode())
        yield view
