"""Under `torchrun` or `srun`, the processes that run a command form a team."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.transfer.communicator import COMMUNICATOR, Communicator

_TO_MEET = timedelta(minutes=5)
_TO_FINISH = timedelta(hours=24)  # a rank with no files waits for the slowest; one that dies is noticed at once


@contextlib.contextmanager
def launched_together() -> Iterator[Communicator]:
    """Inside the block, operations share their work with the launcher's other processes, if there are any."""
    place = _place_in_launch(os.environ)
    if place is None:
        yield COMMUNICATOR.get()
        return
    with _process_group(*place) as comm:
        token = COMMUNICATOR.set(comm)
        try:
            with comm.together():
                yield comm
        finally:
            COMMUNICATOR.reset(token)


def _place_in_launch(environ: Mapping[str, str]) -> tuple[int, int] | None:
    for rank, size, sign in (
        ("RANK", "WORLD_SIZE", "MASTER_ADDR"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"),
    ):
        if environ.get(rank, "").isdecimal() and environ.get(size, "").isdecimal() and sign in environ:
            alone = int(environ[size]) < 2 or _inherited(f"{rank}={environ[rank]}")
            return None if alone else (int(environ[rank]), int(environ[size]))
    return None


def _inherited(setting: str) -> bool:
    """A command that one rank of a training job starts has that rank's variables, and no team to wait for."""
    try:
        return setting.encode() in Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return False


@contextlib.contextmanager
def _process_group(rank: int, size: int) -> Iterator[Communicator]:
    try:
        import torch.distributed as dist
    except ImportError:
        cause = f"was started as {size} processes, and sharing the work takes torch"
        raise ShardwrightError(cause, file="shardwright", advice="Install torch, or start one process.") from None

    if "MASTER_ADDR" not in os.environ:
        from shardwright.launch.hostfile import expand_hosts

        os.environ["MASTER_ADDR"] = expand_hosts(os.environ.get("SLURM_STEP_NODELIST", "localhost"))[0]
    step = 31 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(20_000 + step % 10_000))

    def exchange(value: Any) -> list[Any]:
        values = [None] * size
        with _talking():
            dist.all_gather_object(values, value, group=group)
        return values

    with _talking():
        dist.init_process_group("gloo", rank=rank, world_size=size, timeout=_TO_MEET)
        group = dist.new_group(timeout=_TO_FINISH)
    try:
        yield Communicator(rank, size, exchange)
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = f"lost touch with the other processes: {str(error).splitlines()[0][:200]}"
        advice = "See whether one of them was killed, and that they can reach MASTER_ADDR."
        raise ShardwrightError(cause, advice=advice, code="peer-lost") from error
