"""Export, verify and reshard on a checkpoint larger than memory, and on 1,024 ranks, under hard limits, once."""

import math
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Figure, Settings, cat, cp, files, measure, remove
from benchmarks.support.report import Target, print_figures
from benchmarks.support.synthetic import MANY_TENSORS, check_export, write_checkpoint

PYTHON = ["prlimit", f"--data={512 << 20}", "--nofile=256", sys.executable]
LIMITED = [*PYTHON, "-m", "shardwright"]
# Memory grows with the threads, so the worst case takes those of a large machine.
MANY_CORES = "import os; os.sched_getaffinity = lambda _: range(64); from shardwright.cli.main import main; main()"
CAST = "`export --dtype bf16`, with the threads of 64 cores"
MAX_MIB = {"`export`": 128, "`verify`": 128, "`reshard`": 256}
BENCHMARK_PARAMETERS = 335_000_000
HUGE = (131_072, 8_200)  # over 4 GiB in fp32
LAYER = (4096, 4096)


def run(settings: Settings) -> list[Target]:
    real = checkpoint(settings.work, 3)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        return [*many_ranks(real, Path(name)), *larger_than_memory(real, Path(name))]


def many_ranks(real: Path, scratch: Path) -> list[Target]:
    shapes = MANY_TENSORS
    write_checkpoint(scratch / "two", real, shapes)
    wide = [*LIMITED, "reshard", scratch / "two", scratch / "wide", "--world-size", "1024"]
    growing = measure(Contender(wide, writes=scratch / "wide"))
    figures = _commands(scratch / "wide", scratch / "out", shapes, world_size=1000)
    cast = [*PYTHON, "-c", MANY_CORES, "export", scratch / "wide", scratch / "out", "--dtype", "bf16"]
    figures[CAST] = measure(Contender(cast, scratch / "wide", scratch / "out", cold=True))
    print_figures("1,024 ranks, 1,000 tensors, 66M parameters", {"`reshard` from 2 ranks to these": growing} | figures)
    for name in ("two", "wide", "out"):
        remove(scratch / name)
    worst = Target(f"1,024 ranks: {CAST}", figures[CAST].peak_mib, " MiB", at_most=MAX_MIB["`export`"])
    return [*_memory("1,024 ranks", figures), worst]


def larger_than_memory(real: Path, scratch: Path) -> list[Target]:
    """Ten times the benchmark's size, or what the disk can hold twice over."""
    parameters = min(10 * BENCHMARK_PARAMETERS, int((shutil.disk_usage(scratch).free - (8 << 30)) / 24))
    if parameters < 2 * math.prod(HUGE):
        raise SystemExit(f"{scratch.parent} needs 60 GB of free space for the scale benchmark")
    count = (parameters - math.prod(HUGE)) // math.prod(LAYER)
    sizes = {"small": {}, "large": {"huge.weight": HUGE}}
    per_gib, work_per_gib = {}, {}
    for (label, shapes), layers in zip(sizes.items(), (BENCHMARK_PARAMETERS // math.prod(LAYER), count), strict=True):
        shapes |= {f"layers.{number}.weight": LAYER for number in range(layers)}
        write_checkpoint(scratch / label, real, shapes)
        gib = sum(file.stat().st_size for file in files(scratch / label)) / 2**30
        figures = _commands(scratch / label, scratch / "out", shapes, world_size=3)
        figures |= _disk(scratch / label, scratch / "out")
        print_figures(f"{sum(map(math.prod, shapes.values())) / 1e9:.2f}B parameters, {gib:.1f} GiB, cold", figures)
        per_gib[label] = {name: figure.seconds / gib for name, figure in figures.items()}
        work_per_gib[label] = {name: figures[name].user_seconds / gib for name in MAX_MIB}
        remove(scratch / label)
    growth = [
        Target(f"{name}: time for each GiB, large against small", seconds / per_gib["small"][name], "x")
        for name, seconds in per_gib["large"].items()
    ]
    growth += [
        Target(f"{name}: user time for each GiB, likewise", seconds / work_per_gib["small"][name], "x", at_most=1)
        for name, seconds in work_per_gib["large"].items()
    ]
    beside = [
        Target(
            f"larger than memory: {ours} against {plain}",
            figures[ours].seconds / figures[plain].seconds,
            "x",
            at_most=most,
        )
        for ours, plain, most in (("`verify`", "`cat`", 1.5), ("`reshard`", "`cp -r`", 1.3))
    ]
    return [*_memory("larger than memory", figures), *beside, *growth]


def _commands(source: Path, out: Path, shapes: Mapping[str, tuple[int, ...]], world_size: int) -> dict[str, Figure]:
    figures = {"`export`": measure(Contender([*LIMITED, "export", source, out], source, out, cold=True))}
    check_export(out, shapes)
    remove(out)
    figures["`verify`"] = measure(Contender([*LIMITED, "verify", source], source, cold=True))
    reshard = [*LIMITED, "reshard", source, out, "--world-size", world_size]
    figures["`reshard`"] = measure(Contender(reshard, source, out, cold=True))
    remove(out)
    return figures


def _disk(source: Path, out: Path) -> dict[str, Figure]:
    """A disk's caches hold the small checkpoint and not the large one, so the disk's own slowdown is measured too."""
    read = measure(Contender(cat(source), source, cold=True))
    copy = measure(Contender(cp(source, out), source, out, cold=True))
    remove(out)
    return {"`cat`": read, "`cp -r`": copy}


def _memory(label: str, figures: Mapping[str, Figure]) -> list[Target]:
    return [Target(f"{label}: {name}", figures[name].peak_mib, " MiB", at_most=most) for name, most in MAX_MIB.items()]
