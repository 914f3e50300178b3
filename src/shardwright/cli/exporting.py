"""The flags and the report that `export` and `average` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from shardwright.cli import options
from shardwright.text import format_size, pluralize

if TYPE_CHECKING:
    from shardwright.commands.average import AverageResult
    from shardwright.commands.export import ExportResult

_OPTIONS = (
    click.option("--dtype", metavar="fp32|bf16|fp16", default="fp32", help="Default: fp32, the exact master weights."),
    click.option("--max-shard-size", metavar="SIZE", default="5GB", help="For a folder's files. Default: 5GB."),
    click.option("--strip-prefix", metavar="PREFIX", help="Export only the inner model under PREFIX, such as lm."),
    click.option(
        "--include", metavar="PATTERN", multiple=True, help="Only names that match, such as '*.bias'. Repeatable."
    ),
    click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave out names that match. Repeatable."),
    click.option(
        "--tied",
        type=click.Choice(["copy", "drop"]),
        help="Write a tied weight under every name, or once. Default: copy, but for what transformers ties again.",
    ),
    click.option("--allow-missing", is_flag=True, help="Export what there is, although weights were left out."),
    click.option("--merge-lora", is_flag=True, help="Write the whole model with its LoRA merged in. Takes --base."),
    click.option(
        "--base",
        metavar="MODEL",
        type=options.PATH,
        help="A folder, or a model in the local Hugging Face cache, for the config, tokenizer and weights never saved.",
    ),
    click.option(
        "--weights",
        type=click.Choice(["masters", "working"]),
        help="Where the two differ: the optimizer's fp32 masters, or the weights that the model held.",
    ),
    click.option("--allow-nonfinite", is_flag=True, help="Write trained weights although they are NaN or infinite."),
)


def weights_options(function: Callable[..., None]) -> Callable[..., None]:
    """The flags that say which weights are written, and how."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def wrote_line(result: ExportResult | AverageResult, seconds: float) -> str:
    weights = f"{pluralize(result.tensors, 'tensor')}, {pluralize(result.parameters, 'parameter')} in {result.dtype}"
    weights = {"adapter": "a PEFT adapter, ", "merged": "LoRA merged in, "}.get(result.kind, "") + weights
    return f"Wrote {result.output}: {weights}, {format_size(result.bytes)} in {seconds:.1f} s"
