"""Mistakes in the text of a batch script."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from shardwright.commands.doctor.findings import LaunchFinding, Severity, resave
from shardwright.commands.doctor.reading.launch import Launch
from shardwright.commands.doctor.reading.shell import Command
from shardwright.commands.doctor.reading.slurm import SIZING, directives
from shardwright.commands.doctor.reading.words import show
from shardwright.storage.documents import UserText


def check_script(source: UserText) -> Iterator[LaunchFinding]:
    path, found = source.path, directives(source.text)
    if source.byte_order_mark:
        yield resave(path, "the shell", "error")
    elif source.carriage_returns:
        cause = "has Windows line endings, which sbatch refuses and the shell takes for part of each line"
        yield LaunchFinding("error", "encoding", cause, f"sed -i 's/\\r$//' {shlex.quote(path)}", file=path)
    if found and not source.text.startswith("#!"):
        cause = "sbatch wants the interpreter on the very first line"
        yield LaunchFinding("warning", "sbatch-line", cause, "#!/bin/bash", file=path, line=1)
    for directive in found:
        sizing = [flag for flag in directive.flags if flag.name in SIZING]
        severity: Severity = "error" if sizing else "warning"
        if directive.late:
            cause = "sbatch ignores this line, because a command comes before it"
            advice = "Move it above the first command."
            yield LaunchFinding(severity, "sbatch-line", cause, directive.text, advice, path, directive.line)
        elif flag := next((flag for flag in directive.flags if "$" in (flag.value or "")), None):
            value = flag.value or ""
            fix = f'sbatch {flag.spelling}{"=" if flag.spelling[:2] == "--" else " "}"{value}" {shlex.quote(path)}'
            cause = f"sbatch does not expand variables: it takes {value} as it stands"
            advice = "Write the value out, or give it when you submit."
            yield LaunchFinding(severity, "sbatch-line", cause, fix, advice, path, directive.line)


def check_stray(launch: Launch, stray: Command) -> LaunchFinding:
    """`stray` begins with a flag and follows `launch`."""
    words = [word for word in launch.words if word.value != " "]
    rest = " ".join(word.source for word in stray.words)
    changes = {word: "" for word in launch.words if word.value == " "} | {words[-1]: f"{words[-1].source} {rest}"}
    flag = show(stray.words[0].value).partition("=")[0]
    cause = f"the command ends before {flag}, so the job starts without that flag and those after it"
    advice = "Each line but the last needs a backslash as its very last character, with no comment between."
    return launch.finding("error", "broken-line", cause, changes, advice)
