"""What every format does alike whose folder is the whole checkpoint."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.findings import finding
from shardwright.checkpoint.format import Depth, FileRole, ShardReport, Writing
from shardwright.checkpoint.manifest import read_tail
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.checksums import crc32
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.storage.paths import StoragePath
from shardwright.text import command

if TYPE_CHECKING:
    from shardwright.formats.state_dicts.contents import Parts


class FolderFormat(ABC):
    """The part of `Format` that follows from `role_of` and `load`."""

    tagged = False
    writing = Writing()

    def tag_for(self, framework: Framework, step: int | None) -> str:
        return ""

    @abstractmethod
    def role_of(self, name: str) -> FileRole | None: ...

    @abstractmethod
    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        """Raise a fault that leaves no weights, and add any other to the report. `thorough` fills in its records."""

    def recorded_step(self, folder: StoragePath) -> int | None:
        """The step, if it can be had without the shards."""
        return None

    def list_files(self, folder: StoragePath, prefix: str = "") -> list[StoragePath]:
        found: list[StoragePath] = []
        for entry in folder.iterdir():
            if role := self.role_of(prefix + entry.name):
                inside = not role.shard and entry.is_dir()
                found += self.list_files(entry, f"{prefix}{entry.name}/") if inside else [entry]
        return found

    def identify(self, shard: StoragePath) -> Hashable:
        return shard.size(), crc32(read_tail(shard))

    def read_header(self, folder: StoragePath) -> Header | None:
        step = self.recorded_step(folder)
        return self.validate(folder, Depth.TENSORS).header if step is None else Header(folder, step)

    def read(self, folder: StoragePath) -> CheckpointState:
        return self.load(folder, ShardReport(), False)

    def validate(self, folder: StoragePath, depth: Depth, *, match_by_value: bool = False) -> ShardReport:
        report = ShardReport()
        try:
            state = report.state = self.load(folder, report, depth == Depth.FILES)
            report.header, report.partitioning = state.header, state.partitioning
            report.processes = state.header.processes or 0
        except ShardwrightError as error:
            report.faults += [error] * (error not in report.faults)
            report.weights_apart = False
            if (step := self.recorded_step(folder)) is not None:
                report.header = Header(folder, step)
        return report


def note_weights_only(parts: Parts, folder: StoragePath, report: ShardReport) -> None:
    if not parts.has_optimizer:
        advice = "Start a new run from its weights, or resume from another checkpoint."
        fix = command("export", folder, "OUT")
        report.doubts.append(finding("save-only-model", folder, "has weights and no optimizer", advice, fix, "weights"))


@contextlib.contextmanager
def going_on(parts: Parts, report: ShardReport) -> Iterator[None]:
    """Damage in the block leaves the weights."""
    try:
        yield
    except DamagedError as error:
        parts.defects.append(error)
        report.faults += [error] * (error not in report.faults)
