"""A gloo group of our own, beside whatever backend the job has. torch's `new_group` is never told of it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.distributed.wrapping import require
from shardwright.errors import ShardwrightError

WHAT = "connecting the ranks"


def connect(job: Job, channel: Channel) -> Any:
    """Collective. The group has `send`, `recv` and `recv_anysource`, for tensors on the CPU."""
    store = job.store("link-" + channel.decide(lambda: os.urandom(8).hex(), lambda names: names[0], WHAT))
    address, timeout = own_address(channel), timedelta(seconds=channel.timeout)
    group = channel.together(lambda: gloo_group(store, job.rank, job.world_size, address, timeout), WHAT)
    store.delete_key(f"0/{job.rank}")  # gloo leaves its addresses in the store, and replicas connect at each save
    return group


def gloo_group(store: Any, rank: int, size: int, address: str | None, timeout: timedelta) -> Any:
    """Every rank calls this, with its `own_address`."""
    gloo: Any = dist.ProcessGroupGloo
    require(gloo, "torch", "_Options", "create_device", "create_default_device")
    _allow_descriptors(2 * size + 1024)
    options = gloo._Options()
    try:
        options._devices, options._timeout = _devices(gloo, address), timeout
        return gloo(store, rank, size, options)
    except RuntimeError as error:
        raise ShardwrightError(
            f"the ranks cannot reach each other over gloo: {reason(error)}",
            advice="Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes.",
            code="link-lost",
        ) from error


def own_address(channel: Channel) -> str | None:
    """Collective: the address from which this node reaches the job's first one.

    gloo's own choice is that of the host's name, which on Debian and Ubuntu is a loopback address. NCCL does not mind,
    so the job may never have noticed. The first node, for the same reason, takes its route to another one.
    """
    mine = _source_address(os.environ.get("MASTER_ADDR", ""))
    other = channel.decide(lambda: mine, _first_outer, WHAT)
    return _source_address(other) if other and not _first_outer([mine]) else mine


def reason(error: Exception) -> str:
    """gloo starts with its own source file, and ends with guesses."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].partition(". ")[0][:200]


def _devices(gloo: Any, address: str | None) -> list[Any]:
    # Pairs that connect on first use cannot listen to all ranks.
    eager = {"lazy_init": False} if "TORCH_GLOO_LAZY_INIT" in os.environ else {}
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=interfaces.split(",")[0], **eager)]
    return [gloo.create_device(hostname=address, **eager) if address else gloo.create_default_device(**eager)]


def _source_address(host: str) -> str | None:
    """Connecting a UDP socket only looks up the route: nothing is sent."""
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def _first_outer(addresses: list[str | None]) -> str | None:
    return next((each for each in addresses if each and not ipaddress.ip_address(each).is_loopback), None)


def _allow_descriptors(count: int) -> None:
    """A group has a socket for each rank, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))
