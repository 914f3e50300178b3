"""The global batch of a save, and how another number of ranks can keep it."""

from __future__ import annotations

from dataclasses import dataclass

from shardwright.checkpoint.conventions import ACCELERATE, ENGINE, Framework
from shardwright.checkpoint.state import Header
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

    @property
    def width(self) -> int:
        """The samples that all ranks take at a time."""
        return self.micro * self.ranks

    def deals_like(self, other: Batch) -> bool:
        """Whether each rank gets the same micro-batches, however many make a step."""
        return (self.ranks, self.micro) == (other.ranks, other.micro)

    def steps(self, samples: int, drop_last: bool = False) -> int:
        """How many it takes to go through that many samples. The last may be short."""
        batches = samples // self.width if drop_last else -(-samples // self.width)
        return -(-batches // self.accumulation)

    def __str__(self) -> str:
        return f"{pluralize(self.ranks, 'rank')} x micro-batch {self.micro} x accumulation {self.accumulation}"


def global_batch(header: Header, micro: int | None = None) -> int | None:
    """The samples in one step: as configured, or else as the counters imply. `micro` stands in for the setting."""
    total, configured_micro, accumulation = header.batch_settings
    if total:
        return total
    if micro := configured_micro or (micro if any(header.batch_settings) else None):
        return micro * (accumulation or 1) * (header.world_size or 1)
    samples, step = header.samples, header.step
    return samples // step if samples and step and samples > 0 < step and samples % step == 0 else None


def saved_batch(header: Header, micro: int | None = None) -> Batch | None:
    """How the job made its batch, or None if the save cannot tell.

    Without a config the counters give only the total. It then counts as one micro-batch, unless `micro` is known.
    """
    total, ranks = global_batch(header, micro), max(header.world_size or 1, 1)
    micro, accumulation = header.batch_settings[1] or micro, header.batch_settings[2]
    if not total:
        return None
    if micro and accumulation and total % (micro * accumulation) == 0:  # sequence-parallel ranks share their samples
        return Batch(micro, accumulation, total // (micro * accumulation))
    micro = micro or total // (ranks * (accumulation or 1))
    return Batch(micro, total // (micro * ranks), ranks) if micro and total % (micro * ranks) == 0 else None


def advise(
    old: Batch, ranks: int, micro: int | None = None, *, total: int | None = None, lightning: bool = False
) -> Batch:
    """The batch for `ranks` with `total` (default: the old one), or else the nearest total.

    The micro-batch is the largest that fits, and no larger than `micro` (default: the old one), since memory limits it.
    Under Lightning the accumulation stays as it was if it can, because the scale of the gradients depends on it.
    """
    each = max((2 * (total or old.total) + ranks) // (2 * ranks), 1)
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


def batch_advice(old: Batch, new: Batch, framework: Framework) -> str | None:
    """What to tell an attached job whose global batch is not the saved one, in its own framework's words."""
    if new.total == old.total:
        return None
    keep, (micro, accumulation) = advise(old, new.ranks, new.micro), framework.batch_settings
    change = f"The global batch changes from {old.total:,} to {new.total:,} samples."
    if framework in (ENGINE, ACCELERATE):
        change += " The script must take its place in the data from samples_seen, and not from the step."
    aim = "To keep it" if keep.total == old.total else f"These ranks cannot keep it. For {keep.total:,}"
    return f"{change} {aim}, set {micro} to {keep.micro} and {accumulation} to {keep.accumulation}."
