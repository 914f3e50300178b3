"""How much host memory the ranks of a node may take for a background save."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil  # type: ignore[import-untyped, unused-ignore]

_SHARE = 0.8  # of the free memory; the rest is for the page cache and for training's own growth


class Need(NamedTuple):
    """The bytes that one rank lacks.

    Attributes:
        spare: What it finds free on its node.
        at_once: For what is copied while training waits. Without them, training waits for the disk.
        later: For the rest.
    """

    node: str
    spare: int
    at_once: int
    later: int


class Share(NamedTuple):
    """The part of each kind of need that a node's ranks get, and the bytes that each may take beyond it."""

    at_once: float
    later: float
    extra: int

    def of(self, need: Need) -> int:
        return int(need.at_once * self.at_once + need.later * self.later) + self.extra


class Shares(NamedTuple):
    """Every rank is sent this, so it names only the nodes that are short."""

    short: dict[str, Share]
    extra: int

    def of(self, need: Need) -> int:
        return self.short.get(need.node, Share(1, 1, self.extra)).of(need)


def share_out(needs: Sequence[Need]) -> Shares:
    nodes: dict[str, list[Need]] = defaultdict(list)
    for need in needs:
        nodes[need.node].append(need)
    short, extras = {}, []
    for node, ranks in nodes.items():
        spare = min(rank.spare for rank in ranks)
        at_once, later = sum(rank.at_once for rank in ranks), sum(rank.later for rank in ranks)
        if spare >= at_once + later:
            extras.append((spare - at_once - later) // len(ranks))
        elif spare >= at_once:
            short[node] = Share(1, (spare - at_once) / later, 0)
        else:
            short[node] = Share(spare / at_once, 0, 0)
    return Shares(short, min(extras, default=0))


def spare_memory() -> int:
    return int(_SHARE * available_memory())


def available_memory(proc: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """What this machine has free, or less where SLURM or a container sets a limit."""
    free = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        for line in proc.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                inside = Path(path.lstrip("/"))
                top = groups / "memory" if controllers else groups
                free += _room_in([top / folder for folder in (inside, *inside.parents)], first=bool(controllers))
    return max(min(free), 0)


def _room_in(folders: list[Path], *, first: bool) -> Iterator[int]:
    """What each control group has left, counting its page cache as free. `first` means cgroup version 1."""
    limit, usage = ("limit_in_bytes", "usage_in_bytes") if first else ("max", "current")
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            room = int((folder / f"memory.{limit}").read_text()) - int((folder / f"memory.{usage}").read_text())
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = (figures.get(f"{'total_' * first}{kind}_file", 0) for kind in ("active", "inactive"))
            yield room + sum(map(int, cache))
