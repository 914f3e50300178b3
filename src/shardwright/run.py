"""`python -m shardwright.run [OPTIONS] train.py ARGS`: `attach`, with no change to the script."""

from __future__ import annotations

import argparse
import builtins
import dataclasses
import functools
import io
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from typing import Any

from shardwright import monitor
from shardwright.distributed.attachment import Options
from shardwright.errors import ShardwrightError, UsageError
from shardwright.integrations import everywhere
from shardwright.integrations.attach import wait
from shardwright.integrations.handover import Handover
from shardwright.text import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m shardwright.run",
        description="Run a training script with Shardwright attached to each engine, Trainer or Accelerator it makes.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )

    def option(name: str, text: str, **settings: object) -> None:
        parser.add_argument(f"--{name}", help=text, **settings or {"action": "store_true"})  # type: ignore[arg-type]

    option("background", "write saves while training goes on")
    option("after-save", "call this with each checkpoint's path once it is durable", metavar="MODULE:FUNCTION")
    option("save-on-signal", "on SIGTERM or SIGUSR1, save at the end of the step and exit")
    option("save-on-signal-to", "the same, and where to save", metavar="FOLDER", dest="save_on_signal")
    option("fresh-state", "on resume, give new optimizer state to parameters for which none was saved")
    option("restart-epoch", "on resume, start the epoch again if the place in the data cannot be kept")
    option("replicas", "on how many nodes' disks to keep each file", type=int, metavar="N")
    option("mirror", "upload each save here, and resume from here when the disks are empty", metavar="URL")
    option("log-dir", "write each node's log and heartbeats here", metavar="FOLDER")
    option("log-each-rank", "write a log for each rank too")
    option("hang-report", "say who is waiting for whom after this long (default: 20)", type=float, metavar="SECONDS")
    option(
        "timeout",
        "fail after waiting this long for another rank (default: 1800, or the process group's if longer)",
        type=float,
        metavar="SECONDS",
    )
    option("total-steps", "the job's length, for the time left", type=int, metavar="N")
    option("local_rank", argparse.SUPPRESS, type=int)  # the deepspeed launcher puts it before our arguments
    option("local-rank", argparse.SUPPRESS, type=int, dest="dashed_local_rank")
    parser.add_argument("-m", "--module", action="store_true", default=False, help="SCRIPT is a module's name")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", default=[])
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    argv = sys.argv[1:] if argv is None else argv
    given = vars(parser.parse_args(argv))
    words, as_module = given.pop("words"), given.pop("module")
    script, *arguments = words[words[:1] == ["--"] :] or parser.error("name the script to run")
    if not as_module and not os.path.isfile(script):
        parser.error(f"there is no script named {printable(script)}")
    for key, flag in (("local_rank", "--local_rank"), ("dashed_local_rank", "--local-rank")):
        if key in given:
            arguments.insert(0, f"{flag}={given.pop(key)}")
    sys.argv = [script, *arguments]
    if not as_module:
        sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python SCRIPT` has it
    try:
        options = _options(given)
    except ShardwrightError as error:
        parser.error(str(error))
    monitor.start(options)
    flags = [flag for flag in argv[: -len(words)] if flag not in ("-m", "--module")]
    everywhere.install(Handover.new(flags), lambda: options)
    if as_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        _run_script(os.path.abspath(script))
    wait()


def inherit() -> None:
    """In a process that the script of another `shardwright.run` started: attach with the options of that one."""
    handover = Handover.inherited()
    if handover is None or everywhere.installed():
        return

    @functools.cache
    def options() -> Options:
        """Not before they are needed, since `--after-save` may import the framework that is being imported now."""
        known = {field.name for field in dataclasses.fields(Options)}
        given = {name: value for name, value in vars(_parser().parse_args(handover.flags)).items() if name in known}
        for name in ("log_dir", "save_on_signal"):
            if isinstance(given.get(name), str):
                given[name] = os.path.join(handover.folder, os.path.expanduser(given[name]))
        sys.path.insert(0, handover.imports)
        try:
            return _options(given)
        finally:
            sys.path.remove(handover.imports)

    everywhere.install(handover, options)


def _options(given: dict[str, Any]) -> Options:
    if name := given.get("after_save"):
        try:
            given = given | {"after_save": pkgutil.resolve_name(name)}
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"--after-save: cannot import {printable(name)}: {error}") from None
    return Options(**given)


def _run_script(path: str) -> None:
    """As Python does. With `runpy`, `__file__` would be relative and `__main__` gone before the exit handlers run."""
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins)
    exec(code, vars(main))


if __name__ == "__main__":
    main()
