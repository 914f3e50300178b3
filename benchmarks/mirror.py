"""A job with empty disks resumes from a mirror on the mock store, beside release 0.1."""

import tempfile
from pathlib import Path

from benchmarks.resuming import figures_of_job
from benchmarks.support.baseline import RELEASE, ROOT, command, released
from benchmarks.support.checkpoints import WORLD_SIZE, checkpoint
from benchmarks.support.measure import Contender, Settings, files, measure
from benchmarks.support.report import Target, print_figures

OURS = "attached"
_JOB = "benchmarks.support.mirror_job"


def run(settings: Settings) -> list[Target]:
    source, old = checkpoint(settings.work, 3), released(settings.work)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        mirror = Path(name, "mirror")  # a reshard gives it the manifest that a mirror needs
        measure(Contender([*command(old), "reshard", source, mirror, "--world-size", str(WORLD_SIZE)], writes=mirror))
        size = sum(file.stat().st_size for file in files(mirror))
        figures = {
            label: figures_of_job(settings, [_JOB, sources, mirror, settings.repeats])["resume"]
            for label, sources in ((OURS, ROOT / "src"), (RELEASE, old))
        }
    print_figures(f"ZeRO-3, {WORLD_SIZE} ranks (memory added on one rank)", figures)
    return [
        Target("resume from the mirror", size / 1e6 / figures[OURS].seconds, " MB/s"),
        Target(f"speed-up over {RELEASE}", figures[RELEASE].seconds / figures[OURS].seconds, "x", at_least=1),
    ]
