"""Direct and background saves, beside DeepSpeed's own ``save_checkpoint``, in a job that really trains."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.support.checkpoints import WORLD_SIZE
from benchmarks.support.measure import Settings
from benchmarks.support.report import Pair, Target
from tests.live.harness import Jobs

ROWS = {
    "stock": "stock `save_checkpoint`, not synced",
    "stock synced": "the same, then `fsync`",
    "direct": "direct save, synced",
    "stall": "background save: stall",
    "durable": "background save: until durable, while training",
    "step": "a step",
    "step meanwhile": "a step during a background save",
}


def times_of_job(settings: Settings, module: str, stage: int) -> dict[str, list[float]]:
    settings.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.work) as name, Jobs(None, Path(name, "run"), Path(name)) as jobs:
        jobs.torchrun(["-m", module, stage, settings.repeats], WORLD_SIZE, timeout=3600).results()
        return json.loads((jobs.folder / "times.json").read_text())


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        times = times_of_job(settings, "benchmarks.support.saving_job", stage)
        time = {key: statistics.median(samples) for key, samples in times.items()}
        print(f"| ZeRO-{stage}, {time['bytes'] / 2**30:.1f} GiB | Median | Range |\n| --- | --- | --- |")
        for key, label in ROWS.items():
            print(f"| {label} | {time[key]:.2f} s | {min(times[key]):.2f} to {max(times[key]):.2f} s |")
        print(flush=True)
        title = f"ZeRO-{stage}:"
        stall = Pair("background save: stall", "`save_checkpoint`, not synced", time["stock"], time["stall"])
        direct = Pair("direct save, synced", "`save_checkpoint`, synced", time["stock synced"], time["direct"])
        targets += [
            Target(
                f"{title} stock save against the stall", time["stock"] / time["stall"], "x", at_least=10, pair=stall
            ),
            Target(
                f"{title} direct save against stock, synced",
                time["direct"] / time["stock synced"],
                "x",
                at_most=1,
                pair=direct,
            ),
            Target(f"{title} step during a background save", time["step meanwhile"] / time["step"], "x"),
        ]
    return targets
