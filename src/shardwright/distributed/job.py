"""This process's place in the job: its rank, its node, and which ranks share its disk.

Importing it does not import torch, because a script under `shardwright.run` may have variables to set first.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.distributed.channel import Channel, attempt
from shardwright.distributed.wrapping import require
from shardwright.errors import UsageError
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.sinks import writing

Groups = tuple[tuple[int, ...], ...]


class _DefaultTimeout(float):
    """Seconds that nobody chose, which give way to a process group that allows more."""


DEFAULT_TIMEOUT: float = _DefaultTimeout(1800)


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, unless a handler of the script's will print the record."""

    def emit(self, record: logging.LogRecord) -> None:
        consoles = sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__
        for handler in logging.root.handlers if log.propagate else ():
            prints = isinstance(handler, logging.StreamHandler) and any(handler.stream is each for each in consoles)
            if prints and record.levelno >= handler.level and handler.filter(record):
                return
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"[shardwright] {self.format(record)}\n")
            sys.stderr.flush()


#: Prints on every rank that calls it. `Job.say` prints once.
log = logging.getLogger("shardwright")
log.addHandler(_Console())
log.setLevel(log.level or logging.INFO)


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
    def is_leader(self) -> bool:
        """Whether this rank is the one that commits and deletes on its disk."""
        return self.mine[0] == self.rank


class Job:
    """Get it from `current`. Methods that take a channel must be called by every rank."""

    def __init__(self, dist: Any) -> None:
        require(dist.distributed_c10d, "torch", "_get_default_store")
        require(dist.Store, "torch", "multi_get", "check")
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self.group = weakref.ref(dist.group.WORLD)
        #: The watchdog adds the first rank whose process it finds gone.
        self.gone: set[int] = set()
        self._prefixed = dist.PrefixStore
        # This also keeps rank 0's server alive, if the script destroys its process group early.
        self._store = dist.distributed_c10d._get_default_store()
        self._connection = self._connect()  # torch's own is held for as long as training waits in the store
        self._group_timeout = _group_timeout(dist.group.WORLD, self._store)
        self._attempt = ""
        #: The folder that was last tested, the name of that test, and what it found.
        self._probed: tuple[object, str, Groups] = (None, "", ())
        self._channels: dict[str, Channel] = {}
        self._nodes: Groups | None = None

    def patience(self, timeout: float = DEFAULT_TIMEOUT) -> float:
        """How many seconds a rank waits for the others, given the `timeout` option."""
        return max(float(timeout), self._group_timeout) if isinstance(timeout, _DefaultTimeout) else timeout

    def store(self, name: str) -> Any:
        """A key space in the job's store, on a new connection, for code that blocks in the store."""
        return self._prefixed(self._prefix(name, self.patience()), self._connect())

    def keys(self, name: str, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """The same for code that never blocks there. All share one connection: each costs the host a descriptor."""
        return self._prefixed(self._prefix(name, self.patience(timeout)), self._connection)

    def _connect(self) -> Any:
        return self._store.clone() if hasattr(self._store, "clone") else self._store

    def _prefix(self, name: str, timeout: float) -> str:
        if not self._attempt:
            seats = self._prefixed("shardwright/attempts", self._connection)
            self._attempt = attempt(seats, self.rank, self.world_size, timeout if launcher_hosts_store() else None)
        return f"shardwright/{self._attempt}/{name}"

    def channel(self, name: str = "main", timeout: float | None = None) -> Channel:
        """The channel of this name. "main" is the training thread's; other threads must use names of their own."""
        if name not in self._channels:
            keys = self.keys(name, timeout or DEFAULT_TIMEOUT)
            self._channels[name] = Channel(keys, self.rank, self.world_size, self.patience(), self.gone)
        if timeout is not None:
            self._channels[name].timeout = self.patience(timeout)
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

    def ranks_on_node(self, channel: Channel) -> int:
        """How many this rank's node has."""
        return next(len(ranks) for ranks in self.nodes(channel) if self.rank in ranks)

    def disks(self, folder: Path, channel: Channel, make: Callable[[], None] = lambda: None) -> Disks:
        """Which ranks see the same `folder`. It must be writable, and is created unless `make` does that.

        Each rank leaves a token and looks for the lowest-numbered one. A token that a network filesystem is slow to
        list is still found, because it is looked up by name.
        """
        what = f"testing whether {folder} is shared"

        def recall() -> str:
            make()
            return self._probed[1] if self._probed[0] == _identity(folder) else ""

        def choose(recalled: list[str]) -> tuple[bool, str]:
            return all(recalled) and len(set(recalled)) == 1, os.urandom(4).hex()

        known, name = channel.decide(recall, choose, what)
        if known:  # a token for each rank at each save would load a cluster's metadata server
            return Disks(self._probed[2], self.rank)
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
            groups = channel.decide(look, _grouped, what)
            self._probed = _identity(folder) or object(), name, groups
            return Disks(groups, self.rank)
        finally:
            with contextlib.suppress(OSError):
                (token / str(self.rank)).rmdir()
                token.rmdir()  # succeeds for the last rank on each disk


def _group_timeout(group: Any, store: Any) -> float:
    """The longest that the job's own collectives wait. torch gives the store the same, unless the script made that."""
    allowed = [store.timeout]
    for device in getattr(group, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend shows its options
            allowed.append(group._get_backend(device).options._timeout)
    return float(max(allowed).total_seconds())


def launcher_hosts_store() -> bool:
    """torchrun does. Under `deepspeed` and `srun` the store is in rank 0, and ends with it."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _identity(folder: Path) -> tuple[str, int, int] | None:
    try:
        status = folder.stat()
    except OSError:
        return None
    return os.path.abspath(folder), status.st_dev, status.st_ino


def look_again(folder: Path) -> None:
    """Make this node see what another has done to `folder` and in it.

    An NFS client remembers for up to a minute that a name was absent, unless the folder that holds it is opened.
    """
    for each in (folder.parent, folder):
        with contextlib.suppress(OSError):
            os.close(os.open(each, os.O_RDONLY | os.O_DIRECTORY))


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
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())


def current() -> Job:
    """The running job. It outlives the process group, for a save that is still being written."""
    global _current
    if not started():
        if _current:
            return _current
        raise UsageError("the job has no process group", advice="Make this call while DeepSpeed is initialised.")
    dist = sys.modules["torch.distributed"]
    if _current is None or _current.group() is not dist.group.WORLD:
        _current = Job(dist)
    return _current
