"""A running engine: how it is split, and where each parameter lies in its flat buffers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine as DeepSpeedEngine
from deepspeed.accelerator import get_accelerator

from shardwright.backends.deepspeed.facts import is_partitioned, is_pipeline, whole_shape
from shardwright.backends.deepspeed.muon import keeps_whole_matrices
from shardwright.checkpoint.batches import Batch
from shardwright.distributed.wrapping import require
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import Kind
from shardwright.formats.deepspeed.flat import FlatGroup
from shardwright.formats.deepspeed.optimizer_files import FLAT_MASTERS, ZERO3_MASTERS
from shardwright.formats.deepspeed.zero3 import SubGroup, piece_numel
from shardwright.serialization.inert import Call, as_dict
from shardwright.tensors import Shape

#: Where each optimizer keeps this rank's fp32 partitions. A subclass may keep more, so it does not count.
_MASTERS = {
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "BF16_Optimizer": "fp32_groups_flat_partition",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
}
_SCALER_PROGRESS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Segment(NamedTuple):
    """`numel` elements of a parameter, from `start` on, lie at `offset` in a flat buffer."""

    name: str
    start: int
    numel: int
    offset: int


def probe_loading(engine: Any) -> None:
    require(engine, "deepspeed", "_get_zero_param_shapes", "param_names", "has_moe_layers", "checkpoint_engine")
    if masters := _MASTERS.get(type(engine.optimizer).__name__):
        stage_3 = engine.zero_optimization_partition_weights()
        more = ("checkpoint_event_prologue", "checkpoint_event_epilogue") if stage_3 else ("update_lp_params",)
        require(engine.optimizer, "deepspeed", masters, *more)


def masters_of(optimizer: Any) -> list[Any]:
    """This rank's part of each flat buffer. Empty for any optimizer but DeepSpeed's three that partition."""
    name = _MASTERS.get(type(optimizer).__name__)
    return list(getattr(optimizer, name)) if name else []


@contextlib.contextmanager
def without_autocast(engine: Any) -> Iterator[None]:
    """A script may save or load inside its autocast, under which `cat` and `stack` refuse the other 16-bit type."""
    with torch.autocast("cpu", enabled=False), torch.autocast(engine.device.type, enabled=False):
        yield


def split_by(engine: Any) -> set[Kind]:
    """The ways in which the job's ranks hold different parameters, or different parts of one."""
    pipeline = is_pipeline(engine.module)
    ways: dict[Kind, bool] = {
        "experts": engine.has_moe_layers,
        "pipeline": pipeline,
        "tensor-parallel": engine.mp_world_size > (engine.mpu.get_pipe_parallel_world_size() if pipeline else 1),
    }
    return {way for way, holds in ways.items() if holds}


