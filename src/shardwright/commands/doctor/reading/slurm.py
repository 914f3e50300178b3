"""What a job asks of SLURM, from #SBATCH lines and the flags of sbatch and srun, as their manuals define them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardwright.commands.doctor.reading.flags import Flag, take_flag
from shardwright.commands.doctor.reading.words import Word, hide, is_known, number

NODE_RANK = "$SLURM_NODEID"
# Hidden, so that the batch script expands it once for all nodes.
FIRST_NODE = hide("$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)")
SIZING = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "gres", "gpus", "gpus-per-node", "gpus-per-task")
_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus", "J": "job-name", "C": "constraint", "D": "chdir", "w": "nodelist"}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks"}
# These take no value, or only one that is attached to them.
_SHORT_SWITCHES = "EHhIKklOQsuVvXZ"
_SWITCH = re.compile(
    """bcast|compress|contiguous|disable-status|exact|exclusive|get-user-env|help|hold|ignore-pbs|immediate|label
    |kill-on-bad-exit|multi-prog|nice|no-.*|overcommit|overlap|oversubscribe|parsable|preserve-env|propagate|pty|quiet
    |quit-on-interrupt|reboot|requeue|resv-ports|send-libs|spread-job|test-only|unbuffered|usage|use-min-nodes|verbose
    |version|x11|container-(?:writable|readonly|mount-home|remap-root|entrypoint)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Directive:
    """One #SBATCH line. sbatch reads it only if no command has come before."""

    line: int
    text: str
    flags: list[Flag]
    late: bool


def directives(text: str) -> list[Directive]:
    found, late = [], False
    for line, source in enumerate(text.split("\n"), 1):
        if source.startswith("#SBATCH"):
            try:
                values = shlex.split(source.removeprefix("#SBATCH"), comments=True)
            except ValueError:
                values = source.split()[1:]
            found.append(Directive(line, source, slurm_flags([Word.of(value) for value in values])[0], late))
        late |= bool(source.strip()) and not source.lstrip().startswith("#")
    return found


def slurm_flags(words: list[Word], *, srun: bool = False) -> tuple[list[Flag], int]:
    """The leading flags, and where they end. A variable that we cannot read counts as a flag with no name."""
    flags, at = [], 0
    while at < len(words):
        value = words[at].value
        if value.startswith("--"):
            name = value[2:].partition("=")[0]
            valued = bool(name) and not _SWITCH.fullmatch(name) and (srun or name != "wait")
            flag = take_flag(words, at, _ALIASES.get(name, name), valued=valued)
        elif value.startswith("-"):
            letters = value[1:].lstrip(_SHORT_SWITCHES if srun else _SHORT_SWITCHES + "W")
            name = _SHORT.get(letters[:1], letters[:1])
            if letters[1:] or letters[:1].isdigit():
                flag = Flag(name, value[:2], letters[1:].lstrip("="), (words[at],))
            else:
                flag = take_flag(words, at, name, valued=bool(letters))
        elif not is_known(value[:1]) and "/" not in value and at + 1 < len(words):
            flag = Flag(None, value, None, (words[at],))
        else:
            break
        flags.append(flag)
        at += len(flag.words)
    return flags, at


