"""One command that starts training, and how to write it again with a change."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardwright.commands.doctor.findings import LaunchFinding, Severity
from shardwright.commands.doctor.reading.flags import LAUNCHERS, Flag, script_flags
from shardwright.commands.doctor.reading.slurm import Allocation
from shardwright.commands.doctor.reading.words import Word, double_quote, hide, is_known, quote, show

#: New source text for some words. An empty one removes its word.
Changes = Mapping[Word, str]


@dataclass(frozen=True)
class Context:
    """All that stands around a command.

    Attributes:
        job: What was asked of SLURM, if the command runs there.
        srun: The flags of the srun that starts it.
        remote: Whether mpirun, ssh or the like starts it, so that we cannot tell how often.
        folders: Where a relative path may lie; `lost` says that a `cd` went somewhere that we cannot see.
        earlier: The commands that ran before it, as text.
        outer: The words up to `bash -c`, if it stands in that shell's string, between the two texts of `around`.
        unexported: Variables that this string reads, and that the outer shell sets but does not export.
    """

    file: str | None = None
    line: int | None = None
    job: Allocation | None = None
    srun: list[Flag] | None = None
    remote: bool = False
    folders: tuple[str, ...] = ("",)
    lost: bool = False
    earlier: list[str] = field(default_factory=list)
    outer: list[Word] = field(default_factory=list)
    around: tuple[str, str] = ("", "")
    unexported: tuple[str, ...] = ()
    depth: int = 0

    def find(self, path: str) -> str | None:
        """Where the file that the command names is on this machine."""
        path = os.path.expanduser(path)
        places = (os.path.join(folder, path) for folder in self.folders)
        return next(filter(os.path.isfile, places), None) if is_known(path) else None


@dataclass(frozen=True)
class Launch:
    """A command, taken apart.

    Attributes:
        launcher: A key of LAUNCHERS, or "python" if the script is started directly.
        words: The whole command; `head` is the launcher's own words in it.
        script: The word after the launcher's flags; `arguments` follow it.
        partial: Whether a variable that we cannot read may hold more of the launcher's flags.
    """

    launcher: str
    words: list[Word]
    head: list[Word]
    flags: list[Flag]
    script: Word | None
    arguments: list[Word]
    environment: dict[str, str]
    context: Context
    partial: bool = False

    def flag(self, name: str) -> Flag | None:
        return next((flag for flag in reversed(self.flags) if flag.name == name), None)

    def argument(self, *names: str) -> Flag | None:
        """One of the script's flags."""
        return next((flag for flag in reversed(script_flags(self.arguments)) if flag.name in names), None)

    def switched_on(self, name: str) -> Flag | None:
        """One of Trainer's flags, if it says yes."""
        flag = self.argument(name)
        return flag if flag and (flag.value or "true").lower() in ("true", "t", "1", "yes", "y") else None

    @property
    def step(self) -> Allocation | None:
        """What the command itself gets of the job."""
        job, srun = self.context.job, self.context.srun
        if srun is None:
            return job
        # Without #SBATCH lines, the size may be given when the script is submitted.
        unsized = job is None and self.context.file is not None and "nodes" not in (flag.name for flag in srun)
        return (job or Allocation(partial=unsized)).with_flags(srun)

    def setting(self, **values: object) -> dict[Word, str]:
        """Changes that give launcher flags these values. None removes a flag, and True adds a switch."""
        changes: dict[Word, str] = {}
        for name, value in values.items():
            text = "" if value is None else f"--{name}" if value is True else f"--{name}={value}"
            if flag := self.flag(name):
                changes |= replacing(flag, text)
            elif text:
                changes[self.head[-1]] = f"{changes.get(self.head[-1], self.head[-1].source)} {text}"
        return changes

    def under_srun(self, changes: Changes, srun: str = "") -> str:
        """The line, changed, with the launcher in a shell of its own on each node, which expands `$SLURM_NODEID`."""
        if self.context.outer or (self.context.srun is not None and not self._shares_line_with_srun()):
            return f"{srun} {self.rewrite(changes)}".strip()
        start = self.words.index(self.head[0])
        inner = [replace(word, source=_for_inner_shell(word)) for word in self.words[start:]]
        moved = {new: changes[old] for old, new in zip(self.words[start:], inner, strict=True) if old in changes}
        parts = _join(self.words[:start], changes), srun, "bash -c", double_quote(_join(inner, moved))
        return show(" ".join(filter(None, parts)))

    def rewrite(self, changes: Changes) -> str:
        line = _join(self.words, changes)
        if self.context.outer:
            before, after = self.context.around
            line = f"{_join(self.context.outer, changes)} {double_quote((before + line + after).strip())}"
        return show(line)

    def finding(self, severity: Severity, code: str, cause: str, fix: Changes | str, advice: str = "") -> LaunchFinding:
        line = fix if isinstance(fix, str) else self.rewrite(fix) if fix else None
        return LaunchFinding(severity, code, show(cause), line, show(advice), self.context.file, self.context.line)

    @property
    def title(self) -> str:
        return "accelerate launch" if self.launcher == "accelerate" else self.launcher

    def names(self, role: str) -> str:
        """The launcher's flag for `per_node`, `nodes`, `rank` or `address`."""
        return str(getattr(LAUNCHERS[self.launcher], role))

    def _shares_line_with_srun(self) -> bool:
        return any(word.name == "srun" for word in self.words)


def replacing(flag: Flag, text: str) -> dict[Word, str]:
    return dict.fromkeys(flag.words, "") | {flag.words[0]: text}


def _for_inner_shell(word: Word) -> str:
    """A variable stays as it was written, for the outer shell, if its value needs no quotes in the inner one."""
    plain = re.fullmatch(r'[\w$={}:./,@+"-]+', word.source) and "'" not in quote(word.value)
    return hide(show(word.source).replace('"', "")) if plain else quote(word.value)


def _join(words: list[Word], changes: Changes) -> str:
    return " ".join(filter(None, (changes.get(word, word.source).replace("\\\n", "") for word in words)))
