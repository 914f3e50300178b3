"""The `shardwright` command."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import resource
import signal
import sys
from importlib import import_module
from types import FrameType
from typing import Any

import click

from shardwright import __version__
from shardwright.cli import commands
from shardwright.cli.output import Output
from shardwright.errors import UsageError

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANING_SECONDS = 20  # SLURM sends SIGKILL after 30


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (name.partition(".")[0] for name in os.listdir(commands.__path__[0]))
        return sorted({name for name in names if name.isalpha()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if as_json:
                Output(as_json).fail(UsageError(error.format_message(), advice="See the command's --help."), 2)
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="shardwright")
def cli() -> None:
    """Work with DeepSpeed ZeRO and FSDP checkpoints, with no torch and in constant memory."""


def main() -> None:
    # numpy's BLAS would start a thread for each core, for nothing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and pickles make many objects and little garbage, and what is left at the end needs no collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for number in _STOPS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)
    _mend_streams()
    with contextlib.suppress(OSError, ValueError):  # each host that is read over ssh takes up to six descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cli(prog_name="shardwright")


def _mend_streams() -> None:
    """A closed stream's number would go to the next file that is opened, and a locale may lack a name's letters."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (for the life of the process)
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A scheduler's SIGTERM unwinds like Ctrl-C. A second signal cannot cut the cleaning up short, but a timer does."""

    def give_up(*_: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"Stopped waiting for storage that does not answer. Unfinished files may be left there.\n")
        os._exit(128 + number)

    for each in _STOPS:
        signal.signal(each, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_CLEANING_SECONDS)
    raise KeyboardInterrupt(number)
