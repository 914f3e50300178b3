"""`shardwright history`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.progress import showing_progress
from shardwright.cli.reports import table
from shardwright.commands.history import history
from shardwright.commands.history.results import HistoryResult, HistoryRow, Spike

#: Each column's heading, field and format. One that no checkpoint has a figure for is left out.
_COLUMNS = (
    ("Step", "step", "d"),
    ("Samples", "samples", ",d"),
    ("Loss", "loss", ".4g"),
    ("LR", "learning_rate", ".3g"),
    ("Loss scale", "loss_scale", ".10g"),
    ("Norm", "weight_norm", ".5g"),
    ("Change", "change_norm", ".3g"),
    ("Max 2nd moment", "max_second_moment", ".3g"),
    ("Non-finite", "non_finite", ",d"),
)
_LINES = {"current": "", "abandoned": "abandoned", "other": "another run's"}


@click.command("history")
@click.argument("run", type=options.PATH)
@click.option("--plot", metavar="FILE.svg", type=options.PATH, help="Draw it too, with each layer's change.")
@options.also
@click.option("--force", is_flag=True, help="Replace the plot if it exists.")
@with_output
def command(output: Output, **arguments: Any) -> None:
    """Show what happened to a run: a row for each checkpoint, and the last healthy one before any spike.

    Every checkpoint's weights and optimizer state are read.
    """
    with showing_progress("Measuring") as progress:
        result = history(**arguments, progress=progress)
    output.result(result, _lines(result))
    for note in result.notes:
        output.note(note)


def _lines(result: HistoryResult) -> Iterator[str]:
    rows = result.checkpoints
    columns = [column for column in _COLUMNS if any(getattr(row, column[1]) is not None for row in rows)]
    cells = [("Checkpoint", *(heading for heading, _, _ in columns), "")]
    for row in rows:
        figures = ("-" if (value := getattr(row, name)) is None else format(value, how) for _, name, how in columns)
        cells.append((os.path.basename(row.path), *figures, _remarks(row, result)))
    yield from table(cells)
    yield ""
    yield from (f"Damaged or unreadable: {row.problem}" for row in rows if row.problem)
    for spike in result.spikes:
        yield from _spike(spike)
    if not result.spikes:
        yield "No spike."
        if last := next((row for row in reversed(rows) if row.line == "current" and row.moved), None):
            yield from _moved(last)
    if result.plot:
        yield f"Wrote {result.plot}"


def _remarks(row: HistoryRow, result: HistoryResult) -> str:
    words = {
        _LINES[row.line]: row.line != "current",
        "last healthy": any(spike.last_healthy == row.path for spike in result.spikes),
        "spike": bool(row.signs),
        "unreadable" if row.weight_norm is None else "damaged": bool(row.problem),
    }
    return ", ".join(word for word, holds in words.items() if holds)


def _spike(spike: Spike) -> Iterator[str]:
    where = f" ({_LINES[spike.line]})" if spike.line != "current" else ""
    yield f"Spike at {os.path.basename(spike.path)}{where}: {'; '.join(spike.signs)}."
    yield f"Last healthy save: {spike.last_healthy or 'none is left'}"
    if spike.recovered:
        yield f"It had passed by {os.path.basename(spike.recovered)}."
    yield from _moved(spike)


def _moved(save: HistoryRow | Spike) -> Iterator[str]:
    if save.moved:
        yield f"Moved most on the way to {os.path.basename(save.path)}:"
        yield from table(
            [
                (
                    f"  {each.name}",
                    f"{each.change_norm:.3g}",
                    f"{each.relative:.3g} of its norm" if each.relative else "",
                )
                if each.change_norm
                else (f"  {each.name}", "not finite", "")
                for each in save.moved
            ]
        )
