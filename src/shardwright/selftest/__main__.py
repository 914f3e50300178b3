"""The self-test's command line. It sets up what the launcher has not, before torch and DeepSpeed are imported."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
import warnings
from pathlib import Path

from shardwright.cli.launcher import name_rendezvous
from shardwright.errors import ShardwrightError, UsageError
from shardwright.launch.ds_config import read_config
from shardwright.storage.addresses import target
from shardwright.text import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m shardwright.selftest",
        description="Train a tiny model here, and check each kind of save, resume and export against the live engine.",
    )
    parser.add_argument("folder", metavar="FOLDER", help="on the disk that checkpoints go to")
    parser.add_argument("--config", metavar="DS_CONFIG", help="use these DeepSpeed settings")
    parser.add_argument(
        "--parameters", type=float, default=7e9, metavar="N", help="the model size to estimate for (7e9)"
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    return parser


def _complete_environment() -> None:
    """The variables that torchrun sets, from srun's or for a single process."""
    environ = os.environ
    for name, slurms, alone in (
        ("RANK", "SLURM_PROCID", "0"),
        ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "1"),
        ("LOCAL_RANK", "SLURM_LOCALID", "0"),
    ):
        environ.setdefault(name, environ.get(slurms, alone) if "SLURM_STEP_ID" in environ else alone)
    if environ["WORLD_SIZE"] == "1" and "MASTER_ADDR" not in environ:
        environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    name_rendezvous()

    import torch

    if not torch.cuda.is_available() and "DS_ACCELERATOR" not in environ:
        environ["DS_ACCELERATOR"] = "cpu"
    if environ.get("DS_ACCELERATOR") == "cpu":
        environ.setdefault("LOCAL_SIZE", environ.get("LOCAL_WORLD_SIZE", environ["WORLD_SIZE"]))  # its count of devices
        environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # DeepSpeed compiles a few functions, which takes a compiler


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if not 1 <= arguments.parameters < 1e15:
        parser.error("--parameters takes a number such as 70e9")
    try:
        if not importlib.util.find_spec("deepspeed"):
            raise UsageError("DeepSpeed is not installed", advice="Run the self-test in the environment that trains.")
        if not isinstance(folder := target(arguments.folder), Path):
            cause = "is an object store, and a job saves to a disk"
            raise UsageError(cause, file=folder, advice="Name a folder on the disk that checkpoints go to.")
        config = None if arguments.config is None else read_config(arguments.config)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the files are removed
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about DeepSpeed's calls
        _complete_environment()
        from shardwright.selftest.checks import run_checks

        return 0 if run_checks(folder.absolute(), config, arguments.parameters) else 1
    except ShardwrightError as error:
        print("\n".join(map(printable, f"error: {error}".splitlines())), file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
