"""How fast all ranks together copy to the host, write and read, by the code that saves and resumes use."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardwright.distributed import job as jobs
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import FileSink, Sink
from shardwright.tensors import Source
from shardwright.text import format_size
from shardwright.training.saving.buffers import Buffers
from shardwright.training.saving.memory import spare_memory
from shardwright.training.saving.snapshot import TensorBytes
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Stored

SIZE = 128 << 20
#: Of a save: a 16-bit weight, its master and Adam's two moments.
BYTES_PER_PARAMETER = 14


def report(folder: Path, device: Any, parameters: float, say: Callable[[str], None]) -> str:
    """Collective. Says what the speeds imply for a model of this size, and returns the speeds."""
    job = jobs.current()
    channel, file = job.channel(), folder / f"speed-{job.rank}"
    ranks_on_node = job.ranks_on_node(channel)

    def rate(work: Callable[[], object]) -> float:
        def timed() -> float:
            start = time.monotonic()
            work()
            return time.monotonic() - start

        channel.gather(None, "measuring")
        return float(job.world_size * SIZE / channel.decide(timed, lambda seconds: max(seconds), "measuring"))

    data, buffers = torch.randint(256, (SIZE,), dtype=torch.uint8, device=device), Buffers()
    copies: list[Source] = []

    def copy() -> None:
        buffers.reset()
        buffers.allow(spare_memory() // ranks_on_node)
        copies[:] = buffers.copy([data]) or [TensorBytes(data)]

    def forget() -> None:
        with file.open("rb") as stream:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    rate(copy)  # the first time, the buffers are allocated too
    copying = rate(copy)
    writing = rate(lambda: run([CopyItem(copies[0], FileSink(file, file))]))
    channel.together(forget, "measuring")
    reading = rate(lambda: run([CopyItem(Stored.whole(LocalPath(file)), Sink())]))

    size = BYTES_PER_PARAMETER * parameters
    say(f"A model of {parameters:,.0f} parameters saves {format_size(size)}. On these ranks:")
    say(f"  a direct save stalls training for {size / writing:,.1f} s")
    say(f"  a background save copies for {size / copying:,.1f} s, and is durable {size / writing:,.1f} s later")
    say(f"  a resume reads for {size / reading:,.1f} s")
    rates = {"copy": copying, "write": writing, "read": reading}
    return ", ".join(f"{what} {format_size(rate)}/s" for what, rate in rates.items())
