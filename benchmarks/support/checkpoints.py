"""Real checkpoints for the benchmarks, written by DeepSpeed once and then kept in the work folder."""

import sys
import tempfile
from pathlib import Path

import shardwright
from benchmarks.support import shape
from tests.live import devices
from tests.live.harness import Jobs

WORLD_SIZE = 2


def checkpoint(work: Path, stage: int, *, experts: bool = False) -> Path:
    """The run folder of ``benchmarks.support.job``, or of ``experts_job`` beside it, after one step."""
    folder, job = (work / f"experts{stage}", "experts_job") if experts else (work / f"zero{stage}", "job")
    if (shape.layers(), devices.KIND) != (shape.LAYERS, "cpu"):
        size = shape.mixtral_size() if experts else shape.size()
        folder = folder.with_name(f"{folder.name}-{size}-{devices.KIND}")
    if not folder.exists():
        print(f"Making a ZeRO-{stage} checkpoint in {folder}", file=sys.stderr)
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as name, Jobs(None, Path(name, "run"), Path(name)) as jobs:
            jobs.torchrun(["-m", f"benchmarks.support.{job}", stage], WORLD_SIZE, timeout=1800).results()
            jobs.folder.rename(folder)
    return folder


def resharded(source: Path, world_size: int) -> Path:
    """The same for another number of ranks, beside it."""
    folder = source.with_name(f"{source.name}-{world_size}")
    if not folder.exists():
        print(f"Making a checkpoint of {world_size} ranks in {folder}", file=sys.stderr)
        shardwright.reshard(source, folder, world_size=world_size)
    return folder
