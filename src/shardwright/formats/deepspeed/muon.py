"""DeepSpeed's Muon. Its momentum has one value for each element, but is not always stored like the rest.

ZeRO-1 and ZeRO-2 without offload orthogonalize on each rank that owns any element of a matrix. Such a rank keeps all of
that matrix's momentum, so its buffer is those whole matrices end to end. In fp16 the momentum is of gradients that
still have the loss scale, unless the optimizer is offloaded.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.checkpoint.state import OptimizerGroup
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.serialization.inert import Call, dig, is_dict
from shardwright.serialization.pickled_tensors import as_number

MOMENTUM = "momentum_buffer"


def is_muon(settings: Mapping[str, Any]) -> bool:
    """For one group. The optimizer's other groups are Adam's."""
    return bool(settings.get("use_muon"))


def uses_muon(groups: Iterable[OptimizerGroup]) -> bool:
    return any(is_muon(group.settings) for group in groups)


def offloaded(config: Any) -> bool | None:
    """Whether a saved config offloads the optimizer. None if only its path was saved."""
    if not is_dict(config):
        return None
    zero = dig(config, "zero_optimization")
    return dig(zero, "offload_optimizer", "device") in ("cpu", "nvme") or dig(zero, "cpu_offload") is True


def scale_of(scaler: Any) -> float:
    """A pickled loss scaler's present scale."""
    return float(as_number(dig(scaler.state, "cur_scale")) or 1) if isinstance(scaler, Call) else 1.0


def saved_scale(contents: ZeroContents) -> float | None:
    """How many times too large the saved momentum is. None if the files do not show it."""
    scale, offloads = scale_of(contents.optimizer.wrapper.get("loss_scaler")), offloaded(contents.model.config())
    return 1.0 if scale == 1 or offloads else None if offloads is None else scale
