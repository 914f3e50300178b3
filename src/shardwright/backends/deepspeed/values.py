"""Whether a live engine's weights are still numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwright.backends.deepspeed.engine import (
    MasterPiece,
    master_pieces,
    masters_of,
    own_layout_only,
    own_piece,
    split_by,
    without_autocast,
)
from shardwright.backends.deepspeed.facts import is_partitioned


def weights_are_finite(engine: Any) -> bool:
    """For this rank's part of the trained parameters. It reads them once, and waits for each device once."""
    extremes: dict[Any, list[Any]] = defaultdict(list)
    replicated = not (own_layout_only(engine) or split_by(engine))
    for parameter in engine.module.parameters():
        if parameter.requires_grad and (part := _own_part(parameter, replicated)).numel() and part.is_floating_point():
            extremes[part.device, part.dtype] += torch.aminmax(part)
    with without_autocast(engine):
        return all(bool(torch.stack(found).isfinite().all()) for found in extremes.values())


def _own_part(parameter: Any, replicated: bool) -> Any:
    """Without the padding, which may hold anything."""
    if not is_partitioned(parameter):
        whole, share = parameter.detach(), replicated and parameter.is_contiguous()
        each = -(-whole.numel() // dist.get_world_size())
        return whole.view(-1)[dist.get_rank() * each :][:each] if share else whole
    return parameter.ds_tensor.detach()[: own_piece(parameter)[1]]


class MasterCheck(NamedTuple):
    """The same question, put later and by another thread to ZeRO-3's masters, which are the only weights that it saves.

    That is for weights in host memory, which take about as long to read as the rest of a save's call.

    Attributes:
        pieces: Each with the type that its parameter is trained in.
    """

    pieces: list[tuple[MasterPiece, Any]]

    @classmethod
    def among(cls, engine: Any, unchanging: Iterable[Any]) -> MasterCheck | None:
        """None unless all the masters are among the tensors that will stay as they are."""
        masters, kept = masters_of(engine.optimizer), set(map(id, unchanging))
        if not engine.zero_optimization_partition_weights() or not masters:
            return None
        if any(id(master) not in kept or master.device.type != "cpu" for master in masters):
            return None
        pieces = list(master_pieces(engine.optimizer))
        stripes = [piece.parameter.ds_tensor for piece in pieces]
        if not all(stripe.is_cpu and stripe.numel() for stripe in stripes):
            return None
        return cls([(piece, piece.parameter.dtype) for piece in pieces if piece.numel])

    def run(self) -> bool:
        extremes = (torch.stack(torch.aminmax(piece.values())).to(dtype) for piece, dtype in self.pieces)
        return all(bool(pair.isfinite().all()) for pair in extremes)
