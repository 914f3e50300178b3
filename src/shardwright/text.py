"""Sizes, ranks, names and commands as text for people."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable
from itertools import groupby, islice

from shardwright.errors import UsageError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def printable(text: object) -> str:
    """One line in which nothing can steer a terminal: control characters become visible escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def command(*words: object) -> str:
    """A `shardwright` command line that is safe to paste into a shell."""
    return shlex.join(["shardwright", *map(str, words)])


def parse_size(size: int | str) -> int:
    """Bytes from 1000, "5GB" or "512 MiB"."""
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        power = " kmgt".index((match[2] or " ").lower())
        count = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if count > 0:
            return count
    raise UsageError(f"{size!r} is not a size", advice="Write it as 5GB, 512MiB or a number of bytes.")


def format_size(size: float) -> str:
    """Bytes in decimal units, as disks are sold."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_ranks(ranks: Iterable[int]) -> str:
    """Runs of ranks, as in "0-7, 9"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def named_ranks(ranks: Collection[int]) -> str:
    """As in "rank 3" and "ranks 0-7, 9"."""
    return f"rank{'s' * (len(ranks) > 1)} {format_ranks(ranks)}"


def abbreviate(names: Collection[object], most: int = 3) -> str:
    """The first few of a list, and how many follow."""
    shown = ", ".join(map(str, islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def pluralize(count: int, noun: str) -> str:
    """A number with its noun, as in "1 rank" and "2 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
