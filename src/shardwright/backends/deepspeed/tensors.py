"""A running engine's tensors: which stretch of each this rank holds, and how to get one whole for a moment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

from shardwright.backends.deepspeed.facts import is_partitioned
from shardwright.distributed.wrapping import require
from shardwright.errors import UnsupportedError
from shardwright.tensors import DTYPES, PRECISIONS, DType, Source, Tensor
from shardwright.transfer.reader import Reader


class LocalShard(NamedTuple):
    """Flat elements, and the index in the whole tensor of the first."""

    start: int
    values: Any


class ShardedTensor(Source):
    """Stands for a parameter or buffer in the plan of a file. No one rank can fill it, so it is written in pieces.

    Attributes:
        held: This rank's stretch. Over all ranks each element is held once. None if only `whole` can get at them.
        whole: A collective context that gives all of the flat elements on every rank.
    """

    __slots__ = ("dtype", "held", "name", "shape", "whole")

    def __init__(
        self, name: str, like: Any, dtype: DType | None, held: LocalShard | None, whole: Callable[[], Any]
    ) -> None:
        own = DTYPES.get(str(like.dtype).removeprefix("torch."))
        if own is None:
            raise UnsupportedError(f"{name} has the type {like.dtype}, which safetensors cannot hold")
        self.dtype = dtype if dtype and own in PRECISIONS.values() else own
        self.name, self.held, self.whole = name, held, whole
        self.shape = tuple(getattr(like, "ds_shape", like.shape))
        self.size = torch.Size(self.shape).numel() * self.dtype.itemsize

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        raise ValueError(f"{self.name} is spread over the ranks")

    def as_tensor(self) -> Tensor:
        return Tensor(self.dtype, self.shape, self)


def why_unsupported(engine: Any) -> str | None:
    """Under these, a rank's parameter is itself a slice, or other ranks have parameters that it lacks."""
    if getattr(engine, "pipeline_parallelism", False):
        return "pipeline parallelism"
    if getattr(engine, "mp_world_size", 1) > 1 or getattr(engine, "autotp_size", lambda: 1)() > 1:
        return "tensor parallelism"
    if getattr(engine, "has_moe_layers", False) or getattr(engine, "_has_autoep_layers", bool)():
        return "DeepSpeed's expert parallelism"
    if any(getattr(module, "hf_quantizer", None) for module in engine.module.modules()):
        return None if any(hasattr(module, "peft_config") for module in engine.module.modules()) else "quantization"
    return None


@contextlib.contextmanager
def partitioned(engine: Any) -> Iterator[None]:
    """As DeepSpeed does around its own saves: no parameter is left gathered or in flight."""
    prepares = hasattr(engine.optimizer, "checkpoint_event_prologue")
    if prepares:
        engine.optimizer.checkpoint_event_prologue()
    if engine.device.type != "cpu":
        torch.get_device_module(engine.device).synchronize(engine.device)  # ZeRO works on several streams
    try:
        yield
    finally:  # it is collective, so a rank that has failed must take part too
        if prepares:
            engine.optimizer.checkpoint_event_epilogue()


def live_tensors(engine: Any, dtype: DType | None, notes: list[str]) -> dict[str, ShardedTensor]:
    """The state dict. Tied names get one object. A `dtype` other than the live one is made from the fp32 masters."""
    lives: dict[int, ShardedTensor] = {}
    found = {}
    state = _state(engine)
    for name, value in state.items():
        if not torch.is_tensor(value):
            notes.append(f"Left out {name}: not a tensor.")
            continue
        if id(value) not in lives:
            lives[id(value)] = ShardedTensor(name, value, dtype, *_access(engine, value, dtype))
        found[name] = lives[id(value)]
    return found


def _state(engine: Any) -> dict[str, Any]:
    if engine.zero_optimization_stage() < 3:
        return dict(engine.module.state_dict(keep_vars=True))
    state: dict[str, Any] = {}  # a model's own state_dict would work on empty placeholders
    for path, module in engine.module.named_modules(remove_duplicate=False):
        buffers = {name: b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set}
        members = {**module._parameters, **buffers}
        state |= {f"{path}.{name}".lstrip("."): value for name, value in members.items() if value is not None}
    return state


