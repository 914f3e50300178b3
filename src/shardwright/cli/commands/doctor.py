"""`shardwright doctor`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.commands.doctor import DoctorResult, doctor
from shardwright.errors import UsageError
from shardwright.text import pluralize


@click.command("doctor", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- LAUNCH COMMAND]")
@click.option("--script", metavar="FILE", type=options.PATH, help="A batch script, or any script that starts the job.")
@click.option("--config", metavar="FILE", type=options.PATH, help="A DeepSpeed or Accelerate config.")
@click.option("--hostfile", metavar="FILE", type=options.PATH, help="A DeepSpeed hostfile.")
@click.option("--gpu", metavar="NAME", help="The job's GPU, such as V100 or 7.0, if it is not in this machine.")
@click.option(
    "--report",
    metavar="[FILE]",
    type=options.PATH,
    is_flag=False,
    flag_value="-",
    help="Write a Markdown report with tokens and keys removed. Default: to standard output.",
)
@click.option("--checkpoint", metavar="CKPT", type=options.PATH, help="Summarise this checkpoint in the report.")
@click.option(
    "--logs",
    metavar="PATH",
    type=options.PATH,
    multiple=True,
    help="A log or a folder of logs for the report. Repeatable.",
)
@click.option("--force", is_flag=True, help="Replace the report's FILE if it exists.")
@with_output
def command(output: Output, report: str | None, **arguments: Any) -> None:
    """Find the mistakes in a launch command, a batch script, a config or a hostfile, and give the corrected lines.

    It reads them, and the files that they name, and runs none of them. Exit status 1 means that the job will fail or
    will not be the one that was meant.
    """
    if not report and (arguments["checkpoint"] or arguments["logs"]):
        raise UsageError("--checkpoint and --logs are only for the report", advice="Add --report.")
    result = doctor(**arguments, report=True if report == "-" else report)
    output.result(result, (result.report or "").splitlines() if report == "-" else _lines(result))
    if not output.as_json and report != "-":
        for finding in result.findings:
            if finding.severity == "note":
                output.note(" ".join(line.strip() for line in finding.lines()).removeprefix("note: "))
    if report and report != "-":
        output.note(f"wrote {report}. Tokens and keys are removed; read it before you post it.")
    sys.exit(0 if result.ok else 1)


def _lines(result: DoctorResult) -> Iterator[str]:
    versions = result.machine.versions
    absent = [f"no {name}" for name in ("torch", "deepspeed") if name not in versions]
    yield "Here    " + ", ".join([*(f"{name} {version}" for name, version in versions.items()), *absent])
    yield f"GPU     {result.gpu or 'none known; name one with --gpu to check bf16'}"
    yield from (f"Launch  {launch}" for launch in result.launches)
    yield from (f"Read    {path}" for path in result.files)
    for finding in result.findings:
        if finding.severity != "note":
            yield from ("", *finding.lines())
    counts = Counter(finding.severity for finding in result.findings)
    yield ""
    if result.launches or result.files or result.findings:
        yield f"{pluralize(counts['error'], 'error')}, {pluralize(counts['warning'], 'warning')}"
    else:
        yield "To check a job, give --script, --config, --hostfile, or its command after --."
