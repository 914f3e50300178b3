"""Export, verify and reshard of 1,024 ranks with 1,000 tensors, a million pieces for each state, beside release 0.1."""

import tempfile
from pathlib import Path

from benchmarks.support.baseline import RELEASE, command, released
from benchmarks.support.measure import Contender, Settings, compare, measure, remove
from benchmarks.support.report import Target, print_figures
from benchmarks.support.synthetic import MANY_TENSORS, check_export, many_ranks

JOBS = ("`export`", "`verify`", "`reshard` to 1,000 ranks")


def run(settings: Settings) -> list[Target]:
    source = many_ranks(settings.work)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        out, resharded = Path(name, "out"), Path(name, "resharded")
        words = (["export", source, out], ["verify", source], ["reshard", source, out, "--world-size", "1000"])
        measure(Contender([*command(), "reshard", source, resharded, "--world-size", "1000"]))
        measure(Contender([*command(), "export", resharded, out]))
        check_export(out, MANY_TENSORS)
        remove(resharded)
        contenders = {
            job + label: Contender([*program, *arguments], source, out)
            for job, arguments in zip(JOBS, words, strict=True)
            for label, program in ((f", {RELEASE}", command(released(settings.work))), ("", command()))
        }
        figures = compare(contenders, settings.repeats)
    print_figures("1,024 ranks, 1,000 tensors, 66M parameters", figures)
    gains = {job: figures[f"{job}, {RELEASE}"].seconds / figures[job].seconds for job in JOBS}
    return [Target(f"{job}: speed-up over {RELEASE}", gain, "x", at_least=3) for job, gain in gains.items()]
