"""`shardwright export`."""

from __future__ import annotations

import time
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.exporting import weights_options, wrote_line
from shardwright.cli.output import Output, distributed, job_line, with_output
from shardwright.cli.progress import showing_progress
from shardwright.commands.export import export


@click.command("export")
@options.checkpoint
@click.argument("out", type=options.PATH)
@options.tag
@click.option("--best", is_flag=True, help="Take the checkpoint that Trainer or Lightning recorded as the run's best.")
@options.also
@weights_options
@click.option("--optimizer", is_flag=True, help="Also write optimizer.safetensors, beside the weights.")
@click.option("--adapter", is_flag=True, help="Write a PEFT adapter's folder. The default for a PEFT run.")
@options.force
@with_output
@distributed
def command(output: Output, **arguments: Any) -> None:
    """Write a checkpoint's weights as files that ordinary tools load.

    CKPT is a run folder, a checkpoint folder or a shard. OUT is a folder for from_pretrained, or one file if it ends
    in .safetensors, .bin, .pt, .pth or .ckpt.
    """
    start = time.monotonic()
    with showing_progress("Exporting") as progress:
        result = export(**arguments, progress=progress)
    job = job_line(result.stage, result.world_size, result.step)
    lines = [f"Read  {result.source} ({result.chosen}): {job}", wrote_line(result, time.monotonic() - start)]
    output.result(result, lines)
    for note in result.notes:
        output.note(note)
