"""The commands on a local disk, which the support for distant storage and many ranks must not slow."""

import tempfile
from pathlib import Path

from benchmarks.support import shape
from benchmarks.support.baseline import RELEASE, command, released, sources_at
from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, compare, identical, measure
from benchmarks.support.report import Target, print_figures

#: The last commit without that support. Unlike release 0.1, it makes the same checks, such as for NaN in an export.
LOCAL_ONLY, COMMIT = "the local-only executor", "965c3ca"
OURS = "Shardwright"


def run(settings: Settings) -> list[Target]:
    source = checkpoint(settings.work, settings.stages[-1])
    programs = {
        RELEASE: command(released(settings.work)),
        LOCAL_ONLY: command(sources_at(COMMIT, settings.work)),
        OURS: command(),
    }
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        out, kept = Path(name, "out"), Path(name, "kept")
        for label, to in ((RELEASE, kept), (OURS, out)):
            measure(Contender([*programs[label], "export", source, to]))
        identical(out, kept)
        jobs = {
            "`inspect`": ["inspect", source],
            "`verify`": ["verify", source],
            "`reshard` to 8 ranks": ["reshard", source, out, "--world-size", "8"],
            "`export`": ["export", source, out],
        }
        contenders = {
            f"{job}, {label}": Contender([*program, *words], source, out)
            for job, words in jobs.items()
            for label, program in programs.items()
        }
        figures = compare(contenders, settings.repeats)
    print_figures(f"{shape.size()} parameters", figures)
    time = {name: figure.seconds for name, figure in figures.items()}
    return [
        Target(f"{job}: time against {label}", time[f"{job}, {OURS}"] / time[f"{job}, {label}"], "x", at_most=most)
        for label, most in ((LOCAL_ONLY, 1), (RELEASE, None))
        for job in jobs
    ]
