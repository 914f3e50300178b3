"""All that a command prints: text or JSON on stdout, and notes and errors on stderr."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import click

from shardwright.errors import ShardwrightError, UsageError
from shardwright.text import pluralize, printable
from shardwright.transfer.budget import check_budget

#: In every JSON object. It rises only if a field goes or changes its meaning.
JSON_VERSION = 1


class Output:
    """Every line is made printable here, because names come from files that anyone may have written."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.streams = False  # there will be many results, so each JSON object takes one line
        self.speaks = True  # in a team, only rank 0 prints results and notes

    def result(self, result: Any, lines: Iterable[str]) -> None:
        """A dataclass as JSON, or else `lines`."""
        if not self.speaks:
            return
        if self.as_json:
            self._json(dataclasses.asdict(result))
        else:
            for line in lines:
                click.echo(printable(line))

    def note(self, text: str, label: str = "Note") -> None:
        if self.speaks:
            click.echo(f"{click.style(label + ':', fg='yellow')} {printable(text)}", err=True)

    def fail(self, error: ShardwrightError, status: int) -> NoReturn:
        with contextlib.suppress(OSError):  # the terminal may be gone
            if self.as_json and self.speaks:
                self._json({"error": {key: getattr(error, key) for key in ("code", "file", "cause", "advice")}})
        with contextlib.suppress(OSError):
            click.echo(f"{click.style('Error:', fg='red', bold=True)} {printable(error.summary)}", err=True)
            if error.advice:
                click.echo(printable(error.advice), err=True)
        sys.exit(status)

    def _json(self, fields: dict[str, Any]) -> None:
        click.echo(json.dumps({"version": JSON_VERSION, **fields}, indent=None if self.streams else 2, default=str))


def with_output(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command `--json` and an Output as its first argument, and turns our errors into exit statuses."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @functools.wraps(function)
    def command(as_json: bool, **options: Any) -> None:
        output = Output(as_json)
        try:
            check_budget()
            function(output, **options)
        except (ShardwrightError, OSError) as error:
            if os.environ.get("SHARDWRIGHT_DEBUG") or isinstance(error, BrokenPipeError):  # click ends that quietly
                raise
            output.fail(_explained(error), 2 if isinstance(error, UsageError) else 1)
        except KeyboardInterrupt as interrupt:
            stopped = ShardwrightError("interrupted", advice="Nothing is left half written.", code="interrupted")
            output.fail(stopped, 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))

    return command


def distributed(function: Callable[..., None]) -> Callable[..., None]:
    """For a command whose work a launcher's processes can share. It goes below `with_output`."""
    from shardwright.cli.launcher import launched_together

    @functools.wraps(function)
    def command(output: Output, **options: Any) -> None:
        with launched_together() as comm:
            output.speaks = comm.rank == 0
            function(output, **options)

    return command


def _explained(error: ShardwrightError | OSError) -> ShardwrightError:
    """Any system call can fail, such as the one that prints a result into a log on a full disk."""
    if isinstance(error, ShardwrightError):
        return error
    advice = "Check the paths, their permissions and the disks that hold them."
    return ShardwrightError(error.strerror or str(error), file=error.filename, advice=advice, code="system")


def job_line(stage: int | None, world_size: int | None, step: int | None) -> str:
    """As in "ZeRO stage 3, 8 ranks, step 100", less what the checkpoint does not have."""
    parts = [] if stage is None else [f"ZeRO stage {stage}"]
    parts.append(pluralize(world_size, "rank") if world_size else "for any number of ranks")
    return ", ".join(parts if step is None else [*parts, f"step {step}"])
