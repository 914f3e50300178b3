"""`shardwright verify`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, distributed, with_output
from shardwright.cli.progress import showing_progress
from shardwright.cli.reports import VERDICTS, finding_lines
from shardwright.commands.verify import VerifyResult, verify
from shardwright.text import format_size, pluralize


@click.command("verify")
@options.checkpoint
@options.tag
@options.also
@click.option("--quick", is_flag=True, help="Check the structure only, and read no tensor data.")
@click.option("--expect-world-size", metavar="N", type=int, help="Fail unless N ranks saved it.")
@with_output
@distributed
def command(output: Output, **arguments: Any) -> None:
    """Check every byte of a checkpoint, and say what to do about each fault.

    The exit status is 1 if a finding is an error, and 0 if there are only warnings and notes.
    """
    with showing_progress("Verifying") as progress:
        result = verify(**arguments, progress=progress)
    output.result(result, _lines(result))
    if not result.ok:
        sys.exit(1)


def _lines(result: VerifyResult) -> Iterator[str]:
    depth = "structure only" if result.quick else format_size(result.bytes)
    yield f"Checked {result.path} ({result.chosen}): {depth}"
    yield from finding_lines(result.findings)
    if result.consistency == "proven":
        yield "The shards are of one save: proven by its manifest."
    elif result.consistency == "consistent, unproven":
        yield "The shards are consistent, unproven: with no manifest, one from a similar run could pass."
    errors, warnings = (sum(each.severity == kind for each in result.findings) for kind in ("error", "warning"))
    counts = f"{pluralize(errors, 'error')}, {pluralize(warnings, 'warning')}"
    yield f"{'OK' if result.ok else 'FAILED'}: {VERDICTS[result.good_for]} ({counts})"
