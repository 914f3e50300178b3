"""`shardwright diff`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.progress import showing_progress
from shardwright.cli.reports import table
from shardwright.commands.diff import Difference, DiffResult, diff
from shardwright.text import pluralize


@click.command("diff")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--atol", metavar="X", type=float, default=0.0, help="Absolute tolerance. Default: 0.")
@click.option(
    "--rtol", metavar="X", type=float, default=0.0, help="Tolerance relative to the larger value. Default: 0."
)
@click.option("--optimizer", is_flag=True, help="Compare the optimizer's state too.")
@with_output
def command(output: Output, **arguments: Any) -> None:
    """Compare two sets of weights, tensor by tensor.

    Each of A and B is a checkpoint, a model folder, a safetensors file or a torch file. The largest differences come
    first. The exit status is 1 if there are any.
    """
    with showing_progress("Comparing") as progress:
        result = diff(**arguments, progress=progress)
    output.result(result, _lines(result))
    for note in result.notes:
        output.note(note)
    if not result.same:
        sys.exit(1)


def _lines(result: DiffResult) -> Iterator[str]:
    yield from (f"A: {result.a}", f"B: {result.b}")
    yield from (f"Only in A: {name}" for name in result.only_in_a)
    yield from (f"Only in B: {name}" for name in result.only_in_b)
    yield from (f"On one side only, and tied to a name on both: {name}" for name in result.tied)
    if result.different:
        headings = ("Tensor", "Norm of A-B", "Norm of A", "Norm of B", "Max abs", "Max rel", "Differing")
        yield from table([headings, *map(_row, result.different)])
    if result.norm:
        yield f"Norms: A {result.norm_a:.5g}, B {result.norm_b:.5g}, A-B {result.norm:.3g}"
    largest = f"; largest difference {result.max_abs:.3g}, relative {result.max_rel:.3g}" if result.max_abs else ""
    if result.same:
        yield f"{'Within the tolerances' if largest else 'Identical'}: {pluralize(result.compared, 'tensor')}{largest}"
    else:
        alone = len(result.only_in_a) + len(result.only_in_b)
        yield (
            f"Different: {len(result.different)} of {pluralize(result.compared, 'tensor')}, {alone} unmatched{largest}"
        )


def _row(each: Difference) -> tuple[object, ...]:
    if each.shapes[0] != each.shapes[1]:
        return each.name, *[""] * 5, f"shapes {list(each.shapes[0])} and {list(each.shapes[1])}"
    count = f"{each.differing:,} of {each.elements:,}" + (
        f", {each.non_finite:,} not finite" if each.non_finite else ""
    )
    figures = each.norm, each.norm_a, each.norm_b, each.max_abs, each.max_rel
    return each.name, *(None if value is None else f"{value:.3g}" for value in figures), count
