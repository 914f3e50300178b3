"""The plan for a PyTorch Distributed Checkpoint, in the form that `get_state_dict` gives."""

from __future__ import annotations

import struct
from typing import Any

from shardwright.checkpoint.names import own_names
from shardwright.containers.torch_reader import interpreting
from shardwright.layouts.contents import Contents, Group
from shardwright.layouts.writing.dcp import DcpFiles
from shardwright.layouts.writing.state import refuse_other_optimizers
from shardwright.operations.reshard.plan import Plan
from shardwright.operations.reshard.proof import prove_dcp
from shardwright.runs.batches import advise, consequences, saved_batch
from shardwright.runs.resume_files import trainer_micro_batch
from shardwright.runs.saves import Save
from shardwright.tensors import FP32, Tensor
from shardwright.text import some
from shardwright.transfer.sources import Raw

#: `dcp.load` fails on a setting that the job has and the files lack. DeepSpeed's Adam and older torch lack these.
#: torch's AdamW sets `decoupled_weight_decay` again as it loads.
_ADAM = dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable", "decoupled_weight_decay"), False)
_ADAM_CHOICES = dict.fromkeys(("foreach", "fused"))


def plan_dcp(save: Save, contents: Contents, shown: object, world_size: int | None) -> Plan:
    """`world_size` serves only to advise on the batch: the files suit any."""
    refuse_other_optimizers(contents, save.folder)
    model, weights, trained, names = contents.model, contents.weights, contents.trained, own_names(contents)
    with interpreting(model.place):
        state = {
            "model": {names[name]: value for name, value in (weights.tensors | weights.extras).items()},
            "optimizer": {
                "state": {
                    names[name]: scalars | trained.state.get(name, {})
                    for group in trained.groups
                    for scalars in [_scalars(group)]
                    for name in group.shapes
                },
                "param_groups": [
                    _settings(group) | {"params": [names[name] for name in weights.tensors if name in group.shapes]}
                    for group in trained.groups
                ],
            },
            "step": model.step,
        }
        if model.state.get("lr_scheduler") is not None:
            state["lr_scheduler"] = model.state["lr_scheduler"]
        files = DcpFiles(state)
        batch = saved_batch(model, trainer_micro_batch(save.root))
    new_batch = advise(batch, world_size) if batch and world_size else None
    notes = list(trained.notes)
    if batch and new_batch and (change := consequences(batch, new_batch)):
        notes.append(change)
    if weights.frozen_saved is False or weights.missing:
        notes.append("The source lacks its frozen weights. Leave them out of the state dict that you load into.")
    if any(not group.settings.keys() - {"step"} for group in trained.groups):
        notes.append("This is an elastic save, with no optimizer settings. Load only the optimizer's `state`.")
    if model.client_state:
        notes.append(f"The client's own state stays behind: {some(model.client_state)}.")
    keep = ["the same optimizer groups, in the same order", "fp32 parameters, with a MixedPrecisionPolicy for 16 bits"]
    return Plan(files.files(), lambda folder: prove_dcp(folder, shown, files), notes, None, keep, batch, new_batch)


def _scalars(group: Group) -> dict[str, Any]:
    """torch keeps `step` as a tensor for each parameter, where DeepSpeed's optimizers keep a number."""
    scalars = {key: value for key, value in group.scalars.items() if value is not None}
    if (step := group.step) is not None:
        scalars["step"] = Tensor(FP32, (), Raw(struct.pack("<f", step)))
    return scalars


def _settings(group: Group) -> dict[str, Any]:
    settings = {key: value for key, value in group.settings.items() if key != "step"}
    return _ADAM | _ADAM_CHOICES | settings if "betas" in settings else settings
