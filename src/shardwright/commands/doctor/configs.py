"""Finds the configs that a job reads, and checks each as that job would use it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.commands.doctor.checks.bf16 import check_config_bf16
from shardwright.commands.doctor.checks.keys import at_key, check_accelerate_keys, check_keys, check_syntax
from shardwright.commands.doctor.checks.settings import Use, check_settings
from shardwright.commands.doctor.findings import LaunchFinding, from_error
from shardwright.commands.doctor.machine import Gpu
from shardwright.commands.doctor.reading.flags import Flag
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.words import is_known, number
from shardwright.errors import ShardwrightError
from shardwright.launch.config_files import ConfigFile, read_config_file
from shardwright.launch.ds_config import DeepSpeedConfig, accelerate_settings, find_pointed, from_accelerate, pointer_of


class Configs:
    """`files` holds every config that was opened, by its real path; None if it could not be read."""

    def __init__(self, deepspeed: str | None) -> None:
        self.deepspeed = deepspeed
        self.files: dict[str, ConfigFile | None] = {}
        self.unreadable: list[LaunchFinding] = []
        self.uses: list[Use] = []

    def read(self, path: str) -> ConfigFile | None:
        key = os.path.realpath(os.path.expanduser(path))
        if key not in self.files:
            try:
                self.files[key] = read_config_file(path)
            except ShardwrightError as error:
                self.files[key] = None
                self.unreadable.append(from_error(error, "config"))
        return self.files[key]

    def of_job(self, job: JobShape, world: int | None, gpu: Gpu | None) -> Iterator[LaunchFinding]:
        """The configs that the launch names."""
        launch = job.launch
        if launch.launcher == "accelerate":
            if (flag := launch.flag("config_file")) and not job.accelerate_config:
                yield from self._named(job, flag, "Accelerate", world, gpu)
            elif job.accelerate_config or job.uses_deepspeed:
                file = job.accelerate_config and self.read(job.accelerate_config.source.path)
                yield from self._accelerate(file, job.settings, job, world, gpu)
        for name, reader in (("deepspeed", "Trainer"), ("deepspeed_config", "DeepSpeed")):
            # Trainer also takes the JSON itself, and other scripts have a switch of that name.
            if (flag := launch.argument(name)) and flag.value and "." in flag.value and "{" not in flag.value:
                yield from self._named(job, flag, reader, world, gpu)

    def given(
        self, file: ConfigFile, job: JobShape | None, world: int | None, gpu: Gpu | None
    ) -> Iterator[LaunchFinding]:
        """A config that the user named to us, and no launch did."""
        if file.is_accelerate:
            settings = accelerate_settings(file.values)
            yield from self._accelerate(file, settings, job, world or number(settings.get("num_processes")), gpu)
            return
        reader = None
        if job and job.program.lightning:
            reader = "Lightning"
        elif job and (flag := job.launch.argument("deepspeed")) and flag.value:
            reader = "Trainer"
        config = DeepSpeedConfig(file.values, file.source.path)
        yield from self._check(Use(config, file, reader, job.launch if job else None, world), gpu)

    def is_used(self, file: ConfigFile, jobs: list[JobShape]) -> bool:
        paths = [use.file.source.path for use in self.uses if use.file]
        paths += [job.accelerate_config.source.path for job in jobs if job.accelerate_config]
        return os.path.realpath(file.source.path) in map(os.path.realpath, paths)

    def _named(
        self, job: JobShape, flag: Flag, reader: str, world: int | None, gpu: Gpu | None
    ) -> Iterator[LaunchFinding]:
        path = job.launch.context.find(flag.value or "")
        if path is None and is_known(flag.value or ""):
            cause = f"there is no {flag.value} here, so it was not checked"
            advice = "Run this from the folder that the job starts in, or name the file with --config."
            yield job.launch.finding("warning", "config-missing", cause, {}, advice)
        elif path and (file := self.read(path)):
            config = DeepSpeedConfig(file.values, path)
            if file.is_accelerate:
                cause = f"{flag.spelling} takes DeepSpeed's own config, and {flag.value} is Accelerate's"
                yield job.launch.finding("error", "config", cause, {}, "Give it to accelerate launch --config_file.")
            else:
                yield from self._check(Use(config, file, reader, job.launch, world), gpu)

    def _accelerate(
        self,
        file: ConfigFile | None,
        settings: Mapping[str, Any],
        job: JobShape | None,
        world: int | None,
        gpu: Gpu | None,
    ) -> Iterator[LaunchFinding]:
        launch = job.launch if job else None
        if file:
            yield from check_syntax(file, "Accelerate" if job else None)
            yield from check_accelerate_keys(file)
        pointed = None
        if pointer := pointer_of(settings):
            path = (launch and launch.context.find(pointer)) or find_pointed(pointer, file.source.path if file else "")
            if not path and is_known(pointer):
                cause = f"there is no {pointer} here, so it was not checked"
                advice = "Accelerate looks for it from the folder that the job starts in."
                yield at_key(file, "deepspeed_config_file", "warning", "config-missing", cause, None, advice)
            if not path or not (pointed := self.read(path)):
                return
        config = from_accelerate(settings, pointed.values if pointed else None, None)
        use = Use(config, pointed or file, "Accelerate" if job else None, launch, world)
        if settings.get("distributed_type") == "DEEPSPEED" or settings.get("use_deepspeed") or pointed:
            yield from self._check(use, gpu)
        elif gpu and gpu.lacks_bf16:
            yield from check_config_bf16(use, gpu)

    def _check(self, use: Use, gpu: Gpu | None) -> Iterator[LaunchFinding]:
        self.uses.append(use)
        if use.file and not use.inline:
            yield from check_syntax(use.file, use.reader)
            yield from check_keys(use.file, self.deepspeed)
        yield from check_settings(use)
        if gpu and gpu.lacks_bf16:
            yield from check_config_bf16(use, gpu)
