"""``shardwright.save_model`` beside the stock gather and ``save_pretrained``, in one ZeRO-3 job of two ranks."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.support import shape
from benchmarks.support.measure import Figure, Settings
from benchmarks.support.report import Pair, Target, print_figures
from tests.live import devices
from tests.live.harness import Jobs

STOCK, OURS = "stock gather, `save_pretrained`, sync", "`save_model`"


def run(settings: Settings) -> list[Target]:
    settings.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.work) as name, Jobs(None, Path(name, "run"), Path(name)) as jobs:
        jobs.torchrun(["-m", "benchmarks.final_model", settings.repeats], 2, timeout=1800).results()
        samples = json.loads((jobs.folder / "samples.json").read_text())
    figures = {name: Figure([s for s, _ in runs], max(mib for _, mib in runs)) for name, runs in samples.items()}
    print_figures(f"ZeRO-3, {shape.size()} parameters in bf16; memory is the largest rise on a rank", figures)
    pair = Pair("final model", "stock gather", figures[STOCK].seconds, figures[OURS].seconds)
    return [
        Target("speed-up over the stock gather", pair.stock_seconds / pair.seconds, "x", at_least=1, pair=pair),
        Target("extra memory on a rank", figures[OURS].peak_mib, " MiB", at_most=128),
    ]


def _measured(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds until the last rank is done, and the largest rise of resident memory on any, in MiB."""
    import torch
    import torch.distributed as dist

    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    os.sync()
    dist.barrier()
    threading.Thread(target=sample).start()
    start = time.perf_counter()
    work()
    devices.synchronize()
    dist.barrier()
    result = torch.tensor([time.perf_counter() - start, (max(sizes) - sizes[0]) / 2**20], device=devices.own())
    done.set()
    dist.all_reduce(result, dist.ReduceOp.MAX)
    return tuple(result.tolist())


def _job(repeats: int) -> None:
    devices.start(frameworks=False, timeout=1200)
    import torch
    import torch.distributed as dist
    from safetensors.torch import load_file

    import shardwright
    from benchmarks.support.job import make_engine
    from shardwright.storage import disk

    engine, first = make_engine(3), dist.get_rank() == 0

    def stock() -> None:
        state = engine._zero3_consolidated_16bit_state_dict()
        if first:
            engine.module.save_pretrained("stock", state_dict=state)
            disk.sync_file(Path("stock/model.safetensors"))

    contenders = {OURS: lambda: shardwright.save_model(engine, "ours"), STOCK: stock}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name, work in contenders.items():
            samples[name].append(_measured(work))
        if first and repeat == repeats - 1:
            ours, theirs = load_file("ours/model.safetensors"), load_file("stock/model.safetensors")
            if ours.keys() != theirs.keys() or not all(torch.equal(ours[key], theirs[key]) for key in ours):
                raise RuntimeError("the two models differ")
            Path("samples.json").write_text(json.dumps(samples))
        for folder in ("ours", "stock") if first else ():
            shutil.rmtree(folder)
    dist.barrier()


if __name__ == "__main__":
    _job(int(sys.argv[1]))
