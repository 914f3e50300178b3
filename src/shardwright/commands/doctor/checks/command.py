"""Flags in the wrong place, flags that the launcher does not have, and flags that cannot go together."""

from __future__ import annotations

import re
from collections.abc import Iterator

from shardwright.commands.doctor.findings import LaunchFinding, nearest
from shardwright.commands.doctor.reading.flags import LAUNCHERS, Flag, script_flags
from shardwright.commands.doctor.reading.job import JobShape
from shardwright.commands.doctor.reading.launch import Launch, replacing
from shardwright.commands.doctor.reading.words import Word, is_known, number, quote

_ROLES = ("per_node", "nodes", "rank", "address")
# Scripts commonly have flags of these names too, so only a value of the launcher's kind gives them away.
_TELLING = {"include": r"[\w.-]+:[\d,]+(@.*)?", "exclude": r"[\w.-]+:[\d,]+(@.*)?", "config_file": r".*accel.*\.ya?ml"}
_FOR_THE_SCRIPT = ("deepspeed", "deepspeed_config", "bf16", "output_dir", "local_rank")


def check_command(job: JobShape) -> Iterator[LaunchFinding]:
    launch = job.launch
    if names := launch.context.unexported:
        cause = f"the inner shell finds ${names[0]} empty, because the script does not export it"
        yield launch.finding("warning", "unexported", cause, f"export {' '.join(names)}")
    if launch.launcher == "python":
        yield from _no_launcher(job)
        return
    yield from _unknown_flags(launch)
    if launch.script is None:
        cause = f"{launch.title} is given no script"
        advice = "A space after a backslash, or a comment between continued lines, ends the command early."
        yield launch.finding("error", "no-script", cause, f"{launch.rewrite({})} train.py", advice)
        return
    yield from _after_script(job)
    yield from _clashes(job)


def _after_script(job: JobShape) -> Iterator[LaunchFinding]:
    launch, launcher = job.launch, LAUNCHERS[job.launch.launcher]
    lost: list[Flag] = []
    shared: list[Flag] = []
    for flag in script_flags(launch.arguments):
        name = launcher.aliases.get(flag.spelling, flag.name or "")
        if name not in launcher.placing or not re.fullmatch(_TELLING.get(name, ".*"), flag.value or "", re.DOTALL):
            continue
        if name in launcher.switches:
            flag = Flag(name, flag.spelling, None, flag.words[:1])
        # Lightning needs its own num_nodes, whatever starts it.
        own = job.program.declares(name) or (job.program.lightning and name == "num_nodes")
        if name not in job.settings and not job.partial:
            (shared if own else lost).append(Flag(name, flag.spelling, flag.value, flag.words))
    for flags in filter(None, (lost, shared)):
        changes = launch.setting(**{str(flag.name): flag.value is None or _source(flag) for flag in flags})
        names = " and ".join(flag.spelling for flag in flags)
        stand = "stands" if len(flags) == 1 else "stand"
        cause = f"{names} {stand} after the script's name, where only the script sees it and {launch.title} does not"
        if flags is lost:
            changes |= {word: "" for flag in flags for word in flag.words}
            yield launch.finding("error", "flag-after-script", cause, changes)
        else:
            advice = "The script has such a flag too. If the launcher needs it, give it in both places."
            yield launch.finding("warning", "flag-after-script", cause, changes, advice)