def own_layout_only(engine: Any) -> str | None:
    """What keeps this job to the layout that it was saved with, and so to DeepSpeed's own loader."""
    zero, config = engine.optimizer, engine._config.zero_config
    offloads = (config.offload_optimizer, config.offload_param)
    reasons = {
        "sequence parallelism": engine.seq_dp_world_size != engine.dp_world_size
        or engine.dp_world_size * engine.mp_world_size != dist.get_world_size(),
        "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
        "quantized weights": getattr(config, "zero_quantized_nontrainable_weights", False),
        "curriculum learning": engine.curriculum_learning_enabled() or engine.random_ltd_enabled(),
        type(zero).__name__: type(zero).__name__ not in _MASTERS and any(hasattr(zero, n) for n in _MASTERS.values()),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def flat_shapes(engine: Any) -> list[dict[str, Shape]]:
    """The parameters in each flat buffer, in their order there. Empty without a ZeRO optimizer."""
    if not any(hasattr(engine.optimizer, name) for name in _MASTERS.values()):
        return []
    return [{name: tuple(shape) for name, shape in each.items()} for each in engine._get_zero_param_shapes()]


def has_own_loading(engine: Any) -> bool:
    """Whether code that is neither torch's nor DeepSpeed's is given the saved state dict, and may change it."""

    def foreign(method: Any) -> bool:
        return not (getattr(method, "__module__", None) or "").startswith(("torch.", "deepspeed."))

    return (
        foreign(engine.load_module_state_dict)
        or foreign(engine.module.load_state_dict)
        or any(
            each._load_state_dict_pre_hooks or foreign(each._load_from_state_dict) for each in engine.module.modules()
        )
    )


def judges_keys(engine: Any) -> bool:
    """Whether a hook is told the missing and unexpected keys after a load, and so may excuse them."""
    return any(each._load_state_dict_post_hooks for each in engine.module.modules())


def batch_of(engine: Any) -> Batch:
    micro, accumulation = engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()
    return Batch(micro, accumulation, engine.train_batch_size() // (micro * accumulation * times_counted(engine)))


def times_counted(engine: Any) -> int:
    """How often DeepSpeed counts each sample: once for each rank of AutoTP, unless the script gave it an `mpu`."""
    once = engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps() * engine.dp_world_size
    return int(engine.mp_world_size) if engine.train_batch_size() == once * engine.mp_world_size else 1


def _place(group: Any) -> tuple[int, int]:
    return dist.get_rank(group), dist.get_world_size(group)


def _piece(numel: int, size: int, rank: int) -> tuple[int, int]:
    """The first element of a rank's piece of a ZeRO-3 parameter, and how many of its `size` are not padding."""
    start = min(rank * size, numel)
    return start, min(size, numel - start)


def own_piece(parameter: Any) -> tuple[int, int]:
    """The same for this rank and a live parameter."""
    return _piece(parameter.ds_numel, parameter.ds_tensor.ds_numel, dist.get_rank(parameter.ds_process_group))


class MasterPiece(NamedTuple):
    """This rank's `numel` elements of a ZeRO-3 parameter's master lie at `offset` in `flat`."""

    parameter: Any
    flat: Any
    offset: int
    numel: int

    def values(self) -> Any:
        return self.flat.detach().narrow(0, self.offset, self.numel)


def master_pieces(zero: Any) -> Iterator[MasterPiece]:
    """DeepSpeed's own lookup would copy each offloaded master to the device."""
    rank_in = functools.cache(dist.get_rank)
    for flat, parameters in zip(masters_of(zero), zero.fp16_groups, strict=True):
        offset = 0
        for each in parameters:
            size = each.ds_tensor.ds_numel
            yield MasterPiece(each, flat, offset, _piece(each.ds_numel, size, rank_in(each.ds_process_group))[1])
            offset += size


class EngineAdapter:
    """One rank of a job. Names and shapes are the rank's own, though it may hold only part of the model.

    Attributes:
        rank: Among the `world_size` data-parallel ranks.
        masters: This rank's part of each flat buffer.
        groups: Each parameter group's settings, with the numbers of its flat buffers as "params".
    """

    def __init__(self, engine: Any) -> None:
        self.engine, self._zero = engine, engine.optimizer
        self.rank, self.world_size = _place(engine.data_parallel_group)
        self.partitioned = bool(engine.zero_optimization_partition_weights())
        self.parameters: dict[str, Any] = {name: param for param, name in engine.param_names.items()}
        self.shapes = flat_shapes(engine)
        self.masters: list[Any] = []
        self.groups: list[dict[str, Any]] = []
        self._template: dict[str, Any] = {}
        if self.shapes:
            self.masters = masters_of(self._zero)
            self._template = self._zero.state_dict()
            inner = self._template["optimizer_state_dict"] if self.partitioned else self._zero.optimizer.state_dict()
            self.groups = inner["param_groups"]
        self.gaps = self._template.get("param_alignment_paddings") or [[0] * len(each) for each in self.shapes]
        expected = [self._layout(index).partition for index in range(len(self.shapes))]
        numbers = [index for group in self.groups for index in group["params"]]
        if expected != [master.numel() for master in self.masters] or numbers != [*range(len(expected))]:
            raise UnsupportedError(
                "this release of DeepSpeed lays out its optimizer in a way that Shardwright does not know",
                advice="Use a release that docs/limits.md lists, or upgrade Shardwright.",
                code="unsupported-release",
            )

    def _layout(self, index: int) -> FlatGroup | SubGroup:
        ranks = self.place(index)[1]
        if self.partitioned:
            return SubGroup(self.shapes[index], ranks)
        return FlatGroup(self.shapes[index], ranks, self.gaps[index])

    def place(self, index: int) -> tuple[int, int]:
        """This rank's number among those that cut a flat buffer, and how many they are. For experts they are fewer."""
        if self.partitioned:
            groups = (self.parameters[name].ds_process_group for name in self.shapes[index])
            return _place(next(groups, self.engine.data_parallel_group))
        return _place(self._zero.real_dp_process_group[index])

    def segments(self, index: int) -> Iterator[Segment]:
        """What this rank owns of each parameter in a flat buffer, which may be nothing."""
        layout, rank, offset = self._layout(index), self.place(index)[0], 0
        for name, shape in layout.shapes.items():
            if isinstance(layout, SubGroup):
                size = piece_numel(shape, layout.world_size)
                yield Segment(name, *_piece(math.prod(shape), size, rank), offset)
                offset += size
            else:
                at = layout.offsets[name] - rank * layout.partition
                start = min(max(-at, 0), math.prod(shape))
                yield Segment(name, start, max(min(math.prod(shape), layout.partition - at) - start, 0), max(at, 0))

    def momentum_segments(self, index: int) -> tuple[int, list[Segment]]:
        """The length of Muon's momentum for a flat buffer, and what lies in it."""
        layout = self._layout(index)
        if isinstance(layout, SubGroup) or not keeps_whole_matrices(self.engine):
            return layout.partition, list(self.segments(index))
        segments, offset = [], 0
        for name in layout.matrices(self.place(index)[0]):
            segments.append(Segment(name, 0, math.prod(layout.shapes[name]), offset))
            offset += segments[-1].numel
        return offset, segments

    def shape(self, name: str) -> Shape:
        return whole_shape(self.parameters[name])

    def storage(self, name: str) -> tuple[Any, int]:
        """The tensor that holds this rank's part of a parameter, and the element of the whole at which it starts."""
        param = self.parameters[name]
        if not is_partitioned(param):
            return param.detach(), 0
        start, numel = own_piece(param)
        return param.ds_tensor.detach()[:numel], start

    def begin(self) -> None:
        """Drop the gathered copies of ZeRO-3 parameters, which would outlive the load, and let the device finish.

        The buffers are then written by other threads, and pinned ones directly, so no stream orders those writes.
        """
        if self.partitioned:
            (getattr(self._zero, "checkpoint_event_prologue", None) or self._zero.partition_all_parameters)()
        get_accelerator().synchronize()

    def loads_masters(self, with_state: bool) -> bool:
        """0.20 always does. Older releases make them from the weights, without the optimizer's state or if told to."""

        def calls(method: str, name: str) -> bool:
            return name in inspect.unwrap(getattr(DeepSpeedEngine, method)).__code__.co_names

        if not with_state and calls("load_checkpoint", "_restore_from_bit16_weights"):
            return False
        asks = calls("_load_zero_checkpoint", "zero_load_from_fp32_weights")
        return not asks or bool(self.engine.zero_load_from_fp32_weights())

    def share_weights(self) -> None:
        """Collective: give every rank the trained weights that rank 0 has, below stage 3."""
        for name in (name for shapes in self.shapes for name in shapes):
            dist.broadcast(self.parameters[name].detach(), 0)

    def make_masters(self, names: Collection[str]) -> None:
        """From the weights of these parameters, below stage 3."""
        for index, master in enumerate(self.masters if names else ()):
            for name, start, numel, offset in self.segments(index):
                if name in names:
                    weights = self.parameters[name].detach().reshape(-1)
                    master.detach()[offset : offset + numel].copy_(weights[start : start + numel])

    def adopt(self, inner: Mapping[str, Any] | None, wrapper: Mapping[str, Any], *, keep_masters: bool) -> None:
        """Have DeepSpeed take up the masters, which are filled already, and the inner optimizer's state dict.

        The loss scale carries over from the saved `wrapper`. Clipping and the scaler's settings stay the job's.
        """
        if not self.shapes:
            if hasattr(self._zero, "refresh_fp32_params"):
                self._zero.refresh_fp32_params()
            return
        own = self._template | {ZERO3_MASTERS if self.partitioned else FLAT_MASTERS: self.masters}
        own["optimizer_state_dict" if self.partitioned else "base_optimizer_state"] = inner or {}
        self._zero.load_state_dict(
            [own] * self.world_size, load_optimizer_states=inner is not None, load_from_fp32_weights=keep_masters
        )
        saved = wrapper.get("loss_scaler")
        dynamic = wrapper.get("dynamic_loss_scale") is True and getattr(self._zero, "dynamic_loss_scale", False)
        if inner is not None and dynamic and isinstance(saved, Call):
            for name in _SCALER_PROGRESS:
                if isinstance(value := as_dict(saved.state).get(name), int | float):
                    setattr(self._zero.loss_scaler, name, value)
            self._zero.overflow = wrapper.get("overflow") is True

    def end(self, *, from_masters: bool) -> None:
        """Collective: get the weights ready for the forward pass."""
        if from_masters and not self.partitioned and self.shapes:
            with torch.no_grad():  # in DeepSpeed 0.18 the flat buffers can be part of a graph
                self._zero.update_lp_params()
        for name in ("invalidate_secondary_tensor", "checkpoint_event_epilogue") if self.partitioned else ():
            getattr(self._zero, name, lambda: None)()

    def set_counters(self, saved: Mapping[str, Any], samples: int | None, *, module_only: bool) -> None:
        engine = self.engine
        engine.loaded_checkpoint_dp_world_size = saved.get("dp_world_size")
        if module_only:
            return
        engine.global_steps, engine.skipped_steps = saved["global_steps"], saved["skipped_steps"]
        engine.global_samples = engine.global_steps * engine.train_batch_size()
        if samples is not None:
            engine.global_samples = samples * times_counted(engine)
        engine.loaded_checkpoint_mp_world_size = saved["mp_world_size"]
