"""Hostfiles, and the launches that need one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardwright.commands.doctor.findings import LaunchFinding, from_error, resave
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.words import is_known, number, quote
from shardwright.errors import ShardwrightError
from shardwright.launch.hostfile import hostfile_entries
from shardwright.storage.documents import read_user_text
from shardwright.text import abbreviate, pluralize


def check_hostfile(path: str, *, launched: bool) -> Iterator[LaunchFinding]:
    """`launched` says that deepspeed is known to read the file itself."""
    try:
        source = read_user_text(path, "hostfile")
        entries = hostfile_entries(source)
    except ShardwrightError as error:
        yield replace(from_error(error, "hostfile"), fix="node1 slots=8" if error.code == "hostfile" else None)
        return
    if source.byte_order_mark:
        yield resave(path, "deepspeed", "error" if launched else "note")
    usual = Counter(host.slots for entry in entries for host in entry.hosts if host.slots).most_common(1)
    seen: dict[str, int] = {}
    for entry in entries:
        fix = "\n".join(f"{host.name} slots={host.slots or (usual[0][0] if usual else 'N')}" for host in entry.hosts)
        advice = "" if entry.hosts[0].slots else "slots is the number of GPUs on that machine."
        if repeated := [host.name for host in entry.hosts if host.name in seen]:
            cause = f"{repeated[0]} is on line {seen[repeated[0]]} too, and deepspeed takes each host once"
            yield LaunchFinding("error", "hostfile", cause, fix, "Keep one line for it.", path, entry.line)
        elif not entry.standard:
            cause = f"deepspeed reads only NAME slots=N, one host to a line, not {entry.text[:80]!r}"
            yield LaunchFinding("error", "hostfile", cause, fix, advice, path, entry.line)
        elif entry.hosts[0].slots == 0:
            yield LaunchFinding(
                "error", "hostfile", f"{entry.hosts[0].name} has no slots", fix, advice, path, entry.line
            )
        for host in entry.hosts:
            seen.setdefault(host.name, entry.line)
    if len(sizes := {host.slots for entry in entries for host in entry.hosts if host.slots}) > 1:
        cause = f"the hosts differ in their slots ({abbreviate(sorted(sizes))})"
        advice = "That works with pdsh, but not with the MPI and SLURM launchers."
        yield LaunchFinding("warning", "uneven-hosts", cause, advice=advice, file=path)


def check_hosts(job: JobShape, given: str | None) -> Iterator[LaunchFinding]:
    """`given` is a hostfile that the user named to us."""
    launch = job.launch
    if not job.by_hostfile or job.partial:
        return
    flag = "hostfile" if launch.launcher == "deepspeed" else "deepspeed_hostfile"
    nodes = number(job.settings.get(launch.names("nodes"))) or 1
    if job.hostfile is None:
        fix = launch.setting(**{flag: quote(given or "hostfile")})
        remote = [host for host in job.chosen("include") or {} if host != "localhost"]
        if launch.launcher == "accelerate":
            cause = f"for {nodes} machines Accelerate calls deepspeed, which reaches no other without a hostfile"
            if launch.step or not given:
                fix = launch.setting(deepspeed_multinode_launcher="standard")
            advice = "Name a hostfile, or choose the standard launcher and start it on every machine."
            yield launch.finding("error", "hostfile-missing", cause, fix, advice)
        elif nodes > 1 or remote:
            wanted = f"--num_nodes={nodes}" if nodes > 1 else f"--include names {remote[0]}, which"
            yield launch.finding("error", "hostfile-missing", f"{wanted} needs a hostfile", fix)
        elif given:
            cause = f"the command does not name {given}, so deepspeed runs on this node alone"
            yield launch.finding("error", "hostfile-missing", cause, fix)
    elif job.slots:
        yield from _against_hostfile(job, job.slots, nodes)
    elif is_known(job.hostfile) and not launch.context.find(job.hostfile) and not job.writes_hostfile:
        unsure = launch.context.lost or any(
            "host" in line.lower().replace("hostname", "") for line in launch.context.earlier
        )
        cause = f"there is no hostfile {job.hostfile}; deepspeed only warns of that, and then runs on one node"
        fix = launch.setting(**{flag: quote(given) if given else None})
        advice = (
            "" if given else "Correct the path, or write a line such as `node1 slots=8` for each machine. For one node:"
        )
        yield launch.finding("warning" if unsure else "error", "hostfile-missing", cause, fix, advice)


def _against_hostfile(job: JobShape, slots: dict[str, int], nodes: int) -> Iterator[LaunchFinding]:
    launch = job.launch
    if nodes > len(slots):
        cause = (
            f"{nodes} nodes are asked for, but {job.hostfile} has {pluralize(len(slots), 'host')}; the job runs "
            "on those"
        )
        yield launch.finding("error", "node-count", cause, launch.setting(**{launch.names("nodes"): len(slots)}))
    if (gpus := number(job.settings.get("num_gpus"))) and gpus > (least := min(slots.values())) > 0:
        cause = f"--num_gpus counts each node's GPUs, and {gpus} is more than the {least} slots in {job.hostfile}"
        yield launch.finding("error", "process-count", cause, launch.setting(num_gpus=least))
    for name in ("include", "exclude"):
        for host, wanted in (job.chosen(name) or {}).items():
            beyond = [slot for slot in wanted if (index := number(slot)) is None or index >= slots.get(host, 0)]
            if host not in slots or beyond:
                what = f"slot {beyond[0]} on {host}" if host in slots else f"host {host}"
                advice = f"It has {abbreviate([f'{host} slots={count}' for host, count in slots.items()])}."
                cause = f"--{name} names {what}, which is not in {job.hostfile}"
                yield launch.finding("error", "hostfile", cause, launch.setting(**{name: None}), advice)
