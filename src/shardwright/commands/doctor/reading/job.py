"""The job that a launch would really start: its settings, its hosts and its size."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardwright.commands.doctor.reading.launch import Launch
from shardwright.commands.doctor.reading.program import Program, read_program
from shardwright.commands.doctor.reading.words import is_known, number
from shardwright.errors import ShardwrightError
from shardwright.launch.config_files import ConfigFile, read_config_file
from shardwright.launch.ds_config import accelerate_settings
from shardwright.launch.hostfile import read_hostfile

#: DeepSpeed reads this hostfile when none is named.
DEFAULT_HOSTFILE = "/job/hostfile"


@dataclass(frozen=True)
class JobShape:
    """A size is None where it cannot be told. `given` is an Accelerate config that the user named to us."""

    launch: Launch
    given: ConfigFile | None = None

    @cached_property
    def program(self) -> Program:
        return read_program(self.launch)

    @cached_property
    def accelerate_config(self) -> ConfigFile | None:
        """The one that `accelerate launch` would read."""
        if self.launch.launcher != "accelerate":
            return None
        flag = self.launch.flag("config_file")
        home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        path = self.launch.context.find(flag.value or "" if flag else f"{home}/accelerate/default_config.yaml")
        if path is None or (flag is None and self.given):
            return self.given
        try:
            return read_config_file(path)
        except ShardwrightError:  # the config's own check says why
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The launcher's flags, over what its config file or the environment gives."""
        launch = self.launch
        settings = accelerate_settings(self.accelerate_config.values) if self.accelerate_config else {}
        if launch.launcher == "torchrun":
            settings = {name[4:].lower(): value for name, value in launch.environment.items() if name[:4] == "PET_"}
        settings |= {flag.name: True if flag.value is None else flag.value for flag in launch.flags if flag.name}
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def partial(self) -> bool:
        """Whether a setting that we do not see may yet be set."""
        unread = self.launch.flag("config_file") is not None and self.accelerate_config is None
        return self.launch.partial or unread

    @property
    def uses_deepspeed(self) -> bool:
        """Whether `accelerate launch` is told to."""
        return "use_deepspeed" in self.settings or self.settings.get("distributed_type") == "DEEPSPEED"

    @property
    def by_hostfile(self) -> bool:
        """Whether DeepSpeed's launcher places the processes."""
        if self.launch.launcher == "accelerate":
            several = (number(self.settings.get("num_machines")) or 1) > 1
            return self.uses_deepspeed and several and self.settings.get("deepspeed_multinode_launcher") != "standard"
        return self.launch.launcher == "deepspeed"

    @property
    def once_per_node(self) -> bool:
        """Whether the launcher must be started on every node, since it reaches no other by itself."""
        no_ssh = "no_ssh" in self.settings or self.settings.get("deepspeed_multinode_launcher") == "nossh"
        return no_ssh or not self.by_hostfile

    @property
    def hostfile(self) -> str | None:
        name = self.settings.get("hostfile", self.settings.get("deepspeed_hostfile"))
        if name is None and self.launch.launcher == "deepspeed" and os.path.isfile(DEFAULT_HOSTFILE):
            return DEFAULT_HOSTFILE
        return name if isinstance(name, str) and self.by_hostfile and name not in ("", "None", "/dev/null") else None

    @property
    def writes_hostfile(self) -> bool:
        """Whether an earlier command may write the hostfile, so that what is there now says nothing."""
        name = os.path.basename(self.hostfile or "")
        return any(
            name in map(os.path.basename, line.replace("=", " ").split()) for line in self.launch.context.earlier
        )

    @cached_property
    def slots(self) -> dict[str, int] | None:
        """What the hostfile offers."""
        path = self.launch.context.find(self.hostfile) if self.hostfile and not self.writes_hostfile else None
        try:
            return {host.name: host.slots or 0 for host in read_hostfile(path)} if path else None
        except ShardwrightError:  # the hostfile's own check says why
            return None

    @property
    def visible(self) -> list[str] | None:
        """The entries of CUDA_VISIBLE_DEVICES."""
        value = self.launch.environment.get("CUDA_VISIBLE_DEVICES", "")
        return [entry.strip() for entry in value.split(",") if entry.strip()] or None if is_known(value) else None

    def chosen(self, name: str) -> dict[str, list[str]] | None:
        """Hosts and slots from DeepSpeed's `include` or `exclude`, as in `node1:0,1@node2`."""
        value = self.settings.get(name)
        if not isinstance(value, str) or not value or not is_known(value):
            return None
        hosts: dict[str, list[str]] = {}
        for host, _, slots in (entry.partition(":") for entry in value.split("@")):
            hosts.setdefault(host, []).extend(slots.split(",") if slots else [])
        return hosts

    @cached_property
    def size(self) -> tuple[int | None, int | None]:
        """Nodes, and processes in all."""
        step, launcher, settings = self.launch.step, self.launch.launcher, self.settings
        if launcher == "python":
            if self.launch.context.srun is not None and step:
                return step.nodes, _times(step.nodes, step.tasks_per_node)
            nodes = self.program.settings.get("num_nodes")
            return nodes, _times(nodes, self.program.settings.get("devices"))
        gpus = len(self.visible) if self.visible else step.gpus_per_node if step else None
        default = None if self.partial else 1
        if launcher == "torchrun":
            least, _, most = str(settings.get("nnodes", default)).partition(":")
            nodes = number(least) if most in ("", least) else None
            each = settings.get("nproc_per_node", default)
            return nodes, _times(nodes, gpus if each in ("gpu", "auto") else number(each))
        if launcher == "accelerate":
            nodes = number(settings.get("num_machines", default))
            return nodes, number(settings.get("num_processes", gpus if default else None))
        return self._deepspeed_size(gpus)

    @property
    def per_node(self) -> int | None:
        nodes, world = self.size
        if self.launch.launcher in ("torchrun", "deepspeed") and not nodes:
            return number(self.settings.get(self.launch.names("per_node")))
        return world // nodes if nodes and world and world % nodes == 0 else None

    def _deepspeed_size(self, gpus: int | None) -> tuple[int | None, int | None]:
        sizing = [self.settings.get(name, "") for name in ("include", "exclude", "num_nodes", "num_gpus")]
        if self.partial or (self.hostfile and not self.slots) or not is_known("".join(map(str, sizing))):
            return number(self.settings.get("num_nodes")), None
        if not self.hostfile and self.chosen("exclude"):
            return 1, None
        counts: dict[str, int | None] = dict(self.slots) if self.slots else {"localhost": gpus}
        if included := self.chosen("include"):
            counts = {host: len(set(slots)) or counts.get(host) for host, slots in included.items()}
        for host, slots in (self.chosen("exclude") or {}).items():
            if (left := (counts.pop(host, 0) or 0) - len(set(slots))) > 0 and slots:
                counts[host] = left
        hosts = list(counts.values())[: number(self.settings.get("num_nodes")) or None]
        each = [number(self.settings.get("num_gpus")) or count or 0 for count in hosts]
        return len(hosts), sum(each) if all(each) else None


def training_jobs(jobs: list[JobShape], *, has_srun: bool) -> list[JobShape]:
    """Leaves out the plain Python commands that prepare data or clean up."""
    if training := [job for job in jobs if job.launch.launcher != "python" or job.program.trains]:
        return training
    # Nothing tells them apart, so the one that srun starts, or that is named for it, is taken to train.
    likely = [job for job in jobs if job.launch.context.srun is not None or not has_srun]
    named = [job for job in likely if job.launch.script and re.search("train|tune|fit|sft", job.launch.script.name)]
    return (named or likely)[-1:]


def _times(nodes: int | None, each: int | None) -> int | None:
    return nodes * each if nodes and each else None
