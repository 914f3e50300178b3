"""Under `torchrun` or `srun`, the processes that run a command form a team."""

from __future__ import annotations

import contextlib
import os
import pickle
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
    place = place_in_launch(os.environ)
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


def place_in_launch(environ: Mapping[str, str]) -> tuple[int, int] | None:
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


def name_rendezvous() -> None:
    """Set MASTER_ADDR and MASTER_PORT where the launcher has not, as srun does not."""
    if "MASTER_ADDR" not in os.environ:
        from shardwright.launch.hostfile import expand_hosts

        os.environ["MASTER_ADDR"] = expand_hosts(os.environ.get("SLURM_STEP_NODELIST", "localhost"))[0]
    step = 31 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(20_000 + step % 10_000))


@contextlib.contextmanager
def _process_group(rank: int, size: int) -> Iterator[Communicator]:
    try:
        import torch
        import torch.distributed as dist
    except ImportError:
        cause = f"was started as {size} processes, and sharing the work takes torch"
        raise ShardwrightError(cause, file="shardwright", advice="Install torch, or start one process.") from None

    from shardwright.cluster import network
    from shardwright.distributed.channel import Channel

    name_rendezvous()
    with _talking():
        store = next(dist.rendezvous("env://", rank, size, timeout=_TO_MEET))[0]
        store = dist.PrefixStore(f"shardwright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        channel = Channel(dist.PrefixStore("addresses", store), rank, size, _TO_MEET.total_seconds())
        address = network.own_address(channel)
        # A group has one timeout, so the first only shows that the processes can connect.
        groups = [
            network.gloo_group(dist.PrefixStore(name, store), rank, size, address, timeout)
            for name, timeout in (("meet", _TO_MEET), ("work", _TO_FINISH))
        ]

    def gather(mine: Any) -> list[Any]:
        each = [torch.empty_like(mine) for _ in range(size)]
        groups[-1].allgather([each], [mine]).wait()
        return each

    def exchange(value: Any) -> list[Any]:
        data = pickle.dumps(value)
        with _talking():
            longest = int(max(gather(torch.tensor([len(data)]))))
            padded = gather(torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8))
        return [pickle.loads(each.numpy()) for each in padded]

    try:
        yield Communicator(rank, size, exchange)
    finally:
        groups.clear()


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = f"lost touch with the other processes: {str(error).splitlines()[0][:200]}"
        advice = "See whether one of them was killed, and that they can reach MASTER_ADDR."
        raise ShardwrightError(cause, advice=advice, code="peer-lost") from error
