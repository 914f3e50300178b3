"""PyTorch Distributed Checkpoint (DCP): a `.metadata` file, and `torch.save` archives end to end in `.distcp` files.

Lightning, torchtitan and Megatron each save one such folder, with a few files of their own in it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardwright.checkpoint.conventions import LIGHTNING_META
from shardwright.checkpoint.format import FileRole, ShardReport
from shardwright.checkpoint.state import CheckpointState
from shardwright.formats.dcp.files import (
    DATA_FILE,
    DATA_SUFFIX,
    MEGATRON_BACKEND,
    MEGATRON_STATE,
    METADATA,
    RANK_METADATA,
    SHARD,
)
from shardwright.formats.state_dicts.folders import FolderFormat
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest

_BESIDE = (LIGHTNING_META, MEGATRON_STATE, MEGATRON_BACKEND, "integrity.json", f"{METADATA}.tmp")
_MEGATRON_STEP = re.compile(r"iter_(\d{1,18})")


class DcpFormat(FolderFormat):
    """The `Format` of a DCP folder."""

    name = "DCP"

    def detect(self, names: Iterable[str]) -> bool:
        return any("/" not in name and (name.endswith(DATA_SUFFIX) or SHARD.fullmatch(name)) for name in names)

    def role_of(self, name: str) -> FileRole | None:
        if own := DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name):
            return FileRole(shard=True, rank=int(own[1]))
        if name == METADATA or self.detect([name]):
            return FileRole(shard=True)
        return FileRole(shard=False) if name in _BESIDE else None

    def recorded_step(self, folder: StoragePath) -> int | None:
        return int(match[1]) if (match := _MEGATRON_STEP.fullmatch(folder.name)) else None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        from shardwright.formats.dcp.loading import load

        return load(folder, self.recorded_step(folder), report, thorough)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.dcp.writer import plan_dcp

        return plan_dcp(source, request)
