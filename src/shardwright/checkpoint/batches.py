"""The global batch of a save, and how another number of ranks can keep it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.text import pluralize


@dataclass(frozen=True)
class Batch:
    """Each of `ranks` takes `micro` samples at a time, `accumulation` times in each step."""

    micro: int
    accumulation: int
    ranks: int

    @property
    def total(self) -> int:
        return self.micro * self.accumulation * self.ranks

    def __str__(self) -> str:
        return f"{pluralize(self.ranks, 'rank')} x micro-batch {self.micro} x accumulation {self.accumulation}"


def saved_config(model: ModelFile) -> DeepSpeedConfig | None:
    """The job's config. None if the job was given a path, since DeepSpeed then saves only the path."""
    saved = model.state.get("ds_config")
    return DeepSpeedConfig(as_dict(saved), str(model.path)) if is_dict(saved) else None


def saved_batch(model: ModelFile, micro: int | None = None) -> Batch | None:
    """How the job made its batch, or None if the file cannot tell.

    Without a config the counters give only the total. It then counts as one micro-batch, unless `micro` is known.
    """
    config, ranks = saved_config(model), max(model.world_size, 1)
    total = accumulation = None
    if config:
        total, accumulation = _positive(config.train_batch_size), _positive(config.gradient_accumulation_steps)
        micro = _positive(config.micro_batch_size) or micro
        if micro and not total:
            return Batch(micro, accumulation or 1, ranks)
    samples = _positive(model.state.get("global_samples"))
    if not total and samples and model.step > 0 and samples % model.step == 0:
        total = samples // model.step
    if not total:
        return None
    if micro and accumulation and total % (micro * accumulation) == 0:  # sequence-parallel ranks share their samples
        return Batch(micro, accumulation, total // (micro * accumulation))
    micro = micro or total // (ranks * (accumulation or 1))
    return Batch(micro, total // (micro * ranks), ranks) if micro and total % (micro * ranks) == 0 else None


def advise(old: Batch, ranks: int, micro: int | None = None, *, lightning: bool = False) -> Batch:
    """The batch for `ranks` with the old total, or else the nearest total.

    The micro-batch is the largest that fits, and no larger than `micro` (default: the old one), since memory limits it.
    Under Lightning the accumulation stays as it was if it can: see `lightning_scaling`.
    """
    each = max((2 * old.total + ranks) // (2 * ranks), 1)
    if lightning and not micro and each % old.accumulation == 0:
        return Batch(each // old.accumulation, old.accumulation, ranks)
    size = next(size for size in range(min(micro or old.micro, each, 1 << 20), 0, -1) if each % size == 0)
    return Batch(size, each // size, ranks)


def consequences(old: Batch, new: Batch) -> str | None:
    """What changes for the run when the total does. None if it stays."""
    if new.total == old.total:
        return None
    return (
        f"The global batch changes from {old.total:,} to {new.total:,} samples. A job that finds its place in the data "
        f"from the step count will {'skip' if new.total > old.total else 'repeat'} samples once, and a step holds "
        f"other samples than before. A schedule set in steps now covers {new.total / old.total:.0%} as many samples; "
        "one set in epochs gets another length, so the learning rate jumps."
    )


def lightning_scaling(old: Batch, new: Batch) -> str | None:
    """Lightning divides the loss by the accumulation and so does DeepSpeed, so gradients shrink as it grows."""
    if new.accumulation == old.accumulation:
        return None
    return (
        f"With micro-batch {new.micro} and accumulation {new.accumulation}, multiply the loss by "
        f"{Fraction(new.accumulation, old.accumulation)}: Lightning and DeepSpeed each divide it by the accumulation, "
        "so the gradients would not be on the scale of the saved moments."
    )


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


_SETTINGS = {
    "engine": ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    "trainer": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "accelerate": ("the DataLoader's batch_size", "gradient_accumulation_steps"),
    "lightning": ("the DataLoader's batch_size", "accumulate_grad_batches"),
}


def batch_advice(old: Batch, new: Batch, framework: str) -> Iterator[str]:
    lightning, (micro, accumulation) = framework == "lightning", _SETTINGS[framework]
    if change := consequences(old, new):
        keep = advise(old, new.ranks, None if lightning else new.micro, lightning=lightning)
        aim = "To keep it" if keep.total == old.total else f"These ranks cannot keep it. For {keep.total:,}"
        yield f"{change} {aim}, set {micro} to {keep.micro} and {accumulation} to {keep.accumulation}."
    if lightning and (scaling := lightning_scaling(old, new)):
        yield scaling
