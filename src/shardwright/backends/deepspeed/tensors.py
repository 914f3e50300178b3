"""A running engine's tensors: which stretch of each this rank holds, and how to get one whole for a moment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_local_fp32_param

from shardwright.backends.deepspeed.engine import split_by
from shardwright.backends.deepspeed.experts import LiveExperts, LiveLayer
from shardwright.backends.deepspeed.facts import is_partitioned, is_pipeline, is_stage_1_or_2, whole_numel, whole_shape
from shardwright.backends.deepspeed.pipeline import LiveStage
from shardwright.backends.deepspeed.tensor_parallel import LiveSlices
from shardwright.distributed.wrapping import require
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.holdings import Holding
from shardwright.formats.deepspeed.stages import layer_of
from shardwright.tensors import DTYPES, PRECISIONS, DType, Shape, Source, Tensor
from shardwright.transfer.reader import Reader

_WAYS = {"experts": "expert parallelism", "pipeline": "pipeline parallelism", "tensor-parallel": "tensor parallelism"}


class LocalShard(NamedTuple):
    """Flat elements, and the index in the whole tensor of the first."""

    start: int
    values: Any


class ShardedTensor(Source):
    """Stands for a parameter or buffer in the plan of a file. No one rank can fill it, so it is written in pieces.

    Attributes:
        held: This rank's stretch. Over all ranks each element is held once. None if only `whole` can get at them.
        whole: A collective context that gives all of the flat elements on every rank.
        gathered: Its bytes, while the writer has all of them for a file that holds them in another order.
        value: The module's own tensor. Of a split model, the one that this rank has in its place.
    """

    __slots__ = ("dtype", "gathered", "held", "name", "shape", "value", "whole")

    def __init__(
        self,
        name: str,
        like: Any,
        dtype: DType | None,
        held: LocalShard | None,
        whole: Callable[[], Any],
        shape: Shape | None = None,
    ) -> None:
        own = DTYPES.get(str(like.dtype).removeprefix("torch."))
        if own is None:
            raise UnsupportedError(f"{name} has the type {like.dtype}, which safetensors cannot hold")
        self.dtype = dtype if dtype and own in PRECISIONS.values() else own
        self.name, self.held, self.whole, self.value = name, held, whole, like
        self.shape = whole_shape(like) if shape is None else shape
        self.gathered: Source | None = None
        self.size = torch.Size(self.shape).numel() * self.dtype.itemsize

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        if self.gathered is None:
            raise ValueError(f"{self.name} is spread over the ranks")
        self.gathered.fill(start, out, reader)

    @property
    def trained(self) -> bool:
        return bool(self.value.requires_grad)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.value, torch.nn.Parameter)

    def as_tensor(self) -> Tensor:
        return Tensor(self.dtype, self.shape, self)


def how_split(engine: Any) -> str | None:
    """Under these, a rank's parameter is itself a slice, or other ranks have parameters that it lacks."""
    return " with ".join(_WAYS[way] for way in sorted(split_by(engine))) or None


def why_scrambled(engine: Any) -> str | None:
    """Why the parameters' own memory does not have the model's layout, if it does not."""
    if engine.zero_optimization_stage() == 3 and getattr(engine.optimizer, "zenflow", False):
        return "ZenFlow keeps its matrices transposed at stage 3"
    return None


def why_unsupported(engine: Any) -> str | None:
    """What a model uses that keeps its tensors from being read here."""
    if len(ways := split_by(engine)) > 1 or ("tensor-parallel" in ways and not LiveSlices.is_recorded(engine)):
        return how_split(engine)
    if why_scrambled(engine):
        return "ZenFlow at stage 3"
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


def live_tensors(engine: Any, dtype: DType | None, masters: bool, notes: list[str]) -> dict[str, ShardedTensor]:
    """The state dict. Tied names get one object. With `masters`, trained parameters have their fp32 values."""
    lives: dict[int, ShardedTensor] = {}
    found: dict[str, ShardedTensor] = {}
    state, experts = _state(engine), LiveExperts(engine)
    if is_pipeline(engine.module):
        return _all_stages(engine, state, dtype, masters, notes)
    slices = LiveSlices(engine) if "tensor-parallel" in split_by(engine) else None
    for name, value in state.items():
        if not torch.is_tensor(value):
            notes.append(f"Left out {name}: not a tensor.")
            continue
        if live := experts.of(name):
            found |= _all_experts(engine, live, name, value, dtype, masters and value.requires_grad)
            continue
        if slices and id(value) not in lives:
            lives[id(value)] = _all_slices(engine, slices, name, value, dtype, masters and value.requires_grad)
        if id(value) not in lives:
            access = _master(engine, value) if masters and value.requires_grad else _access(engine, value)
            lives[id(value)] = ShardedTensor(name, value, dtype, *access)
        found[name] = lives[id(value)]
    return found


