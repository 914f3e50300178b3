"""CUDA_VISIBLE_DEVICES against the launcher's own choice of GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from shardwright.commands.doctor.findings import LaunchFinding
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.words import is_known, number, quote
from shardwright.text import pluralize


def check_devices(job: JobShape) -> Iterator[LaunchFinding]:
    launch, visible = job.launch, job.visible
    ids = job.settings.get("gpu_ids", "all")
    chosen = None if ids == "all" or not is_known(str(ids)) else str(ids).strip("[]").replace(" ", "").split(",")
    if visible and len(set(visible)) < len(visible):
        cause = "CUDA_VISIBLE_DEVICES names a GPU twice, which CUDA refuses"
        fix = f"export CUDA_VISIBLE_DEVICES={quote(','.join(dict.fromkeys(visible)))}"
        yield launch.finding("error", "visible-devices", cause, fix)
    elif visible and launch.launcher == "deepspeed":
        yield from _deepspeed(job, visible)
    elif visible and chosen and not set(chosen) <= set(visible):
        cause = f"gpu_ids replaces CUDA_VISIBLE_DEVICES: the job takes GPUs {','.join(chosen)}, not {','.join(visible)}"
        yield launch.finding("error", "visible-devices", cause, launch.setting(gpu_ids=quote(",".join(visible))))
    elif (devices := chosen or visible) and job.per_node and not job.by_hostfile:
        yield from _count(job, job.per_node, len(devices), "gpu_ids" if chosen else "CUDA_VISIBLE_DEVICES")


def _count(job: JobShape, processes: int, devices: int, origin: str) -> Iterator[LaunchFinding]:
    launch = job.launch
    cause = f"{origin} leaves {pluralize(devices, 'GPU')} for {pluralize(processes, 'rank')} on each node"
    if launch.launcher == "python":
        if processes > devices:
            fix = f"export CUDA_VISIBLE_DEVICES={','.join(map(str, range(processes)))}"
            yield launch.finding("error", "visible-devices", cause, fix)
        return
    name = launch.names("per_node")
    changes = launch.setting(**{name: devices * (job.size[0] or 1 if name == "num_processes" else 1)})
    if processes > devices:
        yield launch.finding("error", "visible-devices", cause, changes)
    elif processes < devices and name not in job.settings and launch.step is None:
        yield launch.finding("warning", "idle-gpus", f"{cause}, since --{name} is not given", changes)


def _deepspeed(job: JobShape, visible: list[str]) -> Iterator[LaunchFinding]:
    launch, listed = job.launch, ",".join(visible)
    count, included = number(job.settings.get("num_gpus")), job.chosen("include")
    if job.hostfile:
        if visible != [str(index) for index in range(job.per_node or len(visible))] and job.slots and not included:
            cause = f"with a hostfile, deepspeed ignores CUDA_VISIBLE_DEVICES={listed} and counts GPUs from 0"
            include = quote("@".join(f"{host}:{listed}" for host in job.slots))
            changes = launch.setting(include=include, num_gpus=None, num_nodes=None, exclude=None)
            yield launch.finding("warning", "visible-devices", cause, changes)
        return
    flag = "num_gpus" if count else "include"
    taken = [str(index) for index in range(min(count, 1024))] if count else (included or {}).get("localhost")
    # SLURM may hide the other GPUs and number these from 0, so a name such as GPU-1f2e proves no clash.
    if taken and not set(taken) <= set(visible) and all(entry.isdigit() for entry in visible):
        cause = f"--{flag} makes deepspeed ignore CUDA_VISIBLE_DEVICES={listed}: it takes GPUs {','.join(taken)}"
        fewer = f"localhost:{','.join(visible[: len(taken)])}" if len(taken) < len(visible) else None
        changes = launch.setting(num_gpus=None, num_nodes=None, include=fewer)
        yield launch.finding("error", "visible-devices", cause, changes)
    elif job.chosen("exclude"):
        cause = f"--exclude makes deepspeed ignore CUDA_VISIBLE_DEVICES={listed}"
        yield launch.finding("warning", "visible-devices", cause, launch.setting(exclude=None))
