"""Whether a live engine's weights are still numbers."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from shardwright.backends.deepspeed.engine import own_layout_only, split_by
from shardwright.backends.deepspeed.facts import is_partitioned


def weights_are_finite(engine: Any) -> bool:
    """For this rank's part of the trained parameters. It reads them once, and waits for each device once."""
    extremes: dict[Any, list[Any]] = defaultdict(list)
    replicated = not (own_layout_only(engine) or split_by(engine))
    for parameter in engine.module.parameters():
        if parameter.requires_grad and (part := _own_part(parameter, replicated)).numel() and part.is_floating_point():
            extremes[part.device, part.dtype] += torch.aminmax(part)
    return all(bool(torch.stack(found).isfinite().all()) for found in extremes.values())


def _own_part(parameter: Any, replicated: bool) -> Any:
    """Without the padding, which may hold anything."""
    if not is_partitioned(parameter):
        whole, share = parameter.detach(), replicated and parameter.is_contiguous()
        each = -(-whole.numel() // dist.get_world_size())
        return whole.view(-1)[dist.get_rank() * each :][:each] if share else whole
    piece = parameter.ds_tensor.detach()
    start = dist.get_rank(getattr(parameter, "ds_process_group", None)) * piece.numel()
    return piece[: max(parameter.ds_numel - start, 0)]
