"""How many ways a job splits its model, besides cutting the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from shardwright.errors import UsageError
from shardwright.text import pluralize

if TYPE_CHECKING:
    from shardwright.launch.ds_config import DeepSpeedConfig


@dataclass(frozen=True)
class Parallel:
    """The degrees of one job. `expert` is the largest of any layer."""

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1

    @property
    def model_ranks(self) -> int:
        """The ranks that share one stream of samples. DeepSpeed calls them "mp" ranks."""
        return self.tensor * self.pipeline


@dataclass(frozen=True)
class Degrees:
    """What is asked of a new job. None leaves a degree to `after`.

    Attributes:
        parts: The first layer of each pipeline stage, and then the number of layers.
    """

    expert: int | None = None
    pipeline: int | None = None
    tensor: int | None = None
    parts: tuple[int, ...] | None = None

    def after(self, old: Parallel) -> Parallel:
        """Experts and stages stay as they were. Tensor parallelism gives way to plain ZeRO."""
        return Parallel(self.tensor or 1, self.pipeline or old.pipeline, self.expert or old.expert)

    def data_ranks(self, world_size: int, old: Parallel) -> int:
        """How many of `world_size` GPUs take different samples."""
        new = self.after(old)
        ranks, rest = divmod(world_size, new.model_ranks)
        if rest or ranks % new.expert:
            named = {"pipeline": new.pipeline, "tensor": new.tensor, "expert": new.expert}
            flags = " and ".join(f"--{name}-parallel {degree}" for name, degree in named.items() if degree > 1)
            raise UsageError(
                f"{pluralize(world_size, 'rank')} cannot be split for {flags}",
                advice=f"Give a --world-size that is a multiple of {new.model_ranks * new.expert}, or another degree.",
            )
        return ranks


def asked_degrees(
    expert: int | None,
    pipeline: int | None,
    tensor: int | None,
    parts: Sequence[int] | None,
    config: DeepSpeedConfig | None,
) -> Degrees:
    """From the options of `reshard` and the new job's config, which must agree."""
    if parts is not None:
        parts = _checked_parts(parts)
        if pipeline not in (None, len(parts) - 1):
            cause = (
                f"--pipeline-parts makes {pluralize(len(parts) - 1, 'stage')}, and --pipeline-parallel is {pipeline}"
            )
            raise UsageError(cause, advice="Give the first layer of each stage, and then the number of layers.")
        pipeline = len(parts) - 1
    autoep = config if config and config.flag("expert_parallel.enabled") is True else None
    return Degrees(
        _agreed("expert", expert, autoep, "expert_parallel.autoep_size", 1),
        _agreed("pipeline", pipeline, config, "pipeline.stages", None),
        _agreed("tensor", tensor, config, "tensor_parallel.autotp_size", 1),
        parts,
    )


def _checked_parts(parts: Sequence[int]) -> tuple[int, ...]:
    numbers = isinstance(parts, list | tuple | range) and all(type(part) is int for part in parts)
    if not numbers or len(parts) < 2 or parts[0] or any(low >= high for low, high in pairwise(parts)):
        advice = "Give the first layer of each stage, rising from 0, and then the number of layers, as in 0,3,5."
        raise UsageError(f"{parts!r} are not the boundaries of a pipeline's stages", advice=advice)
    return tuple(parts)


def _agreed(name: str, given: int | None, config: DeepSpeedConfig | None, key: str, absent: int | None) -> int | None:
    """`absent` is what DeepSpeed makes of a config without the key."""
    if given is not None and not (type(given) is int and given > 0):
        raise UsageError(f"{given!r} is not a degree of {name} parallelism", advice="Give a whole number from 1 up.")
    value = config.integer(key) if config else None
    if config is None or isinstance(value, str):
        return given
    configured = value if value and value > 0 else absent
    if given and configured and given != configured:
        cause = f"has {key} {configured}, and --{name}-parallel is {given}"
        raise UsageError(cause, file=config.path, advice=f"Leave out --{name}-parallel, or change the config.")
    return given or configured
