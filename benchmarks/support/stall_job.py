"""Times saves between steps that only sleep. Under torchrun: ``-m benchmarks.support.stall_job STAGE REPEATS``."""

import itertools
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import shardwright
from benchmarks import stall
from benchmarks.support.job import make_engine, step
from benchmarks.support.saving_job import OUT, check_last, clear, main, on_any_rank, saved_bytes, timed
from shardwright.backends.deepspeed.resting import Resting
from shardwright.backends.deepspeed.saving import collect_files
from shardwright.training.saving import taking
from shardwright.training.saving.buffers import Buffers
from shardwright.training.saving.snapshot import take_apart
from tests.live import devices


def iteration(engine: Any) -> float:
    return timed(lambda: time.sleep(stall.PASSES) or engine.optimizer.step())


def call_time(call: Callable[[], object]) -> tuple[float, float]:
    """The seconds that the slowest rank spends in the call, and those until all have met again."""
    own = []

    def work() -> None:
        start = time.perf_counter()
        call()
        own.append(time.perf_counter() - start)

    met, slowest = timed(work), torch.tensor(own, device=devices.own())
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item(), met


def plain_copy(engine: Any, stock: Callable[[], object], targets: list[Any]) -> float:
    """``copy_`` of each storage of a save, into host memory that has been touched before, pinned on a GPU.

    The first call fills `targets`. No source is kept, since a save would see it as a view and copy that state at once.
    """
    sources: list[Any] = []
    collect_files(engine, stock, lambda state, _: sources.extend(take_apart(state)[1]))
    if not targets:
        targets += [torch.zeros_like(source, device="cpu", pin_memory=source.is_cuda) for source in sources]
    return timed(lambda: [target.copy_(source) for target, source in zip(targets, sources, strict=True)])


def measure(stage: int, repeats: int) -> dict[str, list[float]]:
    engine, times, durable = make_engine(stage), defaultdict(list), threading.Event()
    step(engine)
    stock, targets = partial(engine.save_checkpoint, OUT), []
    times["copy"].append(plain_copy(engine, stock, targets))
    unwritten = partial(collect_files, engine, stock, lambda *_: None)
    times["floor"] = [call_time(unwritten)[0] for _ in range(3)]
    engine.optimizer.step = partial(time.sleep, stall.STEP)
    usual = statistics.median(iteration(engine) for _ in range(3))
    start = time.perf_counter()
    attachment = shardwright.attach(engine, background=True, after_save=lambda _: durable.set())
    times["preparing"].append(time.perf_counter() - start + sum(iteration(engine) - usual for _ in range(stall.AHEAD)))

    def save(row: str) -> None:
        clear()
        durable.clear()
        call, lost = call_time(partial(engine.save_checkpoint, OUT))
        while on_any_rank(not durable.is_set()):
            lost += iteration(engine) - usual
        attachment.wait()
        times[f"call: {row}"].append(call)
        times[f"lost: {row}"].append(lost)

    save(stall.FIRST)
    times["bytes"].append(size := saved_bytes())
    for _ in range(repeats):
        times["copy"].append(plain_copy(engine, stock, targets))
        save(stall.LATER)
        with mock.patch.object(taking, "resting", return_value=Resting([], [])):
            save(stall.AT_ONCE)
    targets.clear()
    for row, part in ((stall.ENOUGH, 1.02), (stall.HALF, 0.5)):
        taking.buffers = Buffers()
        spare = itertools.chain([int(part * size)], itertools.repeat(0))  # the first save takes it all
        with mock.patch.object(taking, "spare_memory", partial(next, spare)):
            for _ in range(repeats):
                save(row)
    check_last()
    attachment.options = replace(attachment.options, background=False)
    for _ in range(repeats):
        save(stall.DIRECT)
    return times


if __name__ == "__main__":
    main(measure)
