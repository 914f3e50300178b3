"""What `doctor` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass

from shardwright.commands.doctor.findings import LaunchFinding
from shardwright.commands.doctor.machine import Gpu, Machine
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.text import pluralize

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Planned:
    """A launch as it is written. A size is None where only the running job can know it."""

    launcher: str
    nodes: int | None
    world_size: int | None
    file: str | None
    line: int | None

    @classmethod
    def of(cls, job: JobShape) -> Planned:
        launch = job.launch
        name = "Lightning" if launch.launcher == "python" and job.program.lightning else launch.title
        return cls(
            name if launch.context.srun is None else f"srun {name}", *job.size, launch.context.file, launch.context.line
        )

    def __str__(self) -> str:
        ranks = pluralize(self.world_size, "rank") if self.world_size else "an unknown number of ranks"
        nodes = f" on {pluralize(self.nodes, 'node')}" if self.nodes else ""
        return f"{self.launcher}, {ranks}{nodes}" + (f" ({self.file}:{self.line})" if self.file else "")


@dataclass(frozen=True)
class DoctorResult:
    """What was checked, and what was found.

    Attributes:
        ok: Whether no finding is an error.
        findings: Errors first, then warnings, then notes.
        files: Every script, config and hostfile that was read.
        gpu: The hardware that was checked for, if any is known.
        report: The Markdown report, if one was asked for.
    """

    ok: bool
    findings: tuple[LaunchFinding, ...]
    launches: tuple[Planned, ...]
    files: tuple[str, ...]
    machine: Machine
    gpu: Gpu | None
    report: str | None = None
