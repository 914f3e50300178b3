"""`shardwright status`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.reports import table
from shardwright.commands.status import RankStatus, StatusResult, status
from shardwright.errors import UsageError
from shardwright.runs.heartbeats import format_duration, format_progress
from shardwright.text import format_ranks, pluralize

_WATCH_SECONDS = 2
_PLAIN_SECONDS = 10  # between whole reports where the screen cannot be redrawn
_MAX_ROWS = 16
_HEADINGS = ("RANK", "HOST", "STATE", "STEP", "PHASE", "LAST SEEN", "AT")


@click.command("status")
@click.argument("logs", type=options.PATH)
@click.option("--watch", is_flag=True, help="Keep showing it until the job has finished or is dead.")
@with_output
def command(output: Output, logs: str, watch: bool) -> None:
    """Show each rank's step, phase and last sign of life.

    LOGS is the folder that the job was given as log_dir. Only its files are read, so this works on a login node.
    The exit status is 1 if the job is stuck or dead.
    """
    if watch and output.as_json:
        raise UsageError("--json prints one object, so it cannot go with --watch", advice="Leave one of them out.")
    shown, shown_at = "", 0.0
    while True:
        result = status(logs)
        if sys.stdout.isatty() or result.state != shown or time.monotonic() - shown_at >= _PLAIN_SECONDS:
            if watch:
                click.clear()
            output.result(result, _lines(result))
            for note in result.notes:
                output.note(note)
            shown, shown_at = result.state, time.monotonic()
        if not watch or result.state in ("finished", "dead"):
            sys.exit(0 if result.ok else 1)
        time.sleep(_WATCH_SECONDS)


def _lines(result: StatusResult) -> Iterator[str]:
    rate = result.seconds_per_step if result.state in ("training", "saving") else None
    progress = format_progress(result.step, result.total_steps, rate)
    yield f"{result.logs}: {result.state}, {pluralize(result.world_size, 'rank')}, {progress}"
    if result.reason:
        yield f"Why: {result.reason}"
    yield from table([_HEADINGS, *map(_row, _grouped(result.ranks))])
    yield from result.report


def _grouped(ranks: tuple[RankStatus, ...]) -> list[list[RankStatus]]:
    """In a large job, ranks that are doing the same share a row."""
    if len(ranks) <= _MAX_ROWS:
        return [[rank] for rank in ranks]
    groups: dict[object, list[RankStatus]] = {}
    for rank in ranks:
        groups.setdefault((rank.state, rank.phase, "" if rank.state == "running" else rank.place), []).append(rank)
    return list(groups.values())


def _row(group: list[RankStatus]) -> list[str]:
    first, hosts = group[0], {rank.host for rank in group}
    steps = sorted({rank.step for rank in group if rank.step is not None})
    return [
        format_ranks(rank.rank for rank in group),
        first.host if len(hosts) == 1 else pluralize(len(hosts), "host"),
        first.state,
        "-" if not steps else str(steps[0]) if len(steps) == 1 else f"{steps[0]}-{steps[-1]}",
        f"{first.phase} {first.detail}".strip(),
        f"{format_duration(max(rank.last_seen for rank in group))} ago",
        first.place if len({rank.place for rank in group}) == 1 else "",
    ]
