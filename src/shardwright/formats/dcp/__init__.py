"""PyTorch Distributed Checkpoint (DCP): a `.metadata` file, and `torch.save` archives end to end in `.distcp` files.

Lightning, torchtitan and Megatron each save one such folder, with a few files of their own in it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from shardwright.checkpoint.conventions import LIGHTNING_META, is_checkpoint_folder
from shardwright.checkpoint.format import FileRole, ShardReport, WritePlan, WriteRequest
from shardwright.checkpoint.state import CheckpointState
from shardwright.formats.dcp.metadata import DATA_FILE, DATA_SUFFIX, METADATA, RANK_METADATA
from shardwright.formats.dcp.reader import DcpFolder
from shardwright.formats.dcp.unlisted import SHARD, read_unlisted
from shardwright.formats.state_dicts.contents import Parts, interpret, sort_parts
from shardwright.formats.state_dicts.folders import FolderFormat, going_on, note_weights_only
from shardwright.formats.state_dicts.trees import open_file
from shardwright.serialization.inert import as_dict
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor

_MEGATRON_STATE, _MEGATRON_BACKEND = "common.pt", "metadata.json"
_BESIDE = (LIGHTNING_META, _MEGATRON_STATE, _MEGATRON_BACKEND, "integrity.json", f"{METADATA}.tmp")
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
        names = [entry.name for entry in folder.iterdir()]
        if any(map(SHARD.fullmatch, names)) and not any(name.endswith(DATA_SUFFIX) for name in names):
            (tree, ranks), file, sharded = read_unlisted(folder, report), folder, set[Tensor]()
        else:
            opened = DcpFolder(folder, report, thorough)
            tree, ranks, file, sharded = opened.tree, opened.ranks or 0, opened.file, opened.sharded
        with interpreting(file):
            parts = sort_parts(tree, folder)
            parts.step, parts.world_size, parts.sharded = self.recorded_step(folder), ranks or None, sharded
            lightnings = "optimizer_0" in tree and ("state_dict" in tree or folder.name.endswith(".ckpt"))
            if LIGHTNING_META in names or lightnings:
                _add_file(parts, folder / LIGHTNING_META, report, thorough)
            elif _MEGATRON_STATE in names:
                _add_file(parts, folder / _MEGATRON_STATE, report, thorough)
            note_weights_only(parts, folder, report)
            state = interpret(parts, folder, file)
        if _MEGATRON_BACKEND in names and (_MEGATRON_STATE in names or any("/shard_" in str(key) for key in tree)):
            state.weights.foreign = "Megatron"
        if is_checkpoint_folder(folder.parent.name):  # the model's part of a framework's folder
            state.companions.extend([folder.parent, folder.parent.parent])
        return state

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.dcp.writer import plan_dcp  # a command that only reads starts sooner

        return plan_dcp(source, request)


def _add_file(parts: Parts, file: StoragePath, report: ShardReport, thorough: bool) -> None:
    """The rest of the state dict, which the first rank saves by itself."""
    with going_on(parts, report), interpreting(file):
        parts.rest |= as_dict(open_file(file, report, thorough).value)
