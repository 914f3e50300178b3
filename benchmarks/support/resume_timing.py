"""Time and memory of a call that all ranks of a job make."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from tests.live import devices


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds until every rank has finished, and the most MiB that any rank added to its memory on the way."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _mebibytes("VmRSS")
    devices.synchronize()
    dist.barrier()
    start = time.perf_counter()
    work()
    devices.synchronize()
    dist.barrier()
    seconds, added = time.perf_counter() - start, torch.tensor(_mebibytes("VmHWM") - before, device=devices.own())
    dist.all_reduce(added, dist.ReduceOp.MAX)
    return seconds, added.item()


def _mebibytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
