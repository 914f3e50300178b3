"""An optimizer's state for gradients on another scale, such that the updates stay the same."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon
from shardwright.formats.deepspeed.writing.groups import MASTER, ParameterGroup
from shardwright.serialization.pickled_tensors import as_number
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.reader import Reader

#: The power of the gradient that each state averages.
_POWERS = {"exp_avg": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2}


def rescaled(group: ParameterGroup, scale: Fraction, folder: StoragePath) -> ParameterGroup:
    eps = as_number(group.settings.get("eps"))
    if eps is None or "betas" not in group.settings or group.tensors.keys() - {MASTER, *_POWERS}:
        raise UnsupportedError(
            f"would get gradients {scale} times as large, since Lightning and DeepSpeed each divide the loss by the "
            "accumulation, and only Adam's state can be scaled to match",
            file=folder,
            advice="Choose ranks and a micro-batch that keep the accumulation. Or resume the save as it is with "
            "shardwright.attach, which keeps the scale.",
            code="optimizer-unsupported",
        )
    settings = group.settings | {"eps": float(eps * scale)}
    if settings.get("decoupled_weight_decay") is False:  # then the decay is added to the gradient
        settings["weight_decay"] = float((as_number(settings.get("weight_decay")) or 0) * scale)
    scaled = {
        key: {name: times(tensor, float(scale ** _POWERS[key])) for name, tensor in named.items()}
        for key, named in group.tensors.items()
        if key != MASTER
    }
    return replace(group, settings=settings, tensors=group.tensors | scaled)


def with_loss_scale(group: ParameterGroup, factor: float) -> ParameterGroup:
    """Muon's momentum for a job whose gradients reach it `factor` times as large."""
    if factor == 1 or not is_muon(group.settings) or MOMENTUM not in group.tensors:
        return group
    scaled = {name: times(cast(tensor, FP32), factor) for name, tensor in group.tensors[MOMENTUM].items()}
    return replace(group, tensors=group.tensors | {MOMENTUM: scaled})


def times(tensor: Tensor, factor: float) -> Tensor:
    return cast(Tensor(FP32, tensor.shape, _Scaled(cast(tensor, FP32).source, factor)), tensor.dtype)


class _Scaled(Source):
    """fp32 values, each times a factor."""

    __slots__ = ("_factor", "_source")

    def __init__(self, source: Source, factor: float) -> None:
        self._source, self._factor, self.size = source, factor, source.size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        import numpy as np  # most commands start without it

        def finish() -> None:
            np.multiply(np.frombuffer(stored, "<f4"), np.float32(self._factor), out=np.frombuffer(out, "<f4"))

        stored = reader.scratch(len(out))  # not in place, since the stored bytes are still to be checksummed
        self._source.fill(start, stored, reader)
        reader.then(finish)