@dataclass(frozen=True)
class Allocation:
    """The size of a job or of one srun step. None is whatever cannot be told from the text.

    Attributes:
        lines: The #SBATCH line that gave each option.
        partial: Whether there are more options than we could read.
    """

    options: Mapping[str, str] = field(default_factory=dict)
    lines: Mapping[str, int] = field(default_factory=dict)
    file: str | None = None
    partial: bool = False

    def with_flags(self, flags: list[Flag], line: int | None = None) -> Allocation:
        given = {flag.name: flag.value or "" for flag in flags if flag.name}
        options = {**self.options, **given}
        if line is None and "ntasks" not in given and given.keys() & {"nodes", "ntasks-per-node"}:
            options.pop("ntasks", None)  # the job's count of tasks need not be this step's
        lines = {name: at for name, at in self.lines.items() if name not in given}
        lines |= dict.fromkeys(given, line) if line else {}
        return Allocation(options, lines, self.file, self.partial or any(flag.name is None for flag in flags))

    @property
    def nodes(self) -> int | None:
        if self.partial:
            return None
        tasks, most = self._number("ntasks"), self._number("ntasks-per-node")
        if "nodes" in self.options:
            nodes = number(re.sub(r"^(\d+)-\1$", r"\1", self.options["nodes"]))
            return min(nodes, tasks) if nodes and tasks else nodes or None
        if tasks and most:
            return -(-tasks // most)
        spreads = self.options.keys() & {"gpus", "nodelist", "nodefile"} or self.options.get("ntasks", "1") != "1"
        return None if spreads and tasks != 1 else 1

    @property
    def tasks_per_node(self) -> int | None:
        tasks, nodes = self._number("ntasks"), self.nodes
        if self.partial:
            return None
        if "ntasks" in self.options:
            return tasks // nodes if tasks and nodes and tasks % nodes == 0 else None
        if "ntasks-per-node" in self.options:
            return self._number("ntasks-per-node")
        if "ntasks-per-gpu" in self.options or {"gpus", "gpus-per-task"} <= self.options.keys():
            return None
        return 1

    @property
    def gpus_per_node(self) -> int | None:
        if gres := [entry for entry in self.options.get("gres", "").split(",") if re.match(r"(gres[:/])?gpu\b", entry)]:
            return _count(",".join(gres))
        if "gpus-per-node" in self.options:
            return _count(self.options["gpus-per-node"])
        if (gpus := _count(self.options.get("gpus"))) and self.nodes and gpus % self.nodes == 0:
            return gpus // self.nodes
        return self.gpus_per_task * self.tasks_per_node if self.gpus_per_task and self.tasks_per_node else None

    @property
    def gpus_per_task(self) -> int | None:
        return _count(self.options.get("gpus-per-task"))

    @property
    def gpu_names(self) -> list[str]:
        """Words that may name the kind of GPU. A constraint that offers a choice names none."""
        texts = [
            self.options.get(name, "") for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint")
        ]
        return [word for text in texts if "|" not in text for word in re.split(r"[:,&]", text) if word]

    @property
    def environment(self) -> dict[str, str]:
        """The variables that SLURM will set."""
        nodes, tasks = self.nodes, self.tasks_per_node
        values = {
            "SLURM_NNODES": nodes,
            "SLURM_JOB_NUM_NODES": nodes,
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": self._number("gpus-per-node"),
            "SLURM_NTASKS_PER_NODE": self._number("ntasks-per-node"),
            "SLURM_NTASKS": nodes * tasks if nodes and tasks and self.counts_tasks else None,
        }
        return {name: str(value) for name, value in values.items() if value}

    @property
    def counts_tasks(self) -> bool:
        """Only then does the batch script itself see SLURM_NTASKS."""
        return any(name.startswith("ntasks") for name in self.options)

    def _number(self, name: str) -> int | None:
        return number(self.options.get(name)) or None


def current_allocation(environ: Mapping[str, str]) -> Allocation | None:
    """What salloc granted to this shell."""
    names = {
        "nodes": "SLURM_JOB_NUM_NODES",
        "ntasks": "SLURM_NTASKS",
        "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
        "gpus-per-node": "SLURM_GPUS_ON_NODE",
        "job-name": "SLURM_JOB_NAME",
    }
    options = {name: environ[variable] for name, variable in names.items() if variable in environ}
    return Allocation(options) if "nodes" in options else None


def _count(text: str | None) -> int | None:
    """From `4`, `a100:4`, `gpu:a100:2,gpu:v100:2`, or `gpu` alone, which is one."""
    if not text or not is_known(text) or "$" in text:
        return None
    counts = [number(re.split("[:=]", entry)[-1]) for entry in text.split(",")]
    return sum(1 if count is None else count for count in counts) or None
