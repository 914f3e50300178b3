"""What hang reports, logs, heartbeats and progress lines cost a training step.

Two runs of one job differ by more than the 1% that is asked about. So plain and watched jobs are started together and
take turns of a second or so: while one steps, the other and its log writers are held by SIGSTOP. Our timers keep
running meanwhile, so the watched job does two turns' worth of timed work in each of its own: the figures err high.
The target is held against the processor time that watching takes, since step times alone are too noisy to resolve 1%.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.support.measure import Settings
from benchmarks.support.report import Target
from tests.live import devices
from tests.live.harness import Jobs

MODES = ("plain", "watched")
RANKS, TURNS_PER_REPEAT, TURN_SECONDS = 2, 8, 1.0


def run(settings: Settings) -> list[Target]:
    settings.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.work) as name, Jobs(None, Path(name, "run"), Path(name)) as jobs:
        started = {mode: jobs.torchrun(["-m", "benchmarks.watching", mode], RANKS, timeout=1800) for mode in MODES}
        processes = {}
        for mode, job in started.items():
            job.wait_until(lambda mode=mode: len(list(jobs.folder.glob(f"{mode}-*.ready"))) == RANKS)
            processes[mode] = _processes(jobs.folder, mode)
            _signal(processes[mode], signal.SIGSTOP)
        try:
            before = _watching_seconds(jobs.folder, processes["watched"])
            turns = [_turn(processes[mode]) for _ in range(TURNS_PER_REPEAT * settings.repeats) for mode in MODES]
            spent = _watching_seconds(jobs.folder, processes["watched"]) - before
        finally:
            _signal([process for each in processes.values() for process in each], signal.SIGCONT)
        (jobs.folder / "stop").touch()
        for job in started.values():
            job.results()
        ends = {mode: json.loads((jobs.folder / f"{mode}.json").read_text()) for mode in MODES}
        if "[rank 1] loss" not in "".join(file.read_text() for file in jobs.folder.glob("logs/node-*.log")):
            raise RuntimeError("the watched job kept no log")
    plain, watched = ([_step_seconds(ends[mode], turn) for turn in turns[at::2]] for at, mode in enumerate(MODES))
    slower = [100 * (ours / theirs - 1) for ours, theirs in zip(watched, plain, strict=True)]
    return [
        Target("a plain step", 1000 * statistics.median(plain), " ms"),
        Target("a watched step", 1000 * statistics.median(watched), " ms"),
        Target(f"steps slower, mean of {len(slower)} pairs of turns", statistics.mean(slower), "%"),
        Target("standard error of that", statistics.stdev(slower) / len(slower) ** 0.5, "%"),
        Target(
            "processor time of watching", 100 * spent / RANKS / (len(slower) * TURN_SECONDS), "% of a core", at_most=1
        ),
    ]


def _processes(folder: Path, mode: str) -> list[psutil.Process]:
    """The job's ranks, then the log writers that they have started, which are known by the log that they write."""
    ranks = [psutil.Process(json.loads(file.read_text())["pid"]) for file in folder.glob(f"{mode}-*.ready")]
    logs = {str(folder / "logs" / f"rank-{rank}.log") for rank in range(RANKS) if mode == "watched"}
    return ranks + [each for each in psutil.process_iter(["cmdline"]) if logs & set(each.info["cmdline"] or ())]


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        process.send_signal(number)


def _turn(processes: list[psutil.Process]) -> tuple[float, float]:
    _signal(processes, signal.SIGCONT)
    start = time.monotonic()
    time.sleep(TURN_SECONDS)
    end = time.monotonic()
    _signal(processes, signal.SIGSTOP)
    return start, end


def _step_seconds(ends: list[float], turn: tuple[float, float]) -> float:
    inside = [end for end in ends if turn[0] < end < turn[1]]
    return (inside[-1] - inside[0]) / (len(inside) - 1)


def _watching_seconds(folder: Path, processes: list[psutil.Process]) -> float:
    """Of our threads in the ranks, and of the log writers, from the scheduler's own count."""
    ours = {thread for file in folder.glob("watched-*.ready") for thread in json.loads(file.read_text())["threads"]}
    tasks = [
        task
        for index, process in enumerate(processes)
        for task in Path(f"/proc/{process.pid}/task").iterdir()
        if index >= RANKS or int(task.name) in ours
    ]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _job(mode: str) -> None:
    """Short steps and a line printed in each, which is the hard case."""
    devices.start(frameworks=False, timeout=1200)
    import deepspeed
    import torch
    import torch.distributed as dist

    import shardwright

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    config = {"train_micro_batch_size_per_gpu": 1024, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    if mode == "watched":
        shardwright.attach(engine, log_dir="logs", log_each_rank=True, total_steps=10**6)
    batch, ends, stop = torch.randn(1024, 256).to(engine.device), [], torch.zeros(1, device=engine.device)
    while not stop:
        loss = (engine(batch) - batch).square().mean()
        engine.backward(loss)
        engine.step()
        print(f"loss {loss.item():.4f}")
        stop[0] = Path("stop").exists()
        dist.all_reduce(stop)
        ends.append(time.monotonic())
        if len(ends) == 20:
            threads = [each.native_id for each in threading.enumerate() if each.name.startswith("shardwright")]
            Path(f".{mode}-{dist.get_rank()}").write_text(json.dumps({"pid": os.getpid(), "threads": threads}))
            Path(f".{mode}-{dist.get_rank()}").rename(f"{mode}-{dist.get_rank()}.ready")
    if dist.get_rank() == 0:
        Path(f"{mode}.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    _job(sys.argv[1])