class _Outline(NamedTuple):
    """What other stages must know of a tensor. `like` is an empty stand-in, and `kind` the type of its values."""

    names: list[str]
    like: Any
    shape: Shape
    kind: Any
    in_stretches: bool


def _all_stages(
    engine: Any, state: dict[str, Any], dtype: DType | None, masters: bool, notes: list[str]
) -> dict[str, ShardedTensor]:
    """Collective. The tensors of every stage, named LAYER.NAME."""
    stage, outlines, accesses = LiveStage(engine), dict[int, _Outline](), []
    try:
        for name, value in state.items():
            if not torch.is_tensor(value):
                notes.append(f"Left out {name}: not a tensor.")
                continue
            if id(value) not in outlines:
                held, own, kind = _own(engine, value, masters and value.requires_grad, engine.data_parallel_group)
                like = torch.empty(0, dtype=value.dtype, device="cpu")
                like = torch.nn.Parameter(like, value.requires_grad) if isinstance(value, torch.nn.Parameter) else like
                outlines[id(value)] = _Outline([], like, whole_shape(value), kind, held is not None)
                accesses.append((held, own))
            outlines[id(value)].names.extend(stage.whole_names(name))
    finally:  # a rank that has failed must take part too
        stages: list[Any] = [None] * dist.get_world_size(stage.across)
        dist.all_gather_object(stages, [*outlines.values()], stage.across)

    def whole(outline: _Outline, holder: int, own: Callable[[], Any] | None) -> Any:
        return contextlib.nullcontext(_sent(engine, own, outline.shape, outline.kind, holder, stage.across).view(-1))

    found: dict[str, ShardedTensor] = {}
    for holder, its in enumerate(stages):
        for index, outline in enumerate(its):
            nothing = LocalShard(0, outline.like.detach()) if outline.in_stretches else None
            stretch, give = accesses[index] if holder == dist.get_rank(stage.across) else (nothing, None)
            access = stretch, partial(whole, outline, holder, give)
            live = ShardedTensor(outline.names[0], outline.like, dtype, *access, outline.shape)
            found |= dict.fromkeys(outline.names, live)
    return dict(sorted(found.items(), key=lambda item: layer_of(item[0]) or 0))


def _all_slices(
    engine: Any, slices: LiveSlices, name: str, value: Any, dtype: DType | None, masters: bool
) -> ShardedTensor:
    """The tensor that this is a slice of. Of one that every tensor-parallel rank has whole, the first one's counts."""
    sliced, (held, own, kind) = slices.of(value), _own(engine, value, masters, engine.data_parallel_group)
    shape = sliced.shape if sliced else whole_shape(value)

    def whole() -> Any:
        if not sliced:
            return contextlib.nullcontext(_sent(engine, own, shape, kind, 0, slices.across).view(-1))
        joined = torch.empty(shape, dtype=kind, device=engine.device)
        for rank, (axis, ranges) in enumerate(sliced.cuts):
            part = _sent(engine, own, Holding(name, [sliced.cuts[rank]]).shape(shape), kind, rank, slices.across)
            for start, stop in ranges:
                piece, part = part.split([stop - start, part.shape[axis] - stop + start], axis)
                joined.narrow(axis, start, stop - start).copy_(piece)
        return contextlib.nullcontext(joined.view(-1))

    if held and not sliced:
        held = LocalShard(held.start, held.values[: 0 if slices.rank else None])
    elif held and sliced and (first := sliced.first_element(slices.rank)) is not None:
        held = LocalShard(first + held.start, held.values)
    else:
        held = None
    return ShardedTensor(name, value, dtype, held, whole, shape)


def _own(engine: Any, value: Any, masters: bool, holders: Any) -> tuple[LocalShard | None, Callable[[], Any], Any]:
    """Of a tensor that only `holders` have: this rank's stretch, the context that gives all, and the values' type."""
    if masters:
        return *_master(engine, value, holders), torch.float32
    return *_access(engine, value, holders), _flat(value).dtype


