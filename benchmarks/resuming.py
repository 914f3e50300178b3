"""A resume with Shardwright attached, checksums included, beside DeepSpeed's own ``load_checkpoint``."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support.checkpoints import WORLD_SIZE, checkpoint
from benchmarks.support.measure import Figure, Settings, files
from benchmarks.support.report import Pair, Target, print_figures
from tests.live.harness import Jobs


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        same, other = checkpoint(settings.work, stage), checkpoint(settings.work, 5 - stage)
        for file in [*files(other), *files(same)]:
            with file.open("rb") as stream:
                while stream.read(4 << 20):
                    pass
        figures = figures_of_job(settings, ["benchmarks.support.resume_job", stage, same, other, settings.repeats])
        print_figures(f"ZeRO-{stage}, {WORLD_SIZE} ranks (memory added on one rank)", figures)
        elastic, stock, ours = (figure.seconds for figure in figures.values())
        pair = Pair("resume", "`load_checkpoint`", stock, ours)
        targets.append(Target(f"ZeRO-{stage}: resume time against stock", ours / stock, "x", at_most=1, pair=pair))
        targets.append(Target(f"ZeRO-{stage}: from ZeRO-{5 - stage}, against stock at one stage", elastic / stock, "x"))
    return targets


def figures_of_job(settings: Settings, module_and_arguments: Sequence[object]) -> dict[str, Figure]:
    """Runs a job that leaves (seconds, MiB) pairs for each contender in ``samples.json``."""
    settings.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.work) as name, Jobs(None, Path(name, "run"), Path(name)) as jobs:
        jobs.torchrun(["-m", *module_and_arguments], WORLD_SIZE, timeout=1800).results()
        samples = json.loads((jobs.folder / "samples.json").read_text())
    return {
        name: Figure([pair[0] for pair in pairs], max(pair[1] for pair in pairs)) for name, pairs in samples.items()
    }
