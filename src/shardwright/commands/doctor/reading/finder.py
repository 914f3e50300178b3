"""Follows a command or a script through srun, wrappers and inner shells to the launches in it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardwright.commands.doctor.reading.flags import LAUNCHERS, Flag, launcher_flags
from shardwright.commands.doctor.reading.launch import Context, Launch
from shardwright.commands.doctor.reading.shell import Command, is_assignment, read_commands
from shardwright.commands.doctor.reading.slurm import Allocation, current_allocation, directives, slurm_flags
from shardwright.commands.doctor.reading.variables import Variables
from shardwright.commands.doctor.reading.words import Word, is_known, show
from shardwright.errors import ShardwrightError, UnsupportedError
from shardwright.storage.documents import MAX_BYTES, UserText, read_user_text

_SHELLS = ("bash", "sh", "zsh")
_REMOTE = re.compile(r"mpirun|mpiexec|ssh|pdsh|clush|jsrun|aprun|ibrun")
_WRAPPER = re.compile(
    r"env|nohup|time|exec|timeout|stdbuf|setsid|nice|numactl|taskset|nsys|uv|poetry|pixi|pdm|conda|(micro)?mamba"
    r"|singularity|apptainer|shifter|enroot|docker|podman"
)
_INSTALLS = {"install", "add", "remove", "uninstall", "create", "activate", "show", "list", "pip"}
_PYTHON = re.compile(r"python[\d.]*")
_PROGRAM = re.compile(r"deepspeed|torchrun|accelerate|accelerate-launch|srun|bash|sh|python[\d.]*")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_MAX_DEPTH = 5
_MAX_SCRIPTS = 20


class Finder:
    """Collects what it is shown.

    Attributes:
        scripts: Every script that was read.
        strays: Commands that begin with a flag, each with the launch that it was cut from.
        has_srun: Whether srun starts anything, be it a program that we do not know.
    """

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scripts: list[UserText] = []
        self.strays: list[tuple[Launch, Command]] = []
        self.has_srun = False
        self._letters = 0

    def command(self, command: str | Sequence[str], environ: Mapping[str, str]) -> None:
        """A line of shell source, or the words that the user's shell has already made of one."""
        context = Context(job=current_allocation(environ))
        # Only these are ever filled in, so that no secret of this shell can reach a finding.
        environment = {name: environ[name] for name in ("CUDA_VISIBLE_DEVICES", "HOME") if name in environ}
        if context.job:
            environment |= context.job.environment
        if isinstance(command, str):
            self._source(command, environment, context)
        else:
            self._follow(Command([Word.of(word) for word in command], environment), context, "")

    def script(self, path: str, sbatch: list[Flag] | None = None) -> None:
        """A script that is run or submitted. `sbatch` holds the flags that it is submitted with."""
        source = read_user_text(path, "script")
        found = directives(source.text)
        job = Allocation(file=source.path) if found or sbatch is not None else None
        if job:
            for directive in found:
                job = job if directive.late else job.with_flags(directive.flags, directive.line)
            job = job.with_flags(sbatch or [])
        environment = {"HOME": os.path.expanduser("~"), **(job.environment if job else {})}
        folders = ("", os.path.dirname(source.path))
        self._file(source, environment, Context(job=job, folders=folders, lost=bool(job and "chdir" in job.options)))

    def _file(self, source: UserText, environment: dict[str, str], context: Context) -> None:
        self.scripts.append(source)
        self._source(source.text, environment, replace(context, file=source.path, outer=[]), numbered=True)

    def _source(self, text: str, environment: dict[str, str], context: Context, *, numbered: bool = False) -> None:
        self._letters += len(text) + 100
        if self._letters > 2 * MAX_BYTES:
            raise UnsupportedError("expands to over 2 MiB of commands", file=context.file, advice="Check the path.")
        variables = Variables(environment, in_task=context.srun is not None)
        previous: Launch | None = None
        for command in read_commands(text, variables, context.file):
            values = [word.value for word in command.words]
            if previous and values and re.match(r"--\w", values[0]):
                self.strays.append((previous, command))
            if values[:1] in (["cd"], ["pushd"]) and values[1:]:
                places = (os.path.join(folder, os.path.expanduser(values[-1])) for folder in context.folders)
                folders = tuple(filter(os.path.isdir, places))
                context = replace(context, folders=folders or context.folders, lost=context.lost or not folders)
            count = len(self.launches)
            self._follow(command, replace(context, line=command.line) if numbered else context, text)
            previous = self.launches[-1] if len(self.launches) > count else None
            if previous is None or previous.launcher == "python":
                context.earlier.append(show(" ".join([*values, *command.redirects])))

    def _follow(self, command: Command, context: Context, text: str) -> None:
        words, environment = command.words, dict(command.environment)
        if context.outer:
            context = replace(context, around=(text[: command.span[0]], text[command.span[1] :]))
        at, skipping = 0, False
        while at < len(words) and context.depth <= _MAX_DEPTH:
            word, rest = words[at], words[at + 1 :]
            at += 1
            if is_assignment(word):
                name, _, environment[name] = word.value.partition("=")
            elif word.name == "srun":
                flags, count = slurm_flags(rest, srun=True)
                self.has_srun = True
                context, at, skipping = replace(context, srun=flags), at + count, True
                if "SLURM_NNODES" not in environment and "nodes" in (flag.name for flag in flags):
                    environment |= Allocation().with_flags(flags).environment
            elif word.name == "sbatch":
                flags, count = slurm_flags(rest)
                if rest[count:] and is_known(path := rest[count].value) and not self.scripts:
                    self.script(context.find(path) or path, flags)
                return
            elif _WRAPPER.fullmatch(word.name) or _REMOTE.fullmatch(word.name):
                context, skipping = replace(context, remote=context.remote or not _WRAPPER.fullmatch(word.name)), True
                if _INSTALLS.intersection(word.value for word in rest[:2]):
                    return
            elif skipping and words[at - 2].value in ("-n", "--name", "--with") and word.name in LAUNCHERS:
                continue  # an environment named after what it holds
            elif word.name in (*_SHELLS, "eval") or (word.value.endswith(".sh") and context.find(word.value)):
                self._shell(command, at, environment, context)
                if not (skipping and any(_PROGRAM.fullmatch(word.name) for word in rest)):
                    return
            elif _PROGRAM.fullmatch(word.name) or (word.value.endswith(".py") and not context.remote):
                if launch := _launch(words, at - 1, environment, context):
                    self.launches.append(launch)
                return
            elif not skipping:
                return

    def _shell(self, command: Command, at: int, environment: dict[str, str], context: Context) -> None:
        """The word before `at` is eval, a shell or a shell script."""
        words, inner = command.words, replace(context, depth=context.depth + 1)
        name, rest = words[at - 1].name, words[at:]
        if name == "eval":
            self._source(" ".join(word.value for word in rest), environment, inner)
            return
        for index, word in enumerate(rest[:-1] if name in _SHELLS else []):
            if re.fullmatch(r"-[a-z]*c", word.value):
                text = rest[index + 1].value
                read = set(re.findall(r"\$\{?(\w+)", text)) - set(re.findall(r"\b(\w+)=", text)) - environment.keys()
                unexported = tuple(sorted(read & command.unexported))
                self._source(text, environment, replace(inner, outer=words[: at + index + 1], unexported=unexported))
                return
        paths = (word.value for word in (rest if name in _SHELLS else words[at - 1 :]))
        path = context.find(next((path for path in paths if not path.startswith("-")), ""))
        if path is None or len(self.scripts) >= _MAX_SCRIPTS:
            return
        try:
            source = read_user_text(path, "script")
        except ShardwrightError:  # an installer, say
            return
        self._file(source, environment, inner)


