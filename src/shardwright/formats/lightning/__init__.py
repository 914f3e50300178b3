"""A Lightning checkpoint that is one file: FSDP's full state dict, or DDP's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardwright.checkpoint.format import FileRole, ShardReport
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import UnsupportedError
from shardwright.formats.state_dicts.folders import FolderFormat
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class LightningFileFormat(FolderFormat):
    """Its "folder" is the file, as `storage.single.as_folder` shows it."""

    name = "Lightning"

    def detect(self, names: Iterable[str]) -> bool:
        return False  # a folder that holds such files is a run

    def role_of(self, name: str) -> FileRole | None:
        return FileRole(True) if name.endswith(".ckpt") else None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        from shardwright.formats.lightning.loading import load

        return load(folder, report, thorough)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        raise UnsupportedError("cannot be written as one Lightning file", file=source.folder)
