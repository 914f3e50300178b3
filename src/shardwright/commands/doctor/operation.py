"""`doctor`: reads what it is given, runs every check that applies, and orders the findings."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardwright.commands.doctor.checks.bf16 import check_launch_bf16
from shardwright.commands.doctor.checks.command import check_command
from shardwright.commands.doctor.checks.devices import check_devices
from shardwright.commands.doctor.checks.hosts import check_hostfile, check_hosts
from shardwright.commands.doctor.checks.nodes import check_nodes
from shardwright.commands.doctor.checks.script import check_script, check_stray
from shardwright.commands.doctor.checks.tasks import check_tasks
from shardwright.commands.doctor.configs import Configs
from shardwright.commands.doctor.findings import LaunchFinding, from_error
from shardwright.commands.doctor.machine import Gpu, Machine, named_gpu, required_gpu, this_machine
from shardwright.commands.doctor.reading.finder import Finder
from shardwright.commands.doctor.reading.job import JobShape, training_jobs
from shardwright.commands.doctor.result import AnyPath, DoctorResult, Planned
from shardwright.commands.protect import protect_checkpoints
from shardwright.errors import ShardwrightError
from shardwright.launch.hostfile import read_hostfile
from shardwright.storage.commit import check_output, write_file

_ORDER = ("error", "warning", "note")


def doctor(
    command: str | Sequence[str] | None = None,
    *,
    script: AnyPath | None = None,
    config: AnyPath | None = None,
    hostfile: AnyPath | None = None,
    gpu: str | None = None,
    report: AnyPath | bool | None = None,
    checkpoint: AnyPath | None = None,
    logs: AnyPath | Sequence[AnyPath] = (),
    force: bool = False,
) -> DoctorResult:
    """Check a launch command, a batch script, a config and a hostfile, and the files that they name. Nothing is run.

    A mistake is a finding in the result, not an exception. `command` is a line of shell or a list of words. `gpu` names
    the target's hardware, such as "V100". With `report`, the result also holds a Markdown report, which takes in
    `checkpoint` and the ends of `logs`; if `report` is a path, it is written there, over an old one only with `force`.
    """
    output = None if report is None or isinstance(report, bool) else Path(report)
    if output:
        check_output(output, folder=False, force=force)
        protect_checkpoints(output)
    if command is not None and not isinstance(command, str):
        words = [os.fspath(word) for word in command]
        command = words[0] if len(words) == 1 else words
    visit = _Visit(this_machine(), required_gpu(gpu) if gpu else None, Finder(), _text(config), _text(hostfile))
    findings = list(visit.read(command, _text(script)))
    jobs = visit.jobs()
    findings += visit.check(jobs)
    findings = sorted(dict.fromkeys(findings), key=lambda finding: _ORDER.index(finding.severity))
    result = DoctorResult(
        ok=all(finding.severity != "error" for finding in findings),
        findings=tuple(findings),
        launches=tuple(Planned.of(job) for job in jobs),
        files=tuple(visit.files),
        machine=visit.machine,
        gpu=visit.target(jobs[-1] if jobs else None),
    )
    if not report:
        return result

    from shardwright.commands.doctor.report import markdown

    line = command if isinstance(command, str) else shlex.join(command or [])
    text = markdown(result, line, checkpoint, [logs] if isinstance(logs, str | os.PathLike) else logs)
    if output:
        write_file(output, text.encode())
    return replace(result, report=text)


@dataclass
class _Visit:
    machine: Machine
    gpu: Gpu | None
    finder: Finder
    config: str | None
    hostfile: str | None

    def __post_init__(self) -> None:
        self.configs = Configs(self.machine.versions.get("deepspeed"))
        self.given = self.configs.read(self.config) if self.config is not None else None
        self.hostfiles: dict[str, str] = {}

    @property
    def files(self) -> list[str]:
        configs = [file.source.path for file in self.configs.files.values() if file]
        broken = [finding.file for finding in self.configs.unreadable if finding.file]
        paths = [*(source.path for source in self.finder.scripts), *configs, *broken, *self.hostfiles.values()]
        return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]

    def read(self, command: str | list[str] | None, script: str | None) -> Iterator[LaunchFinding]:
        try:
            if command:
                self.finder.command(command, os.environ)
            if script is not None and script not in (source.path for source in self.finder.scripts):
                self.finder.script(script)
        except ShardwrightError as error:
            yield from_error(error, "script")
            return
        if (command or script) and not self.jobs():
            cause = "found no deepspeed, torchrun, accelerate launch or Python script, so no launch was checked"
            advice = "If a variable or another program starts the job, give its command after --."
            yield LaunchFinding("warning", "no-launch", cause, advice=advice, file=script)

    def jobs(self) -> list[JobShape]:
        given = self.given if self.given and self.given.is_accelerate else None
        return training_jobs(
            [JobShape(launch, given) for launch in self.finder.launches], has_srun=self.finder.has_srun
        )

    def target(self, job: JobShape | None) -> Gpu | None:
        """The weakest GPU that the job will run on. A login node's says nothing of a SLURM job's."""
        step = job.launch.step if job else None
        if self.gpu:
            return self.gpu
        if step:
            return next(filter(None, map(named_gpu, step.gpu_names)), None)
        gpus = [gpu for at, gpu in enumerate(self.machine.gpus) if not job or str(at) in (job.visible or [str(at)])]
        return min(gpus, key=lambda gpu: gpu.capability or 100, default=None)

    def check(self, jobs: list[JobShape]) -> Iterator[LaunchFinding]:
        for source in self.finder.scripts:
            yield from check_script(source)
        for launch, stray in self.finder.strays:
            yield check_stray(launch, stray)
        alone = not any(
            job.launch.context.remote or job.launch.context.srun is not None or job.hostfile for job in jobs
        )
        for job in jobs:
            yield from self._job(job, alone)
        if self.hostfile is not None:
            yield from self._hostfile(self.hostfile, launched=False)
        if self.given and not self.configs.is_used(self.given, jobs):
            last = jobs[-1] if jobs else None
            yield from self.configs.given(self.given, last, last.size[1] if last else self._slots(), self.target(last))
        yield from self.configs.unreadable

    def _job(self, job: JobShape, alone: bool) -> Iterator[LaunchFinding]:
        mistakes = list(check_command(job))
        yield from mistakes
        # A flag that was lost leaves the job's size wrong, and all that follows from that would only be noise.
        sized = all(finding.severity != "error" for finding in mistakes)
        if sized:
            yield from check_tasks(job)
            nodes = list(check_nodes(job, alone=alone))
            yield from nodes or check_hosts(job, self.hostfile)
            yield from check_devices(job)
        if job.hostfile and not job.writes_hostfile and (path := job.launch.context.find(job.hostfile)):
            yield from self._hostfile(path, launched=True)
        gpu = self.target(job)
        yield from self.configs.of_job(job, job.size[1] if sized else None, gpu)
        if gpu and gpu.lacks_bf16:
            yield from check_launch_bf16(job.launch, gpu)

    def _hostfile(self, path: str, *, launched: bool) -> Iterator[LaunchFinding]:
        if os.path.realpath(path) not in self.hostfiles:
            self.hostfiles[os.path.realpath(path)] = path
            yield from check_hostfile(path, launched=launched)

    def _slots(self) -> int | None:
        try:
            slots = [host.slots or 0 for host in read_hostfile(self.hostfile)] if self.hostfile else [0]
        except ShardwrightError:  # its own check has said why
            return None
        return sum(slots) if all(slots) else None


def _text(path: AnyPath | None) -> str | None:
    return None if path is None else os.path.expanduser(path)
