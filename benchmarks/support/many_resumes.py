"""What single ranks of a large job open and read, to resume from a save of another number of ranks."""

import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import shardwright
from benchmarks.support.synthetic import write_checkpoint
from shardwright.formats.deepspeed.reader import read_state
from shardwright.formats.deepspeed.shares import as_reader
from shardwright.formats.deepspeed.zero3 import piece
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import Sink
from shardwright.transfer.executor import CopyItem, run

_REAL = Path(__file__).parents[2] / "examples" / "tiny-run" / "checkpoint-3"
_SHAPES = {f"layers.{number}.weight": (768, 512) for number in range(10)}
_SAMPLE = 3


class Cost(NamedTuple):
    files: float
    opens: float
    bytes: float
    seconds: float


def saves(scratch: Path, world_sizes: Iterable[int]) -> dict[int, Path]:
    """The tag folder of one small model for each."""
    write_checkpoint(scratch / "two", _REAL, _SHAPES)
    found = {}
    for ranks in world_sizes:
        shardwright.reshard(scratch / "two", scratch / str(ranks), world_size=ranks)
        found[ranks] = scratch / str(ranks) / (_REAL / "latest").read_text()
    return found


def resume(folder: Path, ranks: int, *, divided: bool) -> Cost:
    costs = [_one(folder, ranks * number // (_SAMPLE + 1), ranks, divided) for number in range(1, _SAMPLE + 1)]
    return Cost(*map(statistics.mean, zip(*costs, strict=True)))


def _one(folder: Path, rank: int, ranks: int, divided: bool) -> Cost:
    """The headers and the rank's own pieces. The pass in which one rank checksums each file is left out."""
    opened: Counter[str] = Counter()
    sizes: list[int] = []

    def counting_open(path: Any, *args: Any, inner: Any = os.open, **kwargs: Any) -> Any:
        opened[str(path)] += 1
        return inner(path, *args, **kwargs)

    def counting_read(*args: Any, inner: Any = os.preadv) -> Any:
        sizes.append(count := inner(*args))
        return count

    start = time.perf_counter()
    with mock.patch.multiple(os, open=counting_open, preadv=counting_read):
        with as_reader(rank, ranks) if divided else contextlib.nullcontext():
            trained = read_state(LocalPath(folder)).optimizer
        tensors = [*trained.masters.values(), *(each for state in trained.state.values() for each in state.values())]
        run([CopyItem(piece(each.source, 4, ranks, rank), Sink()) for each in tensors], finish_checks=False)
    return Cost(len(opened), opened.total(), sum(sizes), time.perf_counter() - start)
