"""A commit and a resume at another layout with 1,024 simulated ranks, beside the way that release 0.1 did them."""

import tempfile
from pathlib import Path

from benchmarks.support import many_commits, many_resumes
from benchmarks.support.measure import Settings
from benchmarks.support.report import Target

RANKS = 1024
FEWER = RANKS // 4
OLD, SHARED, PRIVATE = "every checksum to every rank", "one shared disk", "a disk on each node of 8"


def run(settings: Settings) -> list[Target]:
    return [*commits(), *resumes(settings.work)]


def commits() -> list[Target]:
    """The ranks are threads of one process, so the times are those of one core doing the work of all."""
    print(f"| Commit of {many_commits.SAVE / 1e12:.1f} TB | Ranks | Through the store | Requests | Polls | Time |")
    print("| --- | --- | --- | --- | --- | --- |")
    found = {}
    for label, node in ((OLD, None), (SHARED, RANKS), (PRIVATE, 8)):
        for ranks in (FEWER, RANKS):
            cost = found[label, ranks] = many_commits.commit(ranks, node)
            cells = f"{cost.bytes / 1e6:,.1f} MB | {cost.requests:,} | {cost.polls:,} | {cost.seconds:.2f} s"
            print(f"| {label} | {ranks:,} | {cells} |", flush=True)
    print()
    targets = []
    for label in (SHARED, PRIVATE):
        ours, growth = found[label, RANKS], found[label, RANKS].bytes / found[label, FEWER].bytes
        targets += [
            Target(f"commit, {label}: bytes before, against now", found[OLD, RANKS].bytes / ours.bytes, "x"),
            Target(f"commit, {label}: bytes with four times the ranks", growth, "x", at_most=4.4),
        ]
    return targets


def resumes(work: Path) -> list[Target]:
    """A few ranks of the new job take turns, and their mean stands for each of the others."""
    print("| Resume at stage 3, for each rank | Ranks | Shards opened | Opens | Read | Time |")
    print("| --- | --- | --- | --- | --- | --- |")
    found = {}
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as name:
        for ranks, folder in many_resumes.saves(Path(name), (FEWER, RANKS)).items():
            for label, divided in (("each rank checks every shard", False), ("the ranks divide the shards", True)):
                new = ranks * 3 // 4
                cost = found[divided, ranks] = many_resumes.resume(folder, new, divided=divided)
                cells = f"{cost.files:,.0f} | {cost.opens:,.0f} | {cost.bytes / 1e6:.2f} MB | {cost.seconds:.3f} s"
                print(f"| {label} | {ranks:,} to {new:,} | {cells} |", flush=True)
    print()
    ours = found[True, RANKS].opens
    return [
        Target("resume: opens before, against now", found[False, RANKS].opens / ours, "x"),
        Target("resume: all opens with four times the ranks", 4 * ours / found[True, FEWER].opens, "x", at_most=4.4),
    ]
