"""Whether a save's working weights are other than its masters, rounded, as after an average was copied in."""

from __future__ import annotations

from shardwright.checkpoint.state import CheckpointState, Weights
from shardwright.transfer.samples import not_rounded

#: The manifest's topic for the result of a reshard that lacks such weights.
LOST_COPY = "ambiguous"


def copied_in(weights: Weights) -> list[str]:
    """The parameters for which the files show it."""
    working, tensors = weights.working, weights.tensors
    return not_rounded({name: (tensors[name], each) for name, each in working.items() if name in tensors})


def without_copy(state: CheckpointState) -> list[str]:
    """The trained parameters whose working weights the files lack."""
    masters = state.optimizer.masters if state.partitioning.stage else {}  # without ZeRO, weights are trained in place
    return [name for name in masters if state.weights.tied.get(name, name) not in state.weights.working]
