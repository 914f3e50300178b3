"""This process's place in the job: its rank, its node, and which ranks share its disk."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwright.errors import UsageError
from shardwright.storage.commit import SCRATCH_MARK
from shardwright.storage.sinks import writing
from shardwright.training.channel import Channel
from shardwright.training.wrapping import require

Groups = tuple[tuple[int, ...], ...]


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"[shardwright] {self.format(record)}\n")
            sys.stderr.flush()


#: Prints on every rank that calls it. `Job.say` prints once.
log = logging.getLogger("shardwright")
log.addHandler(_Console())
log.setLevel(log.level or logging.INFO)
log.propagate = False


class Disks(NamedTuple):
    """The ranks, grouped by the filesystem on which they find some folder."""

    groups: Groups
    rank: int

    @property
    def shared(self) -> bool:
        return len(self.groups) == 1

    @property
    def mine(self) -> tuple[int, ...]:
        return next(group for group in self.groups if self.rank in group)

    @property
    def keeper(self) -> bool:
        """Whether this rank is the one that commits and deletes on its disk."""
        return self.mine[0] == self.rank


class Job:
    """Get it from `current`. Methods that take a channel must be called by every rank."""

    def __init__(self, store: Any) -> None:
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self.group = weakref.ref(dist.group.WORLD)
        self._store = store  # also keeps rank 0's server alive, if the script destroys its process group early
        self._channels: dict[str, Channel] = {}
        self._nodes: Groups | None = None

    def store(self, name: str) -> Any:
        """A key space of its own in the job's store, on a new connection if this torch can make one."""
        store = self._store.clone() if hasattr(self._store, "clone") else self._store
        return dist.PrefixStore(f"shardwright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}", store)

    def channel(self, name: str = "main", timeout: float | None = None) -> Channel:
        """The channel of this name. "main" is the training thread's; other threads must use names of their own."""
        if name not in self._channels:
            self._channels[name] = Channel(self.store(name), self.rank, self.world_size, 1800.0)
        if timeout is not None:
            self._channels[name].timeout = timeout
        return self._channels[name]

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Log on rank 0 only."""
        if self.rank == 0:
            log.log(level, "%s", message)

    def nodes(self, channel: Channel) -> Groups:
        """The ranks of each node. Only the first call talks to the other ranks."""
        if self._nodes is None:
            self._nodes = channel.decide(node_name, _grouped, "finding the job's nodes")
        return self._nodes

    def disks(self, folder: Path, channel: Channel) -> Disks:
        """Which ranks see the same `folder`. Creates it if need be, so it must be writable.

        Each rank leaves a token and looks for the lowest-numbered one. A token that a network filesystem is slow to
        list is still found, because it is looked up by name.
        """
        what = f"testing whether {folder} is shared"
        name = channel.decide(lambda: os.urandom(4).hex(), lambda names: names[0], what)
        heads = [ranks[0] for ranks in self.nodes(channel)]
        token = folder / f"{SCRATCH_MARK}probe-{name}"

        def leave() -> None:
            with writing(folder):
                os.makedirs(token / str(self.rank), exist_ok=True)

        def look() -> int:
            with writing(folder):
                listed = [int(entry) for entry in os.listdir(token)]
            lowest = min([self.rank, *listed])
            return next((rank for rank in heads if rank < lowest and (token / str(rank)).exists()), lowest)

        try:
            channel.together(leave, what)
            return Disks(channel.decide(look, _grouped, what), self.rank)
        finally:
            with contextlib.suppress(OSError):
                (token / str(self.rank)).rmdir()
                token.rmdir()  # succeeds for the last rank on each disk


def node_name() -> str:
    """The same for all ranks that one launcher started on one machine, and different for all others."""
    numbers = (os.environ.get(name) for name in ("GROUP_RANK", "CROSS_RANK", "NODE_RANK", "SLURM_NODEID"))
    return f"{socket.gethostname()}/{next(filter(None, numbers), '0')}"


def _grouped(keys: Sequence[Hashable]) -> Groups:
    groups: dict[Hashable, list[int]] = {}
    for rank, key in enumerate(keys):
        groups.setdefault(key, []).append(rank)
    return tuple(map(tuple, groups.values()))


_current: Job | None = None


def started() -> bool:
    """Whether the ranks have joined their process group. Lightning does that only inside `fit`."""
    return bool(dist.is_available() and dist.is_initialized())


def current() -> Job:
    """The running job. It outlives the process group, for a save that is still being written."""
    global _current
    if not started():
        if _current:
            return _current
        raise UsageError("the job has no process group", advice="Make this call while DeepSpeed is initialised.")
    if _current is None or _current.group() is not dist.group.WORLD:
        require(dist.distributed_c10d, "torch", "_get_default_store")
        _current = Job(dist.distributed_c10d._get_default_store())
    return _current