def _access(engine: Any, value: Any, dtype: DType | None) -> tuple[LocalShard | None, Callable[[], Any]]:
    if not isinstance(value, torch.nn.Parameter):  # buffers may differ between ranks, and rank 0's count
        flat = value.detach().reshape(-1)
        return _spread(LocalShard(0, flat if dist.get_rank() == 0 else flat[:0]), flat.numel(), None, engine.device)
    if dtype and value.requires_grad and str(value.dtype) not in ("torch.float32", f"torch.{dtype.name}"):
        return _master(engine, value)
    if is_partitioned(value):
        return _stripe(value, value.ds_tensor) if _in_memory(value) else None, lambda: _gathered(value)
    flat = value.detach().reshape(-1)
    start, stop = (flat.numel() * (dist.get_rank() + offset) // dist.get_world_size() for offset in (0, 1))
    return LocalShard(start, flat[start:stop]), lambda: contextlib.nullcontext(flat)


def _in_memory(parameter: Any) -> bool:
    """The same on every rank. Not so on NVMe, or where ZeRO++ keeps it quantized."""
    require(parameter, "deepspeed", "ds_tensor", "ds_numel", "ds_process_group")
    stripe = parameter.ds_tensor
    return getattr(stripe, "final_location", None) != "nvme" and not hasattr(stripe, "ds_quant_scale")


def _stripe(parameter: Any, stripe: Any) -> LocalShard:
    group = parameter.ds_process_group or dist.group.WORLD
    start = min(dist.get_rank(group) * stripe.numel(), parameter.ds_numel)
    repeats = 0 not in dist.get_process_group_ranks(group)  # MiCS keeps a copy of the model in each group
    return LocalShard(start, stripe.detach().reshape(-1)[: 0 if repeats else parameter.ds_numel - start])


@contextlib.contextmanager
def _gathered(parameter: Any) -> Iterator[Any]:
    with deepspeed.zero.GatheredParameters([parameter]):
        yield parameter.detach().reshape(-1)


def _master(engine: Any, parameter: Any) -> tuple[LocalShard | None, Callable[[], Any]]:
    zero = engine.optimizer
    if hasattr(parameter, "_z3_optimizer") or (hasattr(parameter, "_hp_mapping") and not _is_stage_1_or_2(zero)):
        return None, lambda: contextlib.nullcontext(safe_get_full_fp32_param(parameter).detach().reshape(-1))
    # By address, since with round_robin_gradients DeepSpeed's own lookup returns another parameter's values.
    for index, flat in enumerate(zero.bit16_groups_flat if _is_stage_1_or_2(zero) else ()):
        first = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
        if 0 <= first <= flat.numel() - parameter.numel():
            group, masters = zero.real_dp_process_group[index], zero.single_partition_of_fp32_groups[index].detach()
            mine = dist.get_rank(group) * (flat.numel() // dist.get_world_size(group))
            values = masters[max(0, first - mine) : max(0, first + parameter.numel() - mine)]
            return _spread(LocalShard(max(0, mine - first), values), parameter.numel(), group, engine.device)
    groups = getattr(zero, "bit16_groups", None) or getattr(zero, "fp16_groups", ())
    if any(parameter is member for group in groups for member in group):
        raise UnsupportedError(f"the fp32 weights of {type(zero).__name__} cannot be read", advice="Leave dtype out.")
    return _access(engine, parameter, None)  # the optimizer does not train it, so it has no master


def _is_stage_1_or_2(optimizer: Any) -> bool:
    return hasattr(optimizer, "single_partition_of_fp32_groups")


def _spread(held: LocalShard, count: int, group: Any, device: Any) -> tuple[LocalShard, Callable[[], Any]]:
    def whole() -> Any:
        flat = torch.zeros(count, dtype=held.values.dtype, device=device)
        flat[held.start : held.start + held.values.numel()] = held.values
        if count:
            dist.all_reduce(flat.view(torch.uint8), group=group)  # each byte is zero on all ranks but one
        return contextlib.nullcontext(flat)

    return held, whole
