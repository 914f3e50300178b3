"""The loss scaler, which DeepSpeed pickles whole and which replaces the job's own on loading."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardwright.containers.inert import Call, Global

_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC = Global(_MODULE, "DynamicLossScaler")
#: What later releases read, and earlier ones did not save.
_ADDED = {"dynamic": True, "raise_error_at_min_scale": True, "dtype": Global("torch", "float16")}


def static_scaler(scale: float = 1.0) -> Call:
    return Call(Global(_MODULE, "LossScaler"), new=True, state={"cur_scale": scale, "dynamic": False})


def dynamic_scaler(scale: float, window: int, least: float, hysteresis: int, consecutive: bool) -> Call:
    """As DeepSpeed makes one before the first step."""
    state = {"cur_scale": scale, "cur_iter": 0, "last_overflow_iter": -1, "scale_factor": 2.0, "scale_window": window}
    state |= {"min_scale": least, "delayed_shift": hysteresis, "cur_hysteresis": hysteresis}
    return Call(_DYNAMIC, new=True, state={**state, "consecutive_hysteresis": consecutive, **_ADDED})


def carried(saved: Any) -> Call | None:
    """A saved scaler in a form that its own release and every later one can step."""
    if not isinstance(saved, Call) or not isinstance(saved.state, dict):
        return None
    return replace(saved, state=(_ADDED if is_dynamic(saved) else {"dynamic": False}) | saved.state)


def is_dynamic(scaler: Call) -> bool:
    return bool(scaler.state.get("dynamic", scaler.target == _DYNAMIC))
