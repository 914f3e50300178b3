"""One `torch.save` of its own state dict from each rank, with DTensors or ShardedTensors in it, as verl writes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import VERL_MODELS, VERL_STEP
from shardwright.checkpoint.format import FileRole, ShardReport, Writing
from shardwright.checkpoint.state import CheckpointState
from shardwright.formats.ranks.files import COMPANIONS, CONFIG, DATA, SHARD
from shardwright.formats.state_dicts.folders import FolderFormat
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class RanksFormat(FolderFormat):
    """The `Format` of verl's `global_step_N`, and of one model's folder in it."""

    name = "per-rank FSDP"
    writing = Writing(sized=True, recuts=True)

    def detect(self, names: Iterable[str]) -> bool:
        return any((role := self.role_of(name)) and role.shard for name in names)

    def role_of(self, name: str) -> FileRole | None:
        top, _, rest = name.partition("/")
        inner = rest if top in VERL_MODELS else name
        if match := SHARD.fullmatch(inner):
            return FileRole(True, match["kind"] == "optim", int(match["rank"]))
        folder, _, file = inner.partition("/")
        companion = folder == COMPANIONS and (not file or conventions.is_model_file(file))
        return FileRole(False) if companion or inner in ("", CONFIG, DATA, "lora_train_meta.json") else None

    def recorded_step(self, folder: StoragePath) -> int | None:
        match = VERL_STEP.fullmatch((folder.parent if folder.name in VERL_MODELS else folder).name)
        return int(match[1]) if match else None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        from shardwright.formats.ranks.loading import load

        return load(folder, self.recorded_step(folder), report, thorough)

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.ranks.writer import plan_ranks

        return plan_ranks(source, request)
