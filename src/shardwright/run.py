"""`python -m shardwright.run [OPTIONS] train.py ARGS`: `attach`, with no change to the script."""

from __future__ import annotations

import argparse
import builtins
import io
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence

from shardwright.distributed.attachment import Options
from shardwright.errors import ShardwrightError
from shardwright.integrations import everywhere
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
    option("replicas", "on how many nodes' disks to keep each file", type=int, metavar="N")
    option("mirror", "upload each save here, and resume from here when the disks are empty", metavar="URL")
    option("log-dir", "write each node's log and heartbeats here", metavar="FOLDER")
    option("log-each-rank", "write a log for each rank too")
    option("hang-report", "say who is waiting for whom after this long (default: 20)", type=float, metavar="SECONDS")
    option("timeout", "fail after waiting this long for another rank (default: 1800)", type=float, metavar="SECONDS")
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
    if name := given.get("after_save"):
        try:
            given["after_save"] = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            parser.error(f"--after-save: cannot import {printable(name)}: {error}")

    try:
        options = Options(**given)
    except ShardwrightError as error:
        parser.error(str(error))
    everywhere.install(options, [flag for flag in argv[: -len(words)] if flag not in ("-m", "--module")])
    if as_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        _run_script(os.path.abspath(script))
    everywhere.finish()


def _run_script(path: str) -> None:
    """As Python does. With `runpy`, `__file__` would be relative and `__main__` gone before the exit handlers run."""
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins)
    exec(code, vars(main))


if __name__ == "__main__":
    main()
