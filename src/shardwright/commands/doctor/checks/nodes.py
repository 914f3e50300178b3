"""Whether a job on several nodes reaches them all, and whether they can find each other."""

from __future__ import annotations

from collections.abc import Iterator

from shardwright.commands.doctor.findings import LaunchFinding
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.slurm import FIRST_NODE, NODE_RANK
from shardwright.commands.doctor.reading.words import is_early, is_known, quote
from shardwright.text import pluralize

_THIS_MACHINE = ("localhost", "127.0.0.1")


def check_nodes(job: JobShape, *, alone: bool) -> Iterator[LaunchFinding]:
    """`alone` says that no other launch in the script reaches the other nodes."""
    launch, step = job.launch, job.launch.step
    if launch.context.remote:
        return
    if step and launch.context.srun is None and alone and (finding := _no_srun(job)):
        yield finding
        return
    if launch.launcher == "python":
        return
    nodes, together = job.size[0], step.nodes if step and launch.context.srun is not None else None
    one_each = step is not None and (step.tasks_per_node or 1) == 1
    whole_job = launch.context.job is None or launch.context.job.nodes == together
    if step and nodes and step.nodes and nodes != step.nodes and one_each and whole_job and together:
        outcome = "it waits for ever for the rest" if nodes > step.nodes else "the nodes do not form one job"
        cause = f"{launch.title} expects {pluralize(nodes, 'node')} and srun starts it on {step.nodes}, so {outcome}"
        yield launch.finding("error", "node-count", cause, _whole(job, step.nodes))
    elif step and nodes and step.nodes and nodes > step.nodes and launch.context.srun is None and step.file:
        cause = f"{launch.title} expects {nodes} nodes, and the job has {step.nodes}"
        yield launch.finding("error", "node-count", cause, f"#SBATCH --nodes={nodes}")
    elif job.once_per_node and ((nodes or 0) > 1 or (nodes is None and (together or 0) > 1)):
        yield from _address(job, (together or 0) > 1)
        if launch.context.srun is not None and together != 1:
            yield from _rank(job)


def _no_srun(job: JobShape) -> LaunchFinding | None:
    launch, step = job.launch, job.launch.step
    if step is None or (job.hostfile and not job.once_per_node):
        return None
    nodes, tasks = step.nodes or 1, step.tasks_per_node or 1
    if launch.launcher == "python":
        waits = job.program.lightning and tasks > 1 and step.options.get("job-name") not in ("bash", "interactive")
        if nodes == 1 and not waits:
            return None
        cause = f"without srun only one of the job's {nodes * tasks} tasks starts, on the first node"
        fix = launch.rewrite({launch.head[0]: f"srun {launch.head[0].source}"})
    elif nodes > 1 and not (launch.launcher == "deepspeed" and job.partial):
        cause = f"without srun, {launch.title} runs on the first of the job's {nodes} nodes alone"
        fix = _whole(job, nodes, "srun" if tasks == 1 else f"srun --ntasks={nodes} --ntasks-per-node=1")
    else:
        return None
    # By hand, in a shell that salloc gave, one node may be all that is wanted.
    return launch.finding("error" if step.file else "warning", "no-srun", cause, fix)


def _whole(job: JobShape, nodes: int, srun: str = "") -> str:
    """The launch as it must be to span `nodes`."""
    launch = job.launch
    if launch.launcher == "deepspeed" and not job.hostfile:
        slots = (launch.step and launch.step.gpus_per_node) or "$SLURM_GPUS_ON_NODE"
        changes = launch.setting(
            hostfile="hostfile", num_nodes=None, no_ssh=True, node_rank=NODE_RANK, master_addr=FIRST_NODE
        )
        write = f'scontrol show hostnames $SLURM_JOB_NODELIST | sed "s/$/ slots={slots}/" > hostfile'
        return f"{write}\n{launch.under_srun(changes, srun)}"
    values: dict[str, object] = {}
    if job.size[0] not in (nodes, None):
        values[launch.names("nodes")] = nodes
        if launch.launcher == "accelerate" and (each := (launch.step and launch.step.gpus_per_node) or job.per_node):
            values["num_processes"] = each * nodes
    if nodes > 1:
        values |= {"standalone": None} | ({} if _address_of(job) not in (None, *_THIS_MACHINE) else _first_node(job))
        if job.uses_deepspeed and not job.hostfile:
            values["deepspeed_multinode_launcher"] = "standard"
        if _needs_rank(job):
            values[launch.names("rank")] = NODE_RANK
            return launch.under_srun(launch.setting(**values), srun)
    changes = launch.setting(**values)
    changes[launch.head[0]] = f"{srun} {changes.get(launch.head[0], launch.head[0].source)}".strip()
    return launch.rewrite(changes)


def _address(job: JobShape, under_srun: bool) -> Iterator[LaunchFinding]:
    launch, address = job.launch, _address_of(job)
    if "standalone" in job.settings:
        cause = "--standalone keeps each node to itself, so they never meet"
    elif address is None and not job.partial and launch.launcher != "deepspeed":
        cause = f"no --{launch.names('address')} is given, so each node looks for the others on itself"
    elif address in _THIS_MACHINE and under_srun:
        cause = f"the first node's address is {address}, so each node looks for the others on itself"
    else:
        return
    if launch.context.srun is not None and launch.step and launch.step.nodes:
        yield launch.finding("error", "address", cause, _whole(job, launch.step.nodes))
    else:  # this may be the first node's own command
        fix = launch.setting(standalone=None, **{launch.names("address"): "FIRST_NODE"})
        yield launch.finding("error" if "standalone" in job.settings else "warning", "address", cause, fix)


def _rank(job: JobShape) -> Iterator[LaunchFinding]:
    launch, name = job.launch, job.launch.names("rank")
    rank = job.settings.get(name)
    if not _needs_rank(job) or (rank is None and job.partial) or rank is True or rank == "":
        return
    if rank is None:
        cause = f"--{name} is not given, so every node takes rank 0"
    elif is_early(str(rank)):
        cause = f"the batch script expands {rank} before srun starts, so every node takes rank 0"
    elif not is_known(str(rank)):
        return
    elif "$" in str(rank):
        cause = f"no shell on the nodes expands {rank}, so {launch.title} gets it as text"
    else:
        cause = f"srun gives every node the same {name}, {rank}"
    yield launch.finding("error", "node-rank", cause, launch.under_srun(launch.setting(**{name: NODE_RANK})))


def _needs_rank(job: JobShape) -> bool:
    """A rendezvous other than the static one hands out the ranks itself."""
    return job.by_hostfile or job.settings.get("rdzv_backend", "static") == "static"


def _address_of(job: JobShape) -> str | None:
    address = job.settings.get("rdzv_endpoint") or job.settings.get(job.launch.names("address"))
    return str(address).partition(":")[0] if address else None


def _first_node(job: JobShape) -> dict[str, object]:
    if job.launch.launcher == "torchrun" and ("rdzv_endpoint" in job.settings or not _needs_rank(job)):
        port = str(job.settings.get("rdzv_endpoint", "")).partition(":")[2] or "29500"
        return {"rdzv_endpoint": f"{FIRST_NODE}:{quote(port)}"}
    return {job.launch.names("address"): FIRST_NODE}
