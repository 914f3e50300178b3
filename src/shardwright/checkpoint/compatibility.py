"""Whether a save's optimizer state can be cut for another layout. `reshard` and a resume both ask here."""

from __future__ import annotations

from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import UnsupportedError

_SPLIT_MODELS = {
    "experts": "a mixture of experts (MoE) with expert parallelism",
    "pipeline": "a pipeline-parallel model",
}
#: Settings that give away an optimizer which scales each update by norms of the tensor, and so of a rank's partition.
_BY_NORMS = {"beta2_decay": "Adafactor", "clip_threshold": "Adafactor", "max_coeff": "LAMB"}


def require_recuttable(state: CheckpointState, *, same_cut: bool = False, native: bool = False) -> None:
    """Raise unless the state means the same however it is cut.

    That takes one value for each element, or one for all ranks. And where ranks hold different parameters, the files
    do not tell the groups of a job that has the whole model. With `same_cut`, each rank keeps its elements, and so
    can keep settings of its own. `native` is for a DeepSpeed job, which can split the model again.
    """
    if not native and (kind := next((kind for kind in state.partitioning.kinds if kind in _SPLIT_MODELS), None)):
        advice = "Reshard it with --to native, or take its weights with `shardwright export`."
        cause = f"holds {_SPLIT_MODELS[kind]}, which cannot be resharded to another format"
        raise UnsupportedError(cause, file=state.folder, advice=advice)
    optimizer = state.optimizer
    name, problem = optimizer.name, optimizer.cut_problem or optimizer.state_problem
    by_norms = [kind for key, kind in _BY_NORMS.items() if any(key in group.settings for group in optimizer.groups)]
    if by_norms or name in _BY_NORMS.values():
        name = by_norms[0] if by_norms else name
        problem = problem or "it scales each update by norms of a rank's whole partition"
    if not problem and name == "Muon" and not native:
        problem = "only DeepSpeed can step it"
    if not problem and optimizer.rank_setting and not same_cut:
        problem = f"its setting {optimizer.rank_setting!r} differs between ranks"
    if not problem and sum(len(group.shapes) for group in optimizer.groups) != len(optimizer.masters):
        problem = "its parameter groups were not saved"
    if problem:
        name = f"{name} " if name else ""
        raise UnsupportedError(
            f"the state of its {name}optimizer cannot be cut by element: {problem}",
            file=state.folder,
            advice="Resume it at the layout that saved it. Or start a new optimizer: take the weights with "
            "`shardwright export`, or pass load_optimizer_states=False.",
            code="optimizer-unsupported",
        )
