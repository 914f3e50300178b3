"""The slices that the ranks of a running AutoTP job hold."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwright.backends.deepspeed.facts import whole_shape
from shardwright.backends.deepspeed.planner import other_shape
from shardwright.checkpoint.names import without_compile
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import Cut, Holding, Holdings
from shardwright.formats.deepspeed.splits import Splits, UnknownSplitError, along
from shardwright.tensors import Shape


class Sliced(NamedTuple):
    """A parameter that is cut: its whole shape, and what each tensor-parallel rank has of it."""

    shape: Shape
    cuts: list[Cut]

    def first_element(self, rank: int) -> int | None:
        """Where a rank's slice starts in the whole. None unless the slices of all ranks lie end to end in it."""
        rows = [stop - start for cut in self.cuts for start, stop in cut.ranges]
        if any(cut.axis or len(cut.ranges) > 1 for cut in self.cuts) or sum(rows) != self.shape[0]:
            return None
        return next((start * math.prod(self.shape[1:]) for start, _ in self.cuts[rank].ranges), 0)


class LiveSlices:
    """An engine's AutoTP, as DeepSpeed's own record on the module describes it. Every rank has the same record.

    Attributes:
        across: The process group that has one holder of each slice, and `rank` is this one's number in it.
    """

    def __init__(self, engine: Any) -> None:
        self._module, self._record = engine.module, Splits(getattr(engine.module, "universal_checkpoint_info", None))
        self.across = engine.mpu.get_model_parallel_group()
        self.rank, self.ranks = dist.get_rank(self.across), dist.get_world_size(self.across)
        self._names = {id(parameter): name for name, parameter in engine.module.named_parameters()}

    @staticmethod
    def is_recorded(engine: Any) -> bool:
        """Megatron's own tensor parallelism, and the AutoTP of older releases, leave no record on the module."""
        return bool(Splits(getattr(engine.module, "universal_checkpoint_info", None)))

    def of(self, value: Any) -> Sliced | None:
        """None for a tensor that every rank has whole."""
        if not isinstance(value, torch.nn.Parameter) or id(value) not in self._names:
            return None
        name = without_compile(self._names[id(value)])
        # Records without a map are from releases that cut evenly.
        shapes = self._record.shapes(name) or [whole_shape(value)] * self.ranks
        try:
            split = self._record.recorded(name, shapes)
            if split is None and not getattr(value, "tensor_model_parallel", False):
                return None
            if split is None and not self._record.rest_are_columns:
                raise UnknownSplitError("is not recorded as either cut or copied")
            split = split or along(0, shapes)
            return None if split.axis is None else Sliced(split.shape, [*map(split.cut, range(self.ranks))])
        except UnknownSplitError as error:
            advice = "Such a job can only load what a job with the same layout saved."
            raise UnsupportedError(f"this job's {name} {error}", advice=advice, code="layout-changed") from error

    def holdings(self, contents: ZeroContents) -> Holdings:
        weights, found = contents.weights, {}
        own = {without_compile(name): p for name, p in self._module.named_parameters(remove_duplicate=False)}
        for name in (*weights.tensors, *weights.missing, *weights.extras):
            sliced = self.of(own.get(without_compile(name))) if name in weights.tensors else None
            if sliced and sliced.shape != weights.tensors[name].shape:
                raise other_shape(contents.model.path.parent, name, weights.tensors[name].shape, sliced.shape)
            found[name] = Holding(name, [sliced.cuts[self.rank]] if sliced else ())
        return found
