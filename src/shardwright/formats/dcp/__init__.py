"""PyTorch Distributed Checkpoint (DCP): a `.metadata` file, and `torch.save` archives end to end in `.distcp` files."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from shardwright.checkpoint.format import Depth, FileRole, ShardReport, WritePlan, WriteRequest
from shardwright.checkpoint.manifest import TAIL
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.checksums import crc32
from shardwright.formats.dcp import reader
from shardwright.formats.dcp.metadata import DATA_SUFFIX, METADATA
from shardwright.storage.paths import StoragePath


class DcpFormat:
    """The `Format` of a DCP folder."""

    name = "DCP"
    tagged = False

    def detect(self, names: Iterable[str]) -> bool:
        return any(name.endswith(DATA_SUFFIX) for name in names)

    def role_of(self, name: str) -> FileRole | None:
        return FileRole(shard=True) if name == METADATA or name.endswith(DATA_SUFFIX) else None

    def list_files(self, folder: StoragePath) -> list[StoragePath]:
        return [entry for entry in folder.iterdir() if self.role_of(entry.name)]

    def identify(self, shard: StoragePath) -> Hashable:
        size = shard.size()
        return size, crc32(shard.read(max(size - TAIL, 0), min(size, TAIL)))

    def read_header(self, folder: StoragePath) -> Header | None:
        return self.validate(folder, Depth.TENSORS, match_by_value=False).header

    def read(self, folder: StoragePath) -> CheckpointState:
        return reader.read_state(folder)

    def validate(self, folder: StoragePath, depth: Depth, *, match_by_value: bool) -> ShardReport:
        return reader.validate(folder)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.dcp.writer import plan_dcp  # a command that only reads starts sooner

        return plan_dcp(source, request)
