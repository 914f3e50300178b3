"""`shardwright latest`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.progress import passing_progress, showing_progress
from shardwright.commands.follow import follow
from shardwright.commands.latest import LatestResult, latest


@click.command("latest")
@click.argument("run", type=options.PATH)
@options.also
@click.option("--quick", is_flag=True, help="Judge by structure only, and read no tensor data.")
@click.option(
    "--follow", "following", is_flag=True, help="Go on, and print each checkpoint's path as it becomes whole."
)
@with_output
def command(output: Output, following: bool, **arguments: Any) -> None:
    """Print the path of a run's newest whole checkpoint, and nothing else.

    What was passed over, and why, goes to stderr. The exit status is 1 if none is whole. With --follow it waits for
    checkpoints until it is interrupted, and --json gives one object a line.
    """
    output.streams = following
    if not following:
        with showing_progress("Verifying") as progress:
            result = latest(**arguments, progress=progress)
        _print(output, result)
        return
    with passing_progress("Verifying") as (progress, clear):

        def waiting(reason: str) -> None:
            clear()
            output.note(reason, label="Waiting")

        for result in follow(**arguments, waiting=waiting, progress=progress):
            clear()
            _print(output, result)


def _print(output: Output, result: LatestResult) -> None:
    for each in result.skipped:
        output.note(f"{each.path} [{each.finding.code}] {each.finding.summary}", label="Skipped")
    for note in result.notes:
        output.note(note)
    if output.as_json or sys.stdout.isatty():
        output.result(result, [result.path])
    else:  # a shell needs the very bytes of the path
        click.echo(os.fsencode(result.path))
