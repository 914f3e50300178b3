"""`shardwright export`."""

from __future__ import annotations

import time
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, distributed, job_line, with_output
from shardwright.cli.progress import showing_progress
from shardwright.commands.export import export
from shardwright.text import format_size, pluralize


@click.command("export")
@options.checkpoint
@click.argument("out", type=options.PATH)
@options.tag
@options.also
@click.option("--dtype", metavar="fp32|bf16|fp16", default="fp32", help="Default: fp32, the exact master weights.")
@click.option("--max-shard-size", metavar="SIZE", default="5GB", help="For a folder's files. Default: 5GB.")
@click.option("--strip-prefix", metavar="PREFIX", help="Export only the inner model under PREFIX, such as lm.")
@click.option(
    "--include", metavar="PATTERN", multiple=True, help="Only names that match, such as '*.bias'. Repeatable."
)
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave out names that match. Repeatable.")
@click.option(
    "--tied",
    type=click.Choice(["copy", "drop"]),
    help="Write a tied weight under every name, or once. Default: copy, but for what transformers ties again.",
)
@click.option("--optimizer", is_flag=True, help="Also write optimizer.safetensors, beside the weights.")
@click.option("--allow-missing", is_flag=True, help="Export what there is, although weights were left out.")
@click.option("--adapter", is_flag=True, help="Write a PEFT adapter's folder. The default for a PEFT run.")
@click.option("--merge-lora", is_flag=True, help="Write the whole model with its LoRA merged in. Takes --base.")
@click.option(
    "--base",
    metavar="MODEL",
    type=options.PATH,
    help="A folder, or a model in the local Hugging Face cache, for the config, tokenizer and weights never saved.",
)
@click.option(
    "--weights",
    type=click.Choice(["masters", "working"]),
    help="Where the two differ: the optimizer's fp32 masters, or the weights that the model held.",
)
@click.option("--allow-nonfinite", is_flag=True, help="Write trained weights although they are NaN or infinite.")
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
    weights = f"{pluralize(result.tensors, 'tensor')}, {pluralize(result.parameters, 'parameter')} in {result.dtype}"
    weights = {"adapter": "a PEFT adapter, ", "merged": "LoRA merged in, "}.get(result.kind, "") + weights
    lines = [
        f"Read  {result.source} ({result.chosen}): {job}",
        f"Wrote {result.output}: {weights}, {format_size(result.bytes)} in {time.monotonic() - start:.1f} s",
    ]
    output.result(result, lines)
    for note in result.notes:
        output.note(note)
