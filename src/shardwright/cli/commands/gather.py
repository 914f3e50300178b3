"""`shardwright gather`."""

from __future__ import annotations

import time
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, job_line, with_output
from shardwright.cli.progress import showing_progress
from shardwright.commands.gather import gather
from shardwright.text import format_size, pluralize


@click.command("gather")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=options.PATH)
@click.argument("out", type=options.PATH)
@options.tag
@click.option("--hostfile", metavar="FILE", type=options.PATH, help="Look for each path on every host in this file.")
@click.option("--slurm", is_flag=True, help="Look for each path on every node of the current SLURM allocation.")
@options.force
@with_output
def command(output: Output, **arguments: Any) -> None:
    """Make one whole checkpoint from pieces on several disks.

    A SOURCE is a folder, host:path (read over ssh) or a URL such as s3://bucket/run. If it is interrupted, the same
    command takes up the files that had arrived.
    """
    start = time.monotonic()
    with showing_progress("Gathering") as progress:
        result = gather(**arguments, progress=progress)
    job = job_line(None, result.world_size, result.step)
    reused = f", of which {format_size(result.reused_bytes)} had arrived before" if result.reused_bytes else ""
    size = f"{format_size(result.bytes)} in {time.monotonic() - start:.1f} s{reused}"
    lines = [
        f"Read  {result.tag} from {pluralize(len(result.sources), 'folder')}: {job}",
        f"Wrote {result.output}: {pluralize(result.files, 'file')}, {size}",
    ]
    output.result(result, lines)
    for note in result.notes:
        output.note(note)
