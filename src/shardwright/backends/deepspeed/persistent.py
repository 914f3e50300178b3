"""The small parameters that ZeRO-3 keeps whole on every rank.

DeepSpeed drops them for a save, and gathers each again with a collective of its own. Here they are only put aside.
Afterwards the ranks compare checksums, and gather them if that would give anything else.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from shardwright.backends.deepspeed.engine import masters_of, own_layout_only, own_piece, split_by, without_autocast
from shardwright.checksums import crc32
from shardwright.distributed.wrapping import wrapped

_MOST = 16 << 20  # elements. More take longer to compare than to gather.


def can_keep(engine: Any) -> bool:
    """The same on every rank. MiCS cuts a parameter among a group of its own, which it has in `comm`."""
    zero = engine.optimizer
    return (
        bool(engine.zero_optimization_partition_weights() and masters_of(zero))
        and not (own_layout_only(engine) or split_by(engine))
        and sum(each.ds_numel for each in zero.persistent_parameters) <= _MOST
        and not any(hasattr(each, "comm") for each in zero.persistent_parameters)
    )


@contextlib.contextmanager
def kept(engine: Any) -> Iterator[None]:
    """Stand in for the two ends of DeepSpeed's save. Unless it fails, `refresh` must follow."""
    zero = engine.optimizer
    with contextlib.ExitStack() as stack:

        def prologue(inner: Any) -> None:
            stack.enter_context(_aside(zero))
            if not _all_dropped(engine):
                inner()

        with (
            wrapped(zero, "checkpoint_event_prologue", prologue),
            wrapped(zero, "checkpoint_event_epilogue", lambda _: stack.close()),
        ):
            yield


def checksum(engine: Any) -> int | None:
    """That of this rank's copies. None unless all are gathered, and hold what its own stripes do."""
    parameters = engine.optimizer.persistent_parameters
    if not all(map(_is_plain_copy, parameters)):
        return None
    if not parameters:
        return 0
    copies, own, stripes = [], [], []
    for parameter in parameters:
        start, numel = own_piece(parameter)
        copies.append(parameter.detach().view(-1))
        own.append(copies[-1].narrow(0, start, numel))
        stripes.append(parameter.ds_tensor.detach().narrow(0, 0, numel).to(parameter.device))
    with without_autocast(engine):
        whole, mine, wanted = (torch.cat(each).view(torch.uint8) for each in (copies, own, stripes))
    return crc32(whole.cpu().numpy().data) if torch.equal(mine, wanted) else None


def agree(checksums: list[int | None]) -> bool:
    """Whether the ranks' copies are what a gather would give."""
    return checksums[0] is not None and len(set(checksums)) == 1


def refresh(engine: Any, *, agreed: bool) -> None:
    """End the save as DeepSpeed does. That is collective unless the ranks have `agreed`."""
    if not agreed:
        engine.optimizer.checkpoint_event_prologue()
    engine.optimizer.checkpoint_event_epilogue()


def _is_plain_copy(parameter: Any) -> bool:
    return bool(
        parameter.ds_status is ZeroParamStatus.AVAILABLE
        and parameter.shape == parameter.ds_shape
        and parameter.is_contiguous()
        and parameter.dtype == parameter.ds_tensor.dtype
        and parameter.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def _all_dropped(engine: Any) -> bool:
    """Whether no parameter is gathered, on its way or in use."""
    return all(
        parameter.ds_status is ZeroParamStatus.NOT_AVAILABLE and not parameter.ds_active_sub_modules
        for parameter in engine.param_names
    )


@contextlib.contextmanager
def _aside(zero: Any) -> Iterator[None]:
    """Leave placeholders for a while. One that a hook has gathered meanwhile stays as the hook left it."""
    gathered = [each for each in zero.persistent_parameters if each.ds_status is ZeroParamStatus.AVAILABLE]
    copies = [(each, each.data, each.data.new_empty(0)) for each in gathered]
    for parameter, _, placeholder in copies:
        parameter.data, parameter.ds_status = placeholder, ZeroParamStatus.NOT_AVAILABLE
    try:
        yield
    finally:
        for parameter, copy, placeholder in copies:
            if parameter.untyped_storage()._cdata == placeholder.untyped_storage()._cdata:
                parameter.data, parameter.ds_status = copy, ZeroParamStatus.AVAILABLE
