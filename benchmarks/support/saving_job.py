"""Times saves inside the benchmarks' job. Under torchrun: ``-m benchmarks.support.saving_job STAGE REPEATS``."""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardwright
from benchmarks.support.job import make_engine, step
from tests.live import devices

OUT = Path("saved")


def timed(work: Callable[[], object]) -> float:
    """Seconds until the slowest rank is done."""
    devices.synchronize()
    dist.barrier()
    start = time.perf_counter()
    work()
    devices.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def clear() -> None:
    if dist.get_rank() == 0:
        for folder in OUT.glob("global_step*"):
            shutil.rmtree(folder)
        os.sync()
    dist.barrier()


def sync_files() -> None:
    for path in sorted([OUT, *OUT.rglob("*")])[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def on_any_rank(true: bool) -> bool:
    flag = torch.tensor(int(true), device=devices.own())
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def saved_bytes() -> int:
    return sum(file.stat().st_size for file in OUT.rglob("*_states.pt"))


def check_last() -> None:
    if dist.get_rank() == 0 and not shardwright.verify(OUT).ok:
        raise RuntimeError("the last background save is damaged")


def measure(stage: int, repeats: int) -> dict[str, list[float]]:
    engine, times = make_engine(stage), defaultdict(list)
    step(engine)
    stock, durable = partial(engine.save_checkpoint, OUT), []
    attachment = shardwright.attach(engine, after_save=lambda _: durable.append(time.perf_counter()))

    def save(*, background: bool) -> float:
        clear()
        durable.clear()
        attachment.options = replace(attachment.options, background=background)
        return timed(partial(engine.save_checkpoint, OUT))

    save(background=True)  # takes the memory
    for _ in range(repeats):
        attachment.wait()
        clear()
        times["stock"].append(timed(stock))
        times["stock synced"].append(times["stock"][-1] + timed(sync_files))
        times["direct"].append(save(background=False))
        times["step"].append(timed(partial(step, engine)))
        times["stall"].append(save(background=True))
        started = time.perf_counter() - times["stall"][-1]
        while on_any_rank(not durable):
            times["step meanwhile"].append(timed(partial(step, engine)))
        times["durable"].append(durable[-1] - started)
    attachment.wait()
    times["bytes"].append(saved_bytes())
    check_last()
    return times


def main(measure: Callable[[int, int], dict[str, list[float]]]) -> None:
    devices.start(frameworks=False, timeout=1200)
    figures = measure(*map(int, sys.argv[1:]))
    if dist.get_rank() == 0:
        Path("times.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(measure)