def _sent(engine: Any, own: Callable[[], Any] | None, shape: Shape, kind: Any, sender: int, across: Any) -> Any:
    """Collective in `across`: the values that `own` gives on its rank `sender`."""
    values = torch.empty(shape, dtype=kind, device=engine.device)
    if own and sender == dist.get_rank(across):
        with own() as flat:
            values.view(-1).copy_(flat)
    if values.numel():
        dist.broadcast(values.view(-1).view(torch.uint8), dist.get_global_rank(across, sender), across)
    return values


def _all_experts(
    engine: Any, live: LiveLayer, name: str, value: Any, dtype: DType | None, masters: bool
) -> dict[str, ShardedTensor]:
    """The tensors that the holders of each share have under this name. AutoEP's shares are the parts of one."""
    layer, numel = live.layer, whole_numel(value)
    held, own, kind = _own(engine, value, masters, live.holders)

    def whole(shares: Sequence[int]) -> Any:
        flat = torch.empty((len(shares), numel), dtype=kind, device=engine.device)
        for row, share in zip(flat, shares, strict=True):
            if share == live.share:
                with own() as values:
                    row.copy_(values)
            dist.broadcast(row.view(torch.uint8), dist.get_global_rank(live.across, share), live.across)
        return contextlib.nullcontext(flat.view(-1))

    found = {}
    for shares in [range(layer.degree)] if layer.stacked else [[share] for share in range(layer.degree)]:
        stretch = layer.stretch(name, whole_shape(value), live.share if layer.stacked else shares[0])
        part = held and LocalShard(stretch.start + held.start, held.values[: None if live.share in shares else 0])
        found[stretch.name] = ShardedTensor(stretch.name, value, dtype, part, partial(whole, shares), stretch.shape)
    return found


def optimized(engine: Any) -> list[Any]:
    """The parameters that the optimizer trains, though the script may have frozen some since."""
    optimizer = engine.optimizer
    for name in ("fp16_groups",) if engine.zero_optimization_stage() == 3 else ("bit16_groups", "bf16_groups"):
        if groups := getattr(optimizer, name, None):  # these took only what had requires_grad
            return [parameter for group in groups for parameter in group]
    return [key for key, state in getattr(optimizer, "state", {}).items() if state and torch.is_tensor(key)]


def module_tensors(root: Any, *, extra_state: bool = False) -> dict[str, Any]:
    """What torch's own `state_dict` would give, whatever hooks and overrides the modules have."""
    state: dict[str, Any] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        buffers = {name: b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set}
        members = {**module._parameters, **buffers}
        if extra_state and type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            members["_extra_state"] = module.get_extra_state()
        state |= {f"{path}.{name}".lstrip("."): value for name, value in members.items() if value is not None}
    return state


def _state(engine: Any) -> dict[str, Any]:
    """Hooks would work on empty placeholders at stage 3, and an override may hide a module or its prefix."""
    overridden = any(type(each).state_dict is not torch.nn.Module.state_dict for each in engine.module.modules())
    if engine.zero_optimization_stage() < 3 and not overridden and "state_dict" not in vars(engine.module):
        state = dict(engine.module.state_dict(keep_vars=True))
        if {id(p) for p in engine.module.parameters() if p.requires_grad} <= set(map(id, state.values())):
            return state
    return module_tensors(engine.module, extra_state=True)


def schedule_free_mode(engine: Any) -> str | None:
    """Either "train" or "eval" for a schedule-free optimizer that has stepped. Its `eval` changes the masters alone."""
    optimizer = engine.basic_optimizer
    modes = [group["train_mode"] for group in getattr(optimizer, "param_groups", ()) if "train_mode" in group]
    if not modes or not any("z" in state for state in optimizer.state.values()):
        return None
    return "train" if any(modes) else "eval"


def local_pair(engine: Any, parameter: Any) -> tuple[Any, Any] | None:
    """The same stretch of a parameter's master and of its working copy, if this rank has both."""
    if hasattr(parameter, "_z3_optimizer"):
        if not in_memory(parameter):
            return None
        working = _stripe(parameter, parameter.ds_tensor).values
        return safe_get_local_fp32_param(parameter).detach().reshape(-1)[: len(working)], working
    if hasattr(parameter, "_hp_mapping") and not is_stage_1_or_2(engine.optimizer):
        mapping = parameter._hp_mapping
        held = mapping and LocalShard(mapping.lp_fragment_address.start, mapping.hp_fragment.detach())
    else:
        held = _master(engine, parameter)[0] if is_stage_1_or_2(engine.optimizer) else None
    return held and (held.values, parameter.detach().reshape(-1)[held.start :][: len(held.values)])


