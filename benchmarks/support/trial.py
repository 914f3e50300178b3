"""An export through a real server, beside release 0.1 and other tools. The server shares the cores."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.support.baseline import RELEASE, command, released
from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, compare, files, identical, measure
from benchmarks.support.report import Target, print_figures

OURS, OLD = "`export`", f"`export`, {RELEASE}"


class Trial:
    """`kept` is an export from the local disk, which every other must equal."""

    def __init__(self, settings: Settings, source: Path, scratch: Path) -> None:
        self.repeats, self.source, self.scratch = settings.repeats, source, scratch
        self.kept, self.out = scratch / "kept", scratch / "out"
        self.programs = {OLD: command(released(settings.work)), OURS: command()}
        measure(Contender([*command(), "export", source, self.kept]))

    def exports(self, prefix: list[str], source: object) -> dict[str, Contender]:
        found = {
            label: Contender([*prefix, *program, "export", str(source), self.out], writes=self.out)
            for label, program in self.programs.items()
        }
        measure(found[OURS])
        identical(self.out, self.kept)
        return found

    def compare(self, title: str, contenders: Mapping[str, Contender]) -> list[Target]:
        figures = compare(contenders, self.repeats)
        print_figures(title, figures)
        ours, size = figures.pop(OURS), sum(file.stat().st_size for file in files(self.kept))
        return [
            Target(title, size / 1e6 / ours.seconds, " MB/s"),
            Target(f"{title}: peak memory", ours.peak_mib, " MiB", at_most=320),
            *(
                Target(f"{title}: speed against {label}", it.seconds / ours.seconds, "x")
                for label, it in figures.items()
            ),
        ]


@contextlib.contextmanager
def new_trial(settings: Settings) -> Iterator[Trial]:
    source = checkpoint(settings.work, 3)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        yield Trial(settings, source, Path(name))
