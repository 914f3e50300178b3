"""Figures and targets as Markdown."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import psutil
from cpuinfo import get_cpu_info

from benchmarks.support.checkpoints import WORLD_SIZE
from benchmarks.support.measure import Figure
from tests.live import devices


@dataclass(frozen=True)
class Pair:
    """Two bars of the chart."""

    job: str
    stock: str
    stock_seconds: float
    seconds: float


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None  # with neither bound, the value is only reported
    pair: Pair | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def row(self) -> list[str]:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        goal = ", ".join(f"{word} {bound:g}{self.unit}" for word, bound in bounds.items() if bound is not None)
        value = f"{self.value:.{2 if self.value < 20 else 0}f}{self.unit}"
        return [self.name, value, goal, goal and ("met" if self.met else "MISSED")]


def machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed", "numpy"))
    memory = psutil.virtual_memory().total / 2**30
    hardware = f"{os.cpu_count()} cores of {get_cpu_info().get('brand_raw')}, {memory:.0f} GiB"
    return f"{hardware}; Python {platform.python_version()}, {packages}. Jobs have {devices.describe(WORLD_SIZE)}"


def print_figures(title: str, figures: Mapping[str, Figure]) -> None:
    rows = [
        [name, f"{one.seconds:.2f} s", f"{min(one.times):.2f} to {max(one.times):.2f} s", f"{one.peak_mib:,.0f} MiB"]
        for name, one in figures.items()
    ]
    _print_table([title, "Median", "Range", "Peak memory"], rows)


def print_targets(targets: Iterable[Target]) -> None:
    _print_table(["Measure", "Result", "Target", ""], [target.row() for target in targets])


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(row), "|")
    print(flush=True)
