"""The state in a DCP folder, with that in the files which Lightning or Megatron put beside it."""

from __future__ import annotations

from shardwright.checkpoint.conventions import LIGHTNING_META, is_checkpoint_folder
from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.state import CheckpointState
from shardwright.formats.dcp.files import DATA_SUFFIX, MEGATRON_BACKEND, MEGATRON_STATE, SHARD
from shardwright.formats.dcp.reader import DcpFolder
from shardwright.formats.dcp.unlisted import read_unlisted
from shardwright.formats.state_dicts.contents import Parts, interpret, sort_parts
from shardwright.formats.state_dicts.folders import going_on, note_weights_only
from shardwright.formats.state_dicts.trees import open_file
from shardwright.serialization.inert import as_dict
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor


def load(folder: StoragePath, step: int | None, report: ShardReport, thorough: bool) -> CheckpointState:
    """`step` is what is known without the shards."""
    names = [entry.name for entry in folder.iterdir()]
    if any(map(SHARD.fullmatch, names)) and not any(name.endswith(DATA_SUFFIX) for name in names):
        (tree, ranks), file, sharded = read_unlisted(folder, report), folder, set[Tensor]()
    else:
        opened = DcpFolder(folder, report, thorough)
        tree, ranks, file, sharded = opened.tree, opened.ranks or 0, opened.file, opened.sharded
    with interpreting(file):
        parts = sort_parts(tree, folder)
        parts.step, parts.world_size, parts.sharded = step, ranks or None, sharded
        lightnings = "optimizer_0" in tree and ("state_dict" in tree or folder.name.endswith(".ckpt"))
        if LIGHTNING_META in names or lightnings:
            _add_file(parts, folder / LIGHTNING_META, report, thorough)
        elif MEGATRON_STATE in names:
            _add_file(parts, folder / MEGATRON_STATE, report, thorough)
        note_weights_only(parts, folder, report)
        state = interpret(parts, folder, file)
    if MEGATRON_BACKEND in names and (MEGATRON_STATE in names or any("/shard_" in str(key) for key in tree)):
        state.weights.foreign = "Megatron"
    if is_checkpoint_folder(folder.parent.name):  # the model's part of a framework's folder
        state.companions.extend([folder.parent, folder.parent.parent])
    return state


def _add_file(parts: Parts, file: StoragePath, report: ShardReport, thorough: bool) -> None:
    """The rest of the state dict, which the first rank saves by itself."""
    with going_on(parts, report), interpreting(file):
        parts.rest |= as_dict(open_file(file, report, thorough).value)
