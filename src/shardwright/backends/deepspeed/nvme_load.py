"""What DeepSpeed's own loader leaves out when the optimizer is offloaded to NVMe.

It copies the swap files back, and never opens the rank's optimizer file. So a group that is too small to be swapped
keeps its new random weights. Step counts and rates start again. And the first step makes new moments, which replace the
copied ones.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwright.distributed.wrapping import require
from shardwright.formats.deepspeed.optimizer_files import ZERO3_MASTERS


def restore_optimizer(engine: Any, root: str, tag: str, *, with_state: bool) -> None:
    """Call it on every rank after the engine's own load. Without `with_state`, only the masters are restored."""
    zero = engine.optimizer
    steps = ("_prepare_sub_group", "_reassign_or_swap_out_partitioned_parameters", "_release_sub_group")
    require(zero, "deepspeed", *steps, "checkpoint_event_prologue", "checkpoint_event_epilogue")
    saved = engine._get_all_zero_checkpoints(root, tag)[dist.get_rank(zero.dp_process_group)]
    inner, folder = saved["optimizer_state_dict"], Path(zero.optimizer_swapper.swap_folder)

    def whole(value: Any, numel: int) -> Any:
        """A swapped tensor is saved empty, under the name of its file."""
        if not torch.is_tensor(value) or value.numel() or not numel:
            return value
        return torch.from_numpy(np.fromfile(folder / f"{value.ds_id}.tensor.swp", np.float32, numel))

    zero.checkpoint_event_prologue()
    timers: set[str] = set()
    for index, master in enumerate(zero.fp32_partitioned_groups_flat):
        zero._prepare_sub_group(index, timers)
        if with_state or saved[ZERO3_MASTERS][index].numel():
            master.data.copy_(whole(saved[ZERO3_MASTERS][index], master.numel()))
        for key, value in inner["state"].get(index, {}).items() if with_state else ():
            value, state = whole(value, master.numel()), zero.optimizer.state[master]
            if torch.is_tensor(value) and value.ndim and key in state:  # the swapper knows that tensor
                state[key].copy_(value)
            else:
                state[key] = value
        zero._reassign_or_swap_out_partitioned_parameters(index)
        zero._release_sub_group(index, timers)
    if with_state:
        for group, settings in zip(zero.optimizer.param_groups, inner["param_groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        zero.loss_scaler, zero.overflow = saved["loss_scaler"], saved["overflow"]
    zero.checkpoint_event_epilogue()
