"""The commands on a mock store with 30 ms for each request and 50 MB/s on each connection, beside release 0.1."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import shape
from benchmarks.support.baseline import RELEASE, command, released
from benchmarks.support.checkpoints import checkpoint, resharded
from benchmarks.support.measure import Contender, Figure, Settings, compare, files, identical, measure, remove
from benchmarks.support.report import Target, print_figures
from benchmarks.support.synthetic import many_ranks

STORE = "import benchmarks.support.slow_store"
FEW, MANY, INSPECT = "`export` from 2 ranks", "`export` from 128 ranks", "`inspect` of 1,024 ranks"
PATIENCE = 60  # seconds after which the baseline is stopped


def run(settings: Settings) -> list[Target]:
    few = checkpoint(settings.work, 3)
    many = resharded(few, 128)
    jobs = {
        FEW: ("export", few),
        MANY: ("export", many),
        "`verify` of 2 ranks": ("verify", few),
        "`verify` of 128 ranks": ("verify", many),
        "`reshard` from 2 ranks to 3": ("reshard", few),
        "`reshard` from 128 ranks to 3": ("reshard", many),
        INSPECT: ("inspect", many_ranks(settings.work)),
    }
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        kept, out = Path(name, "kept"), Path(name, "out")
        ours = {label: _contender(command(first=STORE), *job, out) for label, job in jobs.items()}
        measure(Contender([*command(), "export", few, kept]))
        measure(ours[MANY])
        identical(out, kept)
        size = sum(file.stat().st_size for file in files(kept))
        remove(kept)
        figures = compare(ours, settings.repeats)
        before = _baseline(settings, jobs, Path(name))
    print_figures(f"{shape.size()} parameters on the mock store", figures)
    print_figures(f"{RELEASE}, all at once, stopped after {PATIENCE} s", before)
    targets = [
        Target(FEW, size / 1e6 / figures[FEW].seconds, " MB/s", at_least=500),
        Target(MANY, size / 1e6 / figures[MANY].seconds, " MB/s", at_least=300),
        Target("peak memory of an export", max(figures[FEW].peak_mib, figures[MANY].peak_mib), " MiB", at_most=320),
        Target(INSPECT, figures[INSPECT].seconds, " s", at_most=10),
    ]
    for label, old in before.items():
        bound = ", at the least" if old.seconds >= PATIENCE else ""
        targets.append(Target(f"{label}: speed-up over {RELEASE}{bound}", old.seconds / figures[label].seconds, "x"))
    return targets


def _contender(program: list[str], verb: str, source: Path, out: Path) -> Contender:
    rest = {"export": [out], "reshard": [out, "--world-size", "3"]}.get(verb, [])
    return Contender([*program, verb, f"slow://{source}", *rest], source, out)


def _baseline(settings: Settings, jobs: dict[str, tuple[str, Path]], scratch: Path) -> dict[str, Figure]:
    """It spends its time waiting, and in turn its runs would take a quarter of an hour."""
    limited = ["sh", "-c", f'timeout -s INT {PATIENCE} "$@" || [ $? = 124 ]', "sh"]
    program = [*limited, *command(released(settings.work), STORE)]
    contenders = [_contender(program, *job, scratch / str(number)) for number, job in enumerate(jobs.values())]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return dict(zip(jobs, pool.map(measure, contenders), strict=True))
