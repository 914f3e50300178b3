"""The small parameters that ZeRO-3 keeps whole on every rank.

DeepSpeed drops them for a save, and gathers each again with a collective of its own. Where that would give what the
ranks have already, they are only put aside, and the save makes no collective call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from shardwright.backends.deepspeed.engine import masters_of, own_layout_only, own_piece, split_by
from shardwright.checksums import crc32

_MOST = 16 << 20  # elements. More take longer to compare than to gather.


def checksum(engine: Any) -> int | None:
    """That of this rank's copies. None unless all are gathered, and hold what its own stripes do.

    If every rank has the same, the copies are what a gather would give.
    """
    zero = engine.optimizer
    if (
        not (engine.zero_optimization_partition_weights() and masters_of(zero))
        or own_layout_only(engine)
        or split_by(engine)
    ):
        return None
    parameters = zero.persistent_parameters
    if sum(parameter.ds_numel for parameter in parameters) > _MOST or not all(map(_is_plain_copy, parameters)):
        return None
    if not parameters:
        return 0
    copies, own, stripes = [], [], []
    for parameter in parameters:
        start, numel = own_piece(parameter)
        copies.append(parameter.detach().view(-1))
        own.append(copies[-1].narrow(0, start, numel))
        stripes.append(parameter.ds_tensor.detach().narrow(0, 0, numel).to(parameter.device))
    whole, mine, wanted = (torch.cat(each).view(torch.uint8) for each in (copies, own, stripes))
    return crc32(whole.cpu().numpy().data) if torch.equal(mine, wanted) else None


def _is_plain_copy(parameter: Any) -> bool:
    """MiCS cuts a parameter among a group of its own, which it keeps in `comm`."""
    return bool(
        parameter.ds_status is ZeroParamStatus.AVAILABLE
        and not hasattr(parameter, "comm")
        and parameter.shape == parameter.ds_shape
        and parameter.is_contiguous()
        and parameter.dtype == parameter.ds_tensor.dtype
        and parameter.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def all_dropped(engine: Any) -> bool:
    """Whether no parameter is gathered, on its way or in use."""
    return all(
        parameter.ds_status is ZeroParamStatus.NOT_AVAILABLE and not parameter.ds_active_sub_modules
        for parameter in engine.param_names
    )


@contextlib.contextmanager
def aside(zero: Any) -> Iterator[None]:
    """Leave placeholders for a while. One that a hook gathers meanwhile may change, so its copy does not come back."""
    kept = [(each, each.data, each.data.new_empty(0)) for each in zero.persistent_parameters]
    for parameter, _, placeholder in kept:
        parameter.data, parameter.ds_status = placeholder, ZeroParamStatus.NOT_AVAILABLE
    try:
        yield
    finally:
        for parameter, copy, placeholder in kept:
            if parameter.untyped_storage()._cdata == placeholder.untyped_storage()._cdata:
                parameter.data, parameter.ds_status = copy, ZeroParamStatus.AVAILABLE
