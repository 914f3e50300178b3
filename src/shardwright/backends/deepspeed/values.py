"""Whether a live engine's weights are still numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwright.backends.deepspeed.engine import masters_of, own_layout_only, split_by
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
    return parameter.ds_tensor.detach()[: _unpadded(parameter)]


def _unpadded(parameter: Any) -> int:
    """The elements of this rank's piece of a ZeRO-3 parameter."""
    size = parameter.ds_tensor.numel()
    start = dist.get_rank(getattr(parameter, "ds_process_group", None)) * size
    return int(min(max(parameter.ds_numel - start, 0), size))


class MasterCheck(NamedTuple):
    """The same question, put later and by another thread to ZeRO-3's masters, which are the only weights that it saves.

    That is for weights in host memory, which take about as long to read as the rest of a save's call.

    Attributes:
        spans: A flat buffer, where a parameter's piece starts and stops in it, and the type that it is trained in.
    """

    spans: list[tuple[Any, int, int, Any]]

    @classmethod
    def among(cls, engine: Any, unchanging: Iterable[Any]) -> MasterCheck | None:
        """None unless all the masters are among the tensors that will stay as they are."""
        masters, kept = masters_of(engine.optimizer), set(map(id, unchanging))
        if not engine.zero_optimization_partition_weights() or not masters:
            return None
        if any(id(master) not in kept or master.device.type != "cpu" for master in masters):
            return None
        spans = []
        for master, parameters in zip(masters, engine.optimizer.fp16_groups, strict=True):
            start = 0
            for parameter in parameters:
                if parameter.ds_tensor.device.type != "cpu" or not parameter.ds_tensor.numel():
                    return None
                if count := _unpadded(parameter):
                    spans.append((master, start, start + count, parameter.dtype))
                start += parameter.ds_tensor.numel()
        return cls(spans)

    def run(self) -> bool:
        extremes = (torch.stack(torch.aminmax(flat.detach()[a:b])).to(dtype) for flat, a, b, dtype in self.spans)
        return all(bool(pair.isfinite().all()) for pair in extremes)
