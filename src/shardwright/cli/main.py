"""The `shardwright` command."""

from __future__ import annotations

import os
import signal
from importlib import import_module
from types import FrameType

import click

from shardwright import __version__
from shardwright.cli import commands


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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="shardwright")
def cli() -> None:
    """Work with DeepSpeed ZeRO checkpoints, with no torch and in constant memory."""


def main() -> None:
    # numpy's BLAS would start a thread for each core, for nothing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)
    cli(prog_name="shardwright")


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A scheduler's SIGTERM unwinds like Ctrl-C, and a second Ctrl-C cannot cut the cleaning up short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt(number)
