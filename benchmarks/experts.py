"""``shardwright reshard`` of a mixture of experts, beside ``cp`` of the checkpoint."""

import sys
import tempfile
from pathlib import Path

from benchmarks.support import shape
from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, compare, cp, files
from benchmarks.support.report import Target, print_figures

COPY = "`cp -r` of the checkpoint"
MOVES = {
    "to 8 ranks, degree 4": ["--world-size", "8", "--expert-parallel", "4"],
    "to 8 ranks of plain ZeRO": ["--world-size", "8", "--expert-parallel", "1"],
}


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        source = checkpoint(settings.work, stage, experts=True)
        with tempfile.TemporaryDirectory(dir=settings.work) as name:
            out = Path(name, "out")
            reshard = [sys.executable, "-m", "shardwright", "reshard", source, out]
            commands = {COPY: cp(source, out)} | {f"`reshard` {move}": reshard + MOVES[move] for move in MOVES}
            figures = compare({name: Contender(each, source, out) for name, each in commands.items()}, settings.repeats)
        size = sum(file.stat().st_size for file in files(source))
        job = f"AutoEP, {shape.mixtral_size()} parameters, ZeRO-{stage}, 2 ranks, degree 2"
        print_figures(f"{job}, {size / 2**30:.1f} GiB", figures)
        ours = {move: figures[f"`reshard` {move}"] for move in MOVES}
        for move, figure in ours.items():
            ratio = figure.seconds / figures[COPY].seconds
            targets.append(Target(f"ZeRO-{stage}: time against `cp -r`, {move}", ratio, "x", at_most=1.3))
        peak = max(figure.peak_mib for figure in ours.values())
        targets.append(Target(f"ZeRO-{stage}: peak memory", peak, " MiB", at_most=256))
    return targets
