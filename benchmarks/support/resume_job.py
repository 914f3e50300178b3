"""Times loads inside one job. Under torchrun: ``-m benchmarks.support.resume_job STAGE SAME OTHER REPEATS``."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright
from benchmarks.support.job import make_engine
from benchmarks.support.resume_timing import timed
from shardwright.checksums import crc32
from tests.live import devices

STOCK, OURS, ELASTIC = "stock `load_checkpoint`", "attached", "attached, saved at the other stage"


def _tensors(engine: Any) -> list[Any]:
    state = engine.basic_optimizer.state
    weights = [getattr(param, "ds_tensor", param) for param in engine.module.parameters()]
    return [*weights, *state, *(each[key] for each in state.values() for key in ("exp_avg", "exp_avg_sq"))]


def main(stage: int, same: str, other: str, repeats: int) -> None:
    devices.start(frameworks=False, timeout=600)
    engine = make_engine(stage)
    stock = engine.load_checkpoint
    shardwright.attach(engine)
    loads = {
        ELASTIC: lambda: engine.load_checkpoint(other),
        STOCK: lambda: stock(same),
        OURS: lambda: engine.load_checkpoint(same),
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in loads}
    checksums = {}
    for _ in range(repeats):
        for name, load in loads.items():
            for tensor in _tensors(engine):
                tensor.detach().zero_()
            engine.basic_optimizer.state.clear()  # as in a job that has just started
            samples[name].append(timed(load))
            checksums[name] = [crc32(x.detach().flatten().view(torch.uint8).cpu().numpy()) for x in _tensors(engine)]
        if checksums[OURS] != checksums[STOCK]:
            raise RuntimeError("the two loads left different tensors")
    if dist.get_rank() == 0:
        Path("samples.json").write_text(json.dumps(samples))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
