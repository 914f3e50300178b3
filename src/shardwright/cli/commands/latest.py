"""`shardwright latest`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.progress import showing_progress
from shardwright.commands.latest import latest


@click.command("latest")
@click.argument("run", type=options.PATH)
@options.also
@click.option("--quick", is_flag=True, help="Judge by structure only, and read no tensor data.")
@with_output
def command(output: Output, **arguments: Any) -> None:
    """Print the path of a run's newest whole checkpoint, and nothing else.

    What was passed over, and why, goes to stderr. The exit status is 1 if none is whole.
    """
    with showing_progress("Verifying") as progress:
        result = latest(**arguments, progress=progress)
    for each in result.skipped:
        output.note(f"{each.path} [{each.finding.code}] {each.finding.summary}", label="Skipped")
    for note in result.notes:
        output.note(note)
    if output.as_json or sys.stdout.isatty():
        output.result(result, [result.path])
    else:  # a shell needs the very bytes of the path
        click.echo(os.fsencode(result.path))