def _unknown_flags(launch: Launch) -> Iterator[LaunchFinding]:
    launcher = LAUNCHERS[launch.launcher]
    for flag in launch.flags:
        if flag.name is not None:
            if flag.name not in launcher.switches and not flag.value and flag.name in (launcher.nodes, launcher.rank):
                advice = "If a variable was meant to fill it, that variable is empty."
                fix = replacing(flag, f"{flag.spelling}=N")
                yield launch.finding("error", "flag-value", f"{flag.spelling} has no value", fix, advice)
            elif launch.launcher == "torchrun" and _ambiguous(flag):
                cause = f"before Python 3.12, torchrun refuses {flag.spelling} as ambiguous"
                fix = {flag.words[0]: flag.words[0].source.replace(flag.spelling, f"--{flag.name}", 1)}
                yield launch.finding("warning", "unknown-flag", cause, fix)
            continue
        if not is_known(flag.spelling):
            continue
        name = flag.spelling.lstrip("-").replace("-", "_")
        cause = f"{launch.title} has no flag {flag.spelling}"
        roles = [role for other in LAUNCHERS.values() for role in _ROLES if getattr(other, role) == name]
        known = launcher.valued | launcher.switches
        longer = min((full for full in known if len(name) > 3 and full.startswith(name)), default=None)
        meant = launch.names(roles[0]) if roles else nearest(name, known) or longer
        if name == "m":
            words = {flag.words[0]: "--module"}
            yield launch.finding("error", "unknown-flag", cause, words)
        elif name in _FOR_THE_SCRIPT and launch.script:
            moved = " ".join(word.source for word in (launch.words[-1], *flag.words))
            fix = replacing(flag, "") | {launch.words[-1]: moved}
            yield launch.finding("error", "unknown-flag", f"{cause}: it is the script's, and goes after its name", fix)
        elif meant:
            value = f"={_source(flag)}" if "=" in flag.words[0].value else ""
            advice = "It counts the processes on all nodes together." if meant == "num_processes" else ""
            yield launch.finding("error", "unknown-flag", cause, {flag.words[0]: f"--{meant}{value}"}, advice)
        else:
            advice = "Unless your release of the launcher has it, remove it or put it after the script's name."
            yield launch.finding("warning", "unknown-flag", cause, replacing(flag, ""), advice)


def _ambiguous(flag: Flag) -> bool:
    """Whether it is short for both `--a-b` and `--a_b`."""
    return flag.spelling[:2] == "--" and "_" in (flag.name or "") and flag.spelling[2:].isalpha()


def _clashes(job: JobShape) -> Iterator[LaunchFinding]:
    launch, settings = job.launch, job.settings
    nodes, world = job.size
    filters = [name for name in ("include", "exclude") if settings.get(name)]
    counts = [name for name in ("num_gpus", "num_nodes") if settings.get(name, "-1") != "-1"]
    if launch.launcher == "deepspeed" and filters and len(filters + counts) > 1:
        rest = filters[1:] + counts
        cause = f"deepspeed refuses --{filters[0]} together with --{rest[0]}"
        yield launch.finding("error", "flag-clash", cause, launch.setting(**dict.fromkeys(rest)))
    if "multi_gpu" in settings and "use_deepspeed" in settings:
        cause = "accelerate launch refuses --multi_gpu together with --use_deepspeed"
        yield launch.finding("error", "flag-clash", cause, launch.setting(multi_gpu=None))
    if launch.launcher == "accelerate" and nodes and world and world % nodes:
        cause = f"num_processes counts all nodes together, and {world} cannot be shared among {nodes} machines"
        yield launch.finding("error", "process-count", cause, launch.setting(num_processes=world * nodes))
    rank = number(settings.get(launch.names("rank")))
    if nodes and rank is not None and rank >= nodes and job.once_per_node and settings.get("rdzv_backend") != "c10d":
        cause = f"node ranks count from 0, so there is no rank {rank} among {nodes}"
        yield launch.finding("error", "node-rank", cause, launch.setting(**{launch.names("rank"): nodes - 1}))


def _no_launcher(job: JobShape) -> Iterator[LaunchFinding]:
    launch, program = job.launch, job.program
    if launch.context.srun is not None or launch.context.remote or program.lightning or program.spawns:
        return
    if launch.argument("deepspeed", "deepspeed_config") is None or "WORLD_SIZE" in launch.environment:
        return
    changes: dict[Word, str] = dict.fromkeys(launch.head, "")
    keeps = launch.head[0] is launch.script
    changes[launch.head[0]] = "torchrun --nproc_per_node=gpu" + (f" {launch.head[0].source}" if keeps else "")
    cause = "with no launcher, DeepSpeed looks for MPI: it fails on a missing mpi4py, or else trains on one GPU"
    yield launch.finding("error", "no-launcher", cause, changes)


def _source(flag: Flag) -> str:
    """The flag's value as it was written."""
    if len(flag.words) > 1:
        return flag.words[1].source
    written = flag.words[0].source
    return written.partition("=")[2] if written.startswith(f"{flag.spelling}=") else quote(flag.value or "")
