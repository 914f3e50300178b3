"""`shardwright prune`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.progress import showing_progress
from shardwright.cli.reports import table
from shardwright.commands.prune import PruneResult, prune
from shardwright.errors import ShardwrightError
from shardwright.text import abbreviate, format_size, pluralize, printable
from shardwright.transfer.executor import Progress


@click.command("prune")
@click.argument("run", type=options.PATH)
@click.option("--keep", metavar="N", type=int, required=True, help="How many of the newest whole checkpoints stay.")
@click.option("--keep-every", metavar="N", type=int, help="Also keep, whole, the saves whose step is a multiple of N.")
@click.option("--thin", is_flag=True, help="Keep the older ones' weights, and drop only their optimizer's state.")
@click.option(
    "--dtype", metavar="fp32|bf16|fp16", help="With --thin: round the weights. Default: fp32, the exact masters."
)
@click.option("--abandoned", is_flag=True, help="Also remove the saves that the run went back from.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_output
def command(output: Output, yes: bool, **arguments: Any) -> None:
    """Delete a run's older checkpoints, or reduce them to weights.

    Never removes the newest whole checkpoint, the best one that the run recorded, one that may still be being
    written, another run's, or anything that it does not recognise.
    """
    with ExitStack() as bars:
        bar: list[Progress] = [bars.enter_context(showing_progress("Verifying"))]

        def confirm(plan: PruneResult) -> bool:
            bars.close()
            if not yes:
                _ask(plan)
            bar[0] = bars.enter_context(showing_progress("Thinning" if arguments["thin"] else "Deleting"))
            return True

        result = prune(**arguments, confirm=confirm, progress=lambda done, total: bar[0](done, total))
    output.result(result, _lines(result))


def _ask(plan: PruneResult) -> None:
    for line in _lines(plan):
        click.echo(printable(line), err=True)
    click.echo("Go on? [y/N] ", err=True, nl=False)
    answer = sys.stdin.readline()
    if answer.strip().lower() not in ("y", "yes"):
        click.echo(err=True)
        raise ShardwrightError("nothing was removed", advice="Answer y, or add --yes.", code="not-confirmed")


def _lines(result: PruneResult) -> Iterator[str]:
    rows = []
    for each in result.checkpoints:
        left = f"; leaves {abbreviate([os.path.basename(path) for path in each.left])}" if each.left else ""
        size = format_size(each.freed) if each.action != "keep" else ""
        rows.append((each.action, os.path.basename(each.path), size, each.reason + left))
    yield from table(rows)
    if changes := result.changes:
        verb = {"delete": ("Would delete", "Deleted"), "thin": ("Would thin", "Thinned")}[changes[0].action]
        count = pluralize(len(changes), "checkpoint")
        yield f"{verb[result.done]} {count} in {result.run}, freeing {format_size(result.freed)}"
    else:
        yield f"Nothing to remove in {result.run}"
