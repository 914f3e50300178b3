"""``python -m benchmarks [NAME...]``: Markdown on stdout, progress on stderr, exit status 1 if a target is missed."""

import argparse
import compileall
import importlib
import os
import pkgutil
import sys
from pathlib import Path

import benchmarks
import shardwright
from benchmarks.support import chart, report, shape
from benchmarks.support.measure import Settings
from tests.live import devices

#: A run of about a second can fall wholly into a slow spell of the machine, so its median needs more than three.
REPEATS = {
    "casts": 9,
    "distant": 1,
    "export": 9,
    "local": 9,
    "peers": 9,
    "remote": 1,
    "s3": 1,
    "saving": 9,
    "scale": 1,
    "stall": 5,
    "verify": 9,
}


def main() -> int:
    found = pkgutil.iter_modules(benchmarks.__path__)
    names = [module.name for module in found if not module.ispkg and not module.name.startswith("_")]
    work = os.environ.get("SHARDWRIGHT_BENCH_WORK", Path(__file__).parents[1] / "build" / "bench")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run benchmarks and print Markdown.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)} (default: all)")
    parser.add_argument(
        "--work",
        type=Path,
        default=work,
        help="where checkpoints are kept and outputs written (default: $SHARDWRIGHT_BENCH_WORK, else build/bench)",
    )
    parser.add_argument("--repeats", type=int, help="runs of each contender (default: 3, and more for short ones)")
    parser.add_argument("--stage", type=int, choices=(2, 3), action="append", help="ZeRO stage (default: both)")
    parser.add_argument(
        "--layers",
        type=int,
        default=shape.layers(),
        help=f"depth of the model that jobs train. Targets are enforced only at the default, {shape.LAYERS}",
    )
    parser.add_argument("--no-chart", action="store_true", help="do without matplotlib")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.layers < 1:
        parser.error("--layers must be at least 1")
    if obstacle := devices.obstacle():
        parser.error(obstacle)
    os.environ[shape.VARIABLE] = str(arguments.layers)

    compileall.compile_dir(Path(shardwright.__file__).parent, quiet=1)  # as pip does when it installs a package
    print(f"{report.machine()}.\n")
    results: list[report.Target] = []
    for name in arguments.names or names:
        settings = Settings(
            arguments.work.resolve(), arguments.repeats or REPEATS.get(name, 3), arguments.stage or (2, 3)
        )
        print(f"## {name}\n\nRuns of each contender: {settings.repeats}.\n")
        targets = importlib.import_module(f"benchmarks.{name}").run(settings)
        report.print_targets(targets)
        results += targets
    pairs = {target.pair.job: target.pair for target in results if target.pair}  # of the last stage
    if pairs and not arguments.no_chart:
        title = f"{shape.size()} parameters, ZeRO-{settings.stages[-1]}"
        chart.draw([*pairs.values()], title, settings.work / "benchmarks.svg")
    return 0 if arguments.layers != shape.LAYERS or all(target.met for target in results) else 1


if __name__ == "__main__":
    sys.exit(main())
