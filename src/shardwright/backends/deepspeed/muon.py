"""How a running engine keeps Muon's momentum. `formats/deepspeed/muon.py` describes the forms."""

from __future__ import annotations

from typing import Any

from shardwright.backends.deepspeed.facts import is_stage_1_or_2
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon


def runs_muon(engine: Any) -> bool:
    return any(map(is_muon, getattr(engine.basic_optimizer, "param_groups", ())))


def offloads(engine: Any) -> bool:
    return bool(
        getattr(engine.optimizer, "cpu_offload", False) or getattr(engine.optimizer, "offload_optimizer", False)
    )


def keeps_whole_matrices(engine: Any) -> bool:
    return is_stage_1_or_2(engine.optimizer) and not offloads(engine)


def momentum_scale(engine: Any, saved: float | None) -> float:
    """How many times too large the job keeps its momentum. `saved` is the dynamic loss scale that it takes over."""
    zero = engine.optimizer
    if offloads(engine) or not engine.fp16_enabled():
        return 1.0
    return saved if saved and zero.dynamic_loss_scale else float(zero.loss_scale)


def relink_momentum(engine: Any) -> None:
    """With `save_muon_momentum_buffer_in_memory`, ZeRO-3 steps from buffers of its own, which a load leaves alone."""
    zero = engine.optimizer
    for index, buffer in getattr(zero, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
        state = zero.optimizer.state[zero.fp32_partitioned_groups_flat[index]]
        if MOMENTUM in state and state[MOMENTUM].shape == buffer.shape:
            state[MOMENTUM] = buffer.copy_(state[MOMENTUM])
