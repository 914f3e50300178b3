"""The state that DeepSpeed leaves alone from one optimizer step to the next: masters and moments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from shardwright.backends.deepspeed.engine import masters_of
from shardwright.backends.deepspeed.tensors import optimized
from shardwright.distributed.wrapping import wrap


class Resting(NamedTuple):
    """`tensors` change only in a step, unless the script changes them. `views` are DeepSpeed's own of them."""

    tensors: list[Any]
    views: Iterable[Any]


class Sizes(NamedTuple):
    """Roughly the bytes that a rank saves. The `frozen` weights are part of `module`, and a save may leave them out."""

    module: int
    frozen: int
    optimizer: int


def resting(engine: Any) -> Resting:
    """Nothing, where other threads, processes or compiled graphs work on the state between steps."""
    zero, config = engine.optimizer, engine._config.zero_config
    unsettled = (
        getattr(config, "zenflow", None) is not None
        or getattr(zero, "swap_optimizer", False)
        or getattr(engine, "is_deepcompile_enabled", bool)()
    )
    if unsettled or not masters_of(zero):
        return Resting([], [])
    parameters = optimized(engine)
    # Some releases update Muon's momentum in the backward pass.
    muon = any(getattr(parameter, "use_muon", False) for parameter in parameters)
    moments = [value for key, value in _state(zero) if not (muon and key == "momentum_buffer")]
    return Resting([*masters_of(zero), *moments], _fragments(parameters))


def _fragments(parameters: list[Any]) -> Iterator[Any]:
    """Below stage 3, each parameter has a view of its master and of each moment."""
    for mapping in filter(None, (getattr(parameter, "_hp_mapping", None) for parameter in parameters)):
        yield mapping.hp_fragment
        yield from (mapping.optim_fragment or {}).values()


def before_steps(engine: Any, wait: Callable[[], None]) -> None:
    """Call `wait` ahead of whatever steps the resting state. Fused kernels write to it out of torch's sight."""

    def step(inner: Any, *args: Any, **kwargs: Any) -> Any:
        wait()
        return inner(*args, **kwargs)

    if masters_of(engine.optimizer):
        wrap(engine.optimizer, "step", step)
        for optimizer in _inner(engine.optimizer):
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # a wrapper may not have run Optimizer.__init__
                optimizer.register_step_pre_hook(lambda *_: wait())


def after_steps(engine: Any, then: Callable[[], None]) -> None:
    def step(inner: Any, *args: Any, **kwargs: Any) -> None:
        inner(*args, **kwargs)
        then()

    wrap(engine, "_take_model_step", step)


def has_stepped(engine: Any) -> bool:
    """Until it has, the optimizer has made no moments."""
    return bool(engine.global_steps > engine.skipped_steps)


def saved_sizes(engine: Any) -> Sizes:
    zero, partitioned = engine.optimizer, engine.zero_optimization_partition_weights()
    parameters = list(engine.param_names)
    trained = _bytes(each for each in parameters if each.requires_grad and not partitioned)
    frozen = _bytes(each for each in parameters if not each.requires_grad)
    masters = masters_of(zero) or [
        each for inner in _inner(zero) for group in inner.param_groups for each in group["params"]
    ]
    optimizer = _bytes([*masters, *(value for _, value in _state(zero))])
    if engine.save_non_zero_checkpoint:
        return Sizes(trained + frozen + _bytes(engine.module.buffers()), frozen, optimizer)
    return Sizes(0, 0, optimizer if engine.save_zero_checkpoint else 0)


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(getattr(each, "ds_tensor", each).nbytes for each in tensors if each.layout is torch.strided)


def _inner(zero: Any) -> list[Any]:
    """With part of the optimizer offloaded, ZeRO-3 has a second one for the rest."""
    found = getattr(zero, "optimizer", zero), getattr(zero, "backup_optimizer", None)
    return [each for each in found if hasattr(each, "state") and hasattr(each, "param_groups")]


def _state(zero: Any) -> list[tuple[str, Any]]:
    """Each state that has a value for each element, with its key."""
    states = (state for inner in _inner(zero) for state in inner.state.values() if isinstance(state, dict))
    return [
        (key, value)
        for state in states
        for key, value in state.items()
        if torch.is_tensor(value) and value.dim() and value.layout is torch.strided
    ]