def _launch(words: list[Word], start: int, environment: dict[str, str], context: Context) -> Launch | None:
    launcher, at = words[start].name.removesuffix("-launch"), start + 1
    if words[start].name == "accelerate":
        if [word.value for word in words[at : at + 1]] != ["launch"]:
            return None
        at += 1
    elif launcher.endswith(".py"):
        return Launch("python", words, [words[start]], [], words[start], words[at:], environment, context)
    elif _PYTHON.fullmatch(launcher):
        while at < len(words) and words[at].value.startswith("-") and words[at].value not in ("-m", "-c", "-"):
            at += 2 if words[at].value in ("-W", "-X") else 1
        as_module = at < len(words) and words[at].value == "-m"
        script = at + as_module
        if script >= len(words) or words[script].value in ("-c", "-", "pip", "venv", "shardwright"):
            return None
        if not as_module or words[script].value not in _MODULES:
            return Launch(
                "python", words, words[start:at], [], words[script], words[script + 1 :], environment, context
            )
        launcher, at = _MODULES[words[script].value], script + 1
    if launcher not in LAUNCHERS:
        return None
    flags, count, partial = launcher_flags(LAUNCHERS[launcher], words[at:])
    program, arguments = next(iter(words[at + count :]), None), words[at + count + 1 :]
    if "help" in (flag.name for flag in flags):
        return None
    return Launch(launcher, words, words[start:at], flags, program, arguments, environment, context, partial)
