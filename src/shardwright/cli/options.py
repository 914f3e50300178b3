"""Arguments and options that several commands share."""

from __future__ import annotations

import click

#: Completed as a path by the shell, and otherwise left alone: the operations give better errors than click.
PATH = click.Path(readable=False)

checkpoint = click.argument("path", metavar="CKPT", type=PATH)
tag = click.option("--tag", metavar="TAG", help="The save to take. Default: what `latest` names, else the newest.")
force = click.option("--force", is_flag=True, help="Replace OUT if it exists.")
also = click.option(
    "--also", metavar="SOURCE", multiple=True, help="Another folder or host:path with more of the shards. Repeatable."
)
