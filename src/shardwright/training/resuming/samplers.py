"""Stand-ins for a loader's sampler or stream, through which one pass starts in the middle."""

from __future__ import annotations

import base64
import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

#: What a sampler's order depends on, besides the epoch and a generator.
_SETTINGS = ("seed", "initial_seed", "batch_size")


class _StandIn:
    inner: Any

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Order(_StandIn):
    """A sampler that notes how each pass was shuffled.

    Attributes:
        once: Gives the next pass in place of the sampler.
        length: Stands for the sampler's own, while it is set.
        drawn: The state of the sampler's generator as the last pass began, if it draws from one.
    """

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.once: Callable[[], Iterable[Any]] | None = None
        self.length: int | None = None
        self.drawn: Any = None

    def __len__(self) -> int:
        return len(self.inner) if self.length is None else self.length

    def __iter__(self) -> Iterator[Any]:
        once, self.once = self.once, None
        if generator := generator_of(self.inner):
            self.drawn = generator.get_state()
        yield from once() if once else self.inner


class StreamRest(_StandIn, IterableDataset):  # type: ignore[misc]
    """A stream without its first samples."""

    def __init__(self, inner: Any, skipped: int) -> None:
        self.inner, self.skipped = inner, skipped

    def __len__(self) -> int:
        return max(len(self.inner) - self.skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.inner, self.skipped, None)


def is_strided(sampler: Any) -> bool:
    """Whether it deals one order to the ranks in turn, whatever their number, as `DistributedSampler` does."""
    return isinstance(sampler, DistributedSampler) and (
        type(sampler).__iter__ is DistributedSampler.__iter__ or type(sampler).__name__ == "DistributedSamplerWrapper"
    )


def generator_of(sampler: Any) -> Any:
    """The one that it shuffles with, unless it seeds that anew for each epoch."""
    if is_strided(sampler):  # Lightning's wrapper holds the script's sampler
        sampler = getattr(sampler.dataset, "_sampler", None)
    if not hasattr(sampler, "generator") or hasattr(sampler, "set_epoch"):
        return None
    return sampler.generator or torch.default_generator


def is_seeded(generator: Any) -> bool:
    """Whether it starts alike in each run. Left alone, torch seeds its default one with 53 random bits."""
    return generator is not torch.default_generator or generator.initial_seed() < 1 << 32


def settings_of(sampler: Any) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if type(value := getattr(sampler, name, None)) is int}


def packed(state: Any) -> str:
    return base64.b64encode(zlib.compress(state.numpy().tobytes())).decode()


def unpacked(state: str) -> Any:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(state))), dtype=torch.uint8)


def replay(sampler: Any, order: Mapping[str, Any], *, all_ranks: bool) -> Iterator[Any]:
    """This epoch's indices as the saved job drew them: the sampler's own, or with `all_ranks` those before the deal."""
    generator, same = generator_of(sampler), sampler
    settings = {name: order[name] for name in settings_of(sampler) if name in order}
    if all_ranks:
        settings |= {"num_replicas": 1, "rank": 0} | dict.fromkeys(("num_samples", "total_size"), len(sampler.dataset))
    if any(getattr(sampler, name) != value for name, value in settings.items()):
        same = copy.copy(sampler)
        vars(same).update(settings)
    if generator is None or "generator" not in order:
        indices: Iterator[Any] = iter(same)
        return indices
    with torch.random.fork_rng(devices=[]):
        generator.set_state(unpacked(order["generator"]))
        return iter(list(same))


def dealt(indices: list[Any], sampler: Any) -> list[Any]:
    """This rank's share, cut or padded as the sampler does it for a whole epoch."""
    ranks = sampler.num_replicas
    each = len(indices) // ranks if sampler.drop_last else -(-len(indices) // ranks)
    return list(islice(cycle(indices), sampler.rank, each * ranks, ranks))
