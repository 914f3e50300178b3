"""The state in a Lightning checkpoint that is one file."""

from __future__ import annotations

from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import UnsupportedError
from shardwright.formats.state_dicts.contents import Parts, interpret
from shardwright.formats.state_dicts.folders import note_weights_only
from shardwright.formats.state_dicts.trees import open_file, tree_of
from shardwright.serialization.inert import as_dict
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath

#: A key that `prune --thin` adds: the type to which it rounded the weights.
ROUNDED = "weights_rounded_to"


def load(folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
    (file,) = folder.iterdir()
    with interpreting(file):
        rest = dict(as_dict(open_file(file, report, thorough).value))
        if "state_dict" not in rest:
            advice = "Name a checkpoint that Lightning's Trainer saved."
            raise UnsupportedError('has no "state_dict"', file=file, advice=advice)
        optimizers = [tree_of(each, file) for each in rest.pop("optimizer_states", None) or ()]
        parts = Parts(tree_of(rest.pop("state_dict"), file), optimizers, rest, bool(optimizers))
        note_weights_only(parts, folder, report)
        state = interpret(parts, folder, file)
        state.weights.rounded_to = dtype if isinstance(dtype := rest.get(ROUNDED), str) else None
        return state
