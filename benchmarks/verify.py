"""``shardwright verify`` beside reading the same files once, and the commands that read no tensor data."""

import sys
from dataclasses import replace

from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, cat, compare, files
from benchmarks.support.report import Target, print_figures

READ, FULL, QUICK, INSPECT = "`cat` to /dev/null", "`verify`", "`verify --quick`", "`inspect`"
COLD = ", cold cache"


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        source = checkpoint(settings.work, stage)
        ours = [sys.executable, "-m", "shardwright"]
        warm = {
            READ: Contender(cat(source), source),
            FULL: Contender([*ours, "verify", source], source),
            QUICK: Contender([*ours, "verify", "--quick", source]),
            INSPECT: Contender([*ours, "inspect", source]),
        }
        cold = {name + COLD: replace(warm[name], cold=True) for name in (READ, FULL)}
        figures = compare(warm | cold, settings.repeats)
        print_figures(f"ZeRO-{stage}, {sum(file.stat().st_size for file in files(source)) / 2**30:.1f} GiB", figures)
        time = {name: figure.seconds for name, figure in figures.items()}
        found = [
            Target(INSPECT, time[INSPECT], " s", at_most=0.5),
            Target(QUICK, time[QUICK], " s", at_most=0.5),
            Target("time against `cat`", time[FULL] / time[READ], "x", at_most=1.5),
            Target("time against `cat`, cold cache", time[FULL + COLD] / time[READ + COLD], "x", at_most=1.5),
            Target("peak memory", max(figures[name].peak_mib for name in (FULL, FULL + COLD)), " MiB", at_most=128),
        ]
        targets += [replace(target, name=f"ZeRO-{stage}: {target.name}") for target in found]
    return targets
