"""The checkpoint folders of Trainer and Accelerate without DeepSpeed: FSDP's sharded and full ones, and DDP's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.format import FileRole, ShardReport, Writing
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import ShardwrightError
from shardwright.formats.dcp import DcpFormat
from shardwright.formats.fsdp.files import MODEL, OPTIMIZER, PART
from shardwright.formats.state_dicts.folders import FolderFormat
from shardwright.serialization.weights import is_weights_file
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class FsdpFormat(FolderFormat):
    """The `Format` of a folder that `Trainer` or `Accelerator.save_state` wrote."""

    name = "FSDP"
    writing = Writing(sized=True, continues=True)

    def detect(self, names: Iterable[str]) -> bool:
        names = list(names)
        parts = [match for name in names if (match := PART.fullmatch(name))]
        if any(match["kind"] == MODEL for match in parts):
            return True
        return any(match["file"] for match in parts) and any(map(conventions.is_loaded, names))

    def role_of(self, name: str) -> FileRole | None:
        top, _, rest = name.partition("/")
        if not (match := PART.fullmatch(top)):
            return FileRole(True) if is_weights_file(name) else None
        rank = int(match["rank"]) if match["rank"] else None
        role = DcpFormat().role_of(rest) if rest else FileRole(bool(match["file"]), rank=rank)
        return role._replace(optimizer=match["kind"] == OPTIMIZER) if role else None

    def recorded_step(self, folder: StoragePath) -> int | None:
        with contextlib.suppress(ShardwrightError):
            step = read_trainer_state(folder / TRAINER_STATE).get("global_step")
            return step if type(step) is int else None
        return None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        from shardwright.formats.fsdp.loading import load

        return load(folder, self.recorded_step(folder), report, thorough)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.fsdp.writer import plan_fsdp

        return plan_fsdp(source, request)

    def read(self, folder: StoragePath) -> CheckpointState:
        """What is written for Lightning is a DCP folder itself."""
        return DcpFormat().read(folder) if (folder / conventions.LIGHTNING_META).is_file() else super().read(folder)