def _access(engine: Any, value: Any, holders: Any = None) -> tuple[LocalShard | None, Callable[[], Any]]:
    """`holders` is the process group that has this tensor, if not every rank does."""
    rank, ranks = dist.get_rank(holders), dist.get_world_size(holders)
    if not isinstance(value, torch.nn.Parameter):  # buffers may differ between ranks, and rank 0's count
        flat = _flat(value)
        return _spread(LocalShard(0, flat if rank == 0 else flat[:0]), flat.numel(), holders, engine.device)
    if is_partitioned(value):
        return _stripe(value, value.ds_tensor, holders) if in_memory(value) else None, lambda: gathered(value)
    flat = _flat(value)
    start, stop = (flat.numel() * (rank + offset) // ranks for offset in (0, 1))
    return LocalShard(start, flat[start:stop]), lambda: contextlib.nullcontext(flat)


def _flat(value: Any) -> Any:
    """torch can do little with its narrowest types, and all that we do is move their bytes."""
    flat = value.detach().reshape(-1)
    return flat.view(torch.uint8) if flat.is_floating_point() and flat.element_size() == 1 else flat


def in_memory(parameter: Any) -> bool:
    """The same on every rank. Not so on NVMe, or where ZeRO++ keeps it quantized."""
    require(parameter, "deepspeed", "ds_tensor", "ds_numel", "ds_process_group")
    stripe = parameter.ds_tensor
    return getattr(stripe, "final_location", None) != "nvme" and not hasattr(stripe, "ds_quant_scale")


def _stripe(parameter: Any, stripe: Any, holders: Any = None) -> LocalShard:
    group = parameter.ds_process_group or dist.group.WORLD
    start = min(dist.get_rank(group) * stripe.numel(), parameter.ds_numel)
    first = dist.get_global_rank(holders or dist.group.WORLD, 0)
    repeats = first not in dist.get_process_group_ranks(group)  # MiCS keeps a copy of the model in each group
    return LocalShard(start, stripe.detach().reshape(-1)[: 0 if repeats else parameter.ds_numel - start])


@contextlib.contextmanager
def gathered(parameter: Any) -> Iterator[Any]:
    """Collective: all of its elements, flat."""
    with deepspeed.zero.GatheredParameters([parameter]):
        yield parameter.detach().reshape(-1)


def _master(engine: Any, parameter: Any, holders: Any = None) -> tuple[LocalShard | None, Callable[[], Any]]:
    zero = engine.optimizer
    if hasattr(parameter, "_z3_optimizer") or (hasattr(parameter, "_hp_mapping") and not is_stage_1_or_2(zero)):
        return None, lambda: contextlib.nullcontext(safe_get_full_fp32_param(parameter).detach().reshape(-1))
    # By address, since with round_robin_gradients DeepSpeed's own lookup returns another parameter's values.
    for index, flat in enumerate(zero.bit16_groups_flat if is_stage_1_or_2(zero) else ()):
        first = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
        if 0 <= first <= flat.numel() - parameter.numel():
            group, masters = zero.real_dp_process_group[index], zero.single_partition_of_fp32_groups[index].detach()
            mine = dist.get_rank(group) * (flat.numel() // dist.get_world_size(group))
            values = masters[max(0, first - mine) : max(0, first + parameter.numel() - mine)]
            return _spread(LocalShard(max(0, mine - first), values), parameter.numel(), group, engine.device)
    groups = getattr(zero, "bit16_groups", None) or getattr(zero, "fp16_groups", ())
    if any(parameter is member for group in groups for member in group):
        raise UnsupportedError(f"the fp32 weights of {type(zero).__name__} cannot be read", advice="Leave dtype out.")
    return _access(engine, parameter, holders)  # the optimizer does not train it, so it has no master


def _spread(held: LocalShard, count: int, group: Any, device: Any) -> tuple[LocalShard, Callable[[], Any]]:
    def whole() -> Any:
        flat = torch.zeros(count, dtype=held.values.dtype, device=device)
        flat[held.start : held.start + held.values.numel()] = held.values
        if count:
            dist.all_reduce(flat.view(torch.uint8), group=group)  # each byte is zero on all ranks but one
        return contextlib.nullcontext(flat)

    return held, whole
