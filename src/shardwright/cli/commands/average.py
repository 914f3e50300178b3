"""`shardwright average`."""

from __future__ import annotations

import time
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.exporting import weights_options, wrote_line
from shardwright.cli.output import Output, distributed, with_output
from shardwright.cli.progress import showing_progress
from shardwright.cli.reports import table
from shardwright.commands.average import average


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("give numbers with commas between them, as in 1,2,3") from None


@click.command("average")
@click.argument("sources", metavar="CKPT...", nargs=-1, required=True, type=options.PATH)
@click.argument("out", type=options.PATH)
@click.option("--last", metavar="N", type=int, help="Average the newest N checkpoints of one run.")
@click.option(
    "--coefficients",
    metavar="1,2,3",
    callback=_numbers,
    help="How much each source counts, in their order; with --last, the oldest first. They are normalised.",
)
@click.option("--ema", metavar="DECAY", type=float, help="A moving average, from the first source to the last.")
@options.tag
@options.also
@weights_options
@options.force
@with_output
@distributed
def command(output: Output, **arguments: Any) -> None:
    """Write the mean of several checkpoints' weights.

    Each CKPT is a checkpoint in any format, a model folder or a weights file. OUT is as for export.
    """
    start = time.monotonic()
    with showing_progress("Averaging") as progress:
        result = average(**arguments, progress=progress)
    rows = [
        (f"Read  {each.path}", "" if each.step is None else f"step {each.step}", f"x {each.coefficient:.4g}")
        for each in result.sources
    ]
    output.result(result, [*table(rows), wrote_line(result, time.monotonic() - start)])
    for note in result.notes:
        output.note(note)
