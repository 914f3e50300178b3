"""DeepSpeed's checkpoints: ZeRO at any stage, with experts, pipelines and tensor parallelism, and universal ones.

Only this package knows their files. It has one module for each layout, and `reader` picks among them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.format import Depth, FileRole, ShardReport, Writing
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.formats.deepspeed import files
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class DeepSpeedFormat:
    """The `Format` of a DeepSpeed tag folder."""

    name = "DeepSpeed"
    tagged = True
    writing = Writing(sized=True, recuts=True, zero=True, continues=True, manifest=True)

    def tag_for(self, framework: Framework, step: int | None) -> str:
        return framework.tag or f"global_step{step}"

    def detect(self, names: Iterable[str]) -> bool:
        return any(map(files.is_shard_name, names))

    def role_of(self, name: str) -> FileRole | None:
        return files.role_of(name)

    def list_files(self, folder: StoragePath) -> list[StoragePath]:
        return [entry for entry in folder.iterdir() if files.role_of(entry.name)]

    def identify(self, shard: StoragePath) -> Hashable:
        from shardwright.formats.deepspeed import validation

        return validation.identify(shard)

    def read_header(self, folder: StoragePath) -> Header | None:
        from shardwright.formats.deepspeed import header

        model = header.any_model_file(files.TagFolder.scan(folder), tries=2)
        return header.header_of(model) if model else None

    def read(self, folder: StoragePath) -> CheckpointState:
        from shardwright.formats.deepspeed import reader

        return reader.read_state(folder)

    def validate(self, folder: StoragePath, depth: Depth, *, match_by_value: bool) -> ShardReport:
        from shardwright.formats.deepspeed import validation

        return validation.validate(folder, depth, match_by_value)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.deepspeed.writing.plan import plan_zero

        return plan_zero(source, request)
