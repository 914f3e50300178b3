"""SLURM's tasks and GPUs against the processes that a launch starts.

A launcher wants one task on each node and starts a process for each GPU itself. Lightning, and any script that srun
starts directly, wants one task for each GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shardwright.commands.doctor.findings import LaunchFinding, Severity
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.launch import replacing
from shardwright.commands.doctor.reading.slurm import FIRST_NODE, NODE_RANK, Allocation
from shardwright.text import pluralize

_TASKS = ("ntasks", "ntasks-per-node")


def check_tasks(job: JobShape) -> Iterator[LaunchFinding]:
    step = job.launch.step
    if step is None or job.launch.context.remote:
        return
    if job.launch.launcher != "python":
        yield from _launcher_tasks(job, step)
        yield from _launcher_gpus(job, step)
    elif not job.program.spawns:
        yield from _direct(job, step)


def _launcher_tasks(job: JobShape, step: Allocation) -> Iterator[LaunchFinding]:
    launch, tasks = job.launch, step.tasks_per_node
    if launch.context.srun is None:
        if tasks and tasks > 1 and str(job.settings.get("launcher")).lower() != "slurm":
            cause = (
                f"{tasks} tasks on each node are reserved, but {launch.title} starts its own processes and needs one"
            )
            yield _set_tasks(job, step, 1, "warning", cause)
        return
    total = (step.nodes or 1) * (tasks or 1)
    if tasks is None and step.options.get("ntasks", "").isdigit() and step.nodes is None and job.size[0] == 1:
        tasks = total = int(step.options["ntasks"])
    if not job.once_per_node and total > 1 and job.hostfile:
        cause = f"srun starts {total} copies of {launch.title}, and each starts the whole job on every host over ssh"
        if launch.launcher == "deepspeed":
            address = {} if "master_addr" in job.settings else {"master_addr": FIRST_NODE}
            changes = launch.setting(no_ssh=True, node_rank=NODE_RANK, **address)
        else:
            changes = launch.setting(deepspeed_multinode_launcher="standard", machine_rank=NODE_RANK)
        advice = "Take srun away, or give each node its own part:"
        yield launch.finding("error", "tasks", cause, launch.under_srun(changes), advice)
    # One launcher for each GPU, each as a node of its own, is odd but works.
    elif tasks and tasks > 1 and not (job.per_node == 1 and job.size[0] in (total, None)):
        cause = f"srun starts {tasks} copies of {launch.title} on each node, and each starts its own set of processes"
        yield _set_tasks(job, step, 1, "error", cause)


def _launcher_gpus(job: JobShape, step: Allocation) -> Iterator[LaunchFinding]:
    launch, processes, gpus = job.launch, job.per_node, step.gpus_per_node
    if launch.context.srun is not None and (step.tasks_per_node or 1) > 1:
        return
    if not processes or not gpus or processes == gpus or job.size[0] not in (step.nodes, None):
        return
    name = launch.names("per_node")
    changes = launch.setting(**{name: gpus * (job.size[0] or 1) if name == "num_processes" else gpus})
    changes |= launch.setting(include=None, exclude=None)
    cause = (
        f"{launch.title} starts {pluralize(processes, 'rank')} on each node, and the job has "
        f"{pluralize(gpus, 'GPU')} there"
    )
    if processes > gpus:
        yield launch.finding("error", "process-count", cause, changes)
    elif name == "num_processes" and job.size[1] == gpus:
        yield launch.finding("error", "idle-gpus", f"{cause}: num_processes counts all nodes together", changes)
    elif job.visible or name in job.settings or launch.launcher == "deepspeed":
        yield launch.finding("warning", "idle-gpus", cause, changes)
    else:
        yield launch.finding("error", "idle-gpus", f"{cause}: --{name} is not given", changes)


def _direct(job: JobShape, step: Allocation) -> Iterator[LaunchFinding]:
    launch, program = job.launch, job.program
    tasks, gpus, devices = step.tasks_per_node, step.gpus_per_node, program.settings.get("devices")
    wanted = devices or gpus
    under_srun = launch.context.srun is not None
    # Lightning starts its own processes unless it sees SLURM_NTASKS in a job with another name than these.
    defers = (under_srun or step.counts_tasks) and step.options.get("job-name") not in ("bash", "interactive")
    if devices and gpus and devices > gpus:
        cause = f"Lightning is set to devices={devices}, and the job has {pluralize(gpus, 'GPU')} on each node"
        yield _lightning_setting(job, "devices", gpus, cause)
    elif program.lightning and not defers:
        if under_srun and tasks and tasks > 1:
            cause = (
                f"in a job of this name Lightning ignores SLURM, so each of the {tasks} tasks starts its own processes"
            )
            yield _at_option(launch.finding("error", "tasks", cause, "#SBATCH --job-name=train"), step, "job-name")
    elif not under_srun and not program.lightning:
        return
    elif tasks and wanted and tasks != wanted:
        yield _set_tasks(job, step, wanted, "error", _too_few_or_many(job, tasks, wanted))
    elif program.lightning and "ntasks-per-node" not in step.options and step.options.get("ntasks", "1") != "1":
        cause = "Lightning refuses --ntasks unless --ntasks-per-node is given too"
        yield _set_tasks(job, step, wanted or tasks, "error", cause)
    elif devices and gpus and devices < gpus:
        cause = f"Lightning is set to devices={devices}, and the job has {gpus} GPUs on each node"
        yield replace(_lightning_setting(job, "devices", gpus, cause), severity="warning", code="idle-gpus")
    elif under_srun and step.gpus_per_task == 1 and (tasks or 0) > 1 and "gpu-bind" not in step.options:
        cause = "--gpus-per-task shows each task only its own GPU, but the script picks one by its local rank"
        finding = launch.finding("warning", "visible-devices", cause, f"#SBATCH --gpus-per-node={tasks}")
        yield _at_option(finding, step, "gpus-per-task")
    if program.lightning and step.nodes and (nodes := program.settings.get("num_nodes", step.nodes)) != step.nodes:
        cause = f"Lightning is set to num_nodes={nodes}, and the job has {pluralize(step.nodes, 'node')}"
        yield _lightning_setting(job, "num_nodes", step.nodes, cause)


def _too_few_or_many(job: JobShape, tasks: int, wanted: int) -> str:
    who = (
        "Lightning starts no processes under SLURM: it needs" if job.program.lightning else "with no launcher, it takes"
    )
    outcome = f", so only {pluralize(tasks, 'GPU')} would work" if tasks < wanted else ""
    return f"{who} one task for each GPU, and each node has {pluralize(tasks, 'task')} for {wanted}{outcome}"


def _lightning_setting(job: JobShape, name: str, value: int, cause: str) -> LaunchFinding:
    flag = job.launch.argument(name, f"trainer.{name}")
    fix = replacing(flag, f"{flag.spelling}={value}") if flag else f"Trainer(..., {name}={value})"
    return job.launch.finding("error", "process-count" if name == "devices" else "node-count", cause, fix)


def _set_tasks(job: JobShape, step: Allocation, tasks: int | None, severity: Severity, cause: str) -> LaunchFinding:
    """The fix goes where the count was given: on srun's line or on an #SBATCH line."""
    launch = job.launch
    option = f"--ntasks-per-node={tasks or 'N'}"
    own = [flag for flag in launch.context.srun or [] if flag.name in _TASKS]
    words = [*launch.context.outer, *launch.words]
    srun = next((word for word in words if word.name == "srun"), None)
    if srun and (own or step.file is None):
        changes = {word: "" for flag in own for word in flag.words} | {srun: f"{srun.source} {option}"}
        return launch.finding(severity, "tasks", cause, changes)
    advice = "Remove --ntasks, which overrides it." if set(_TASKS) <= step.options.keys() else ""
    if step.gpus_per_task and step.gpus_per_node:
        option += f" --gpus-per-node={step.gpus_per_node}"
        advice = f"{advice} Remove --gpus-per-task.".strip()
    return _at_option(launch.finding(severity, "tasks", cause, f"#SBATCH {option}", advice), step, *reversed(_TASKS))


def _at_option(finding: LaunchFinding, step: Allocation, *names: str) -> LaunchFinding:
    line = next((step.lines[name] for name in names if name in step.lines), None)
    return replace(finding, file=step.file, line=line) if line else finding
