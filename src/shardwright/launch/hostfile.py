"""Which machines a job runs on: DeepSpeed hostfiles and SLURM node lists."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from shardwright.errors import ShardwrightError, UnsupportedError
from shardwright.storage.documents import UserText, read_user_text

MAX_HOSTS = 65_536

# Never with a leading dash, which ssh would take for an option.
_NAME = re.compile(r"[\w:][\w.@:%-]*")
_ENTRY = re.compile(
    r"(?P<names>(?:[^\s,;=\[\]]|\[[\d,-]+\])+?)"
    r"(?:(?:[\s,;]+(?:slots?|gpus?)\s*[=:]?\s*|[\s,;]+)(?P<slots>\d{1,6})(?:\s+[\w-]+=\S+)*)?[\s,;]*",
    re.IGNORECASE,
)
_AS_DEEPSPEED_READS = re.compile(r"(\S+)\s+slots=(\d{1,6})")
_HOW = "Write one line for each machine, such as: node1 slots=8"


@dataclass(frozen=True)
class Host:
    """A machine, and how many processes it takes, if the file says."""

    name: str
    slots: int | None = None


@dataclass(frozen=True)
class HostfileLine:
    """One line of a hostfile.

    Attributes:
        standard: Whether DeepSpeed reads the line as we do. It takes only `NAME slots=N`.
    """

    line: int
    text: str
    hosts: tuple[Host, ...]
    standard: bool


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """The hosts in the file's order, each once, as its first line gives it.

    Besides DeepSpeed's `node1 slots=8`, a line may be `node1`, `node1:8`, `node1 slots = 8` or `node[1-4] slots=8`.
    """
    hosts: dict[str, Host] = {}
    for entry in hostfile_entries(read_user_text(path, "hostfile")):
        for host in entry.hosts:
            hosts.setdefault(host.name, host)
    return list(hosts.values())


def hostfile_entries(source: UserText) -> list[HostfileLine]:
    """Every line that is neither blank nor a comment."""
    entries, count = [], 0
    for number, line in enumerate(source.text.split("\n"), 1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        match = _ENTRY.fullmatch(re.sub(r"^([^:\s]+):(?=\d+$)", r"\1 ", text)) if len(text) < 1000 else None
        names = _expand(match["names"], source.path) if match else None
        if not match or not names:
            raise ShardwrightError(
                f"line {number} is not a host with its slots: {text[:80]!r}",
                file=source.path,
                advice=_HOW,
                code="hostfile",
            )
        _limit(count := count + len(names), source.path)
        hosts = tuple(Host(name, int(match["slots"]) if match["slots"] else None) for name in names)
        theirs = _AS_DEEPSPEED_READS.match(line.strip())
        standard = theirs is not None and hosts == (Host(theirs[1], int(theirs[2])),)
        entries.append(HostfileLine(number, line.strip(), hosts, standard))
    if not entries:
        raise ShardwrightError("names no host", file=source.path, advice=_HOW, code="hostfile")
    return entries


def slurm_hosts(environ: Mapping[str, str] = os.environ) -> list[str]:
    """The nodes of the current SLURM allocation, in order, or none outside one."""
    variables = [name for name in ("SLURM_JOB_NODELIST", "SLURM_NODELIST") if environ.get(name, "").strip()][:1]
    # In a heterogeneous job, that is only the first component.
    variables += sorted(name for name in environ if name.startswith("SLURM_JOB_NODELIST_HET_GROUP_"))
    return list(dict.fromkeys(host for name in variables for host in expand_hosts(environ[name], name)))


def expand_hosts(nodes: str, origin: str = "the node list") -> list[str]:
    """Every name in a list such as `node[01-03,7],gpu-a`. `origin` names the list in errors."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", nodes):
        names = _expand(pattern, origin)
        if not names:
            raise ShardwrightError(
                f"{pattern[:80]!r} is not a node or a range of nodes",
                file=origin,
                advice="Write it as SLURM does, such as node[01-03,7],gpu-a.",
                code="hostfile",
            )
        hosts += names
        _limit(len(hosts), origin)
    return list(dict.fromkeys(hosts))


def _expand(pattern: str, origin: str) -> list[str] | None:
    """None if the pattern is malformed."""
    choices: list[list[str]] = []
    for index, part in enumerate(re.split(r"\[([^\[\]]*)\]", pattern)):
        if index % 2 == 0:
            choices.append([part])
            continue
        numbers: list[str] = []
        for span in part.split(","):
            match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
            if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
                return None
            _limit(len(numbers) + last - first + 1, origin)
            numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
        choices.append(numbers)
        _limit(math.prod(map(len, choices)), origin)
    names = ["".join(parts) for parts in product(*choices)]
    return names if _NAME.fullmatch(names[0]) else None


def _limit(count: int, origin: str) -> None:
    if count > MAX_HOSTS:
        raise UnsupportedError(f"names more than {MAX_HOSTS:,} hosts", file=origin, advice="Check its ranges.")
