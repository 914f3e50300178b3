"""What a maintainer asks for, as Markdown that is safe to post: it quotes no script, command, path or log."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shardwright.commands.doctor import harmless
from shardwright.commands.doctor.result import AnyPath, DoctorResult
from shardwright.commands.inspect import inspect
from shardwright.errors import ShardwrightError
from shardwright.launch.config_files import read_config_file
from shardwright.storage.documents import read_user_text
from shardwright.text import abbreviate, format_size, pluralize, printable

_LOG_NAME = re.compile(r".*\.(log|out|err|txt)")
_LOG_BYTES, _MAX_LOGS = 1 << 20, 8


def markdown(result: DoctorResult, command: str, checkpoint: AnyPath | None, logs: Sequence[AnyPath]) -> str:
    """Files are known by their numbers, since a name can hold a secret too."""
    machine, numbers = result.machine, {path: number for number, path in enumerate(result.files, 1)}
    hardware = [machine.system, f"{pluralize(machine.cpus, 'CPU')}, {format_size(machine.memory)} of memory"]
    hardware += [f"GPU {at}: {gpu}" for at, gpu in enumerate(machine.gpus)] or ["no NVIDIA GPU"]
    hardware += [f"driver {machine.driver}"] if machine.driver else []
    hardware += [f"checked for: {result.gpu}"] if result.gpu else []

    def where(file: str | None, line: int | None) -> str:
        name = (
            "the command"
            if file is None
            else f"file {numbers[file]}"
            if file in numbers
            else "a file that was not read"
        )
        return f"{name}, line {line}" if line else name

    launches = [f"{replace(each, file=None)} ({where(each.file, each.line)})" for each in result.launches]
    sections = [
        ("Versions", [f"{name} {version}" for name, version in machine.versions.items()]),
        ("Hardware", hardware),
        ("Environment", harmless.variables(os.environ)),
        ("Launch", [*launches, *harmless.size_flags(command)]),
        (
            "Findings",
            [f"{each.severity}: {each.code} ({where(each.file, each.line)})" for each in result.findings] or ["none"],
        ),
        *((f"File {number}", _file(path)) for path, number in numbers.items()),
        ("Checkpoint", list(_checkpoint(checkpoint)) if checkpoint is not None else []),
        *(("Log", lines) for path in logs for lines in _logs(Path(path))),
    ]
    blocks = (
        "\n".join([f"## {title}", "", "```", *map(printable, lines), "```", ""]) for title, lines in sections if lines
    )
    return "\n".join(["# Shardwright report\n", *blocks])


def _file(path: str) -> list[str]:
    try:
        text = read_user_text(path, "file").text
    except ShardwrightError as error:
        return [f"cannot be read ({error.code})"]
    with contextlib.suppress(ShardwrightError):
        if (shown := harmless.settings(read_config_file(path).values)).keys() - {harmless.HIDDEN}:
            return json.dumps(shown, indent=1, default=lambda _: harmless.HIDDEN).splitlines()
    slots = re.findall(r"^\S+\s+slots=(\d{1,4})\s*$", text, re.MULTILINE)
    hosts = [f"{pluralize(len(slots), 'host')}, with slots {abbreviate(slots, 16)}"] if slots else []
    return [pluralize(len(text.splitlines()), "line"), *hosts, *harmless.size_flags(text)]


def _checkpoint(path: AnyPath) -> Iterator[str]:
    try:
        found = inspect(path)
    except ShardwrightError as error:  # which may be the very thing to report
        yield f"cannot be inspected ({error.code})"
        return
    release = re.match(r"\d{1,3}\.\d{1,3}(\.\d{1,3})?", found.release or "")
    facts = {
        "saved by": found.framework,
        "DeepSpeed": release and release[0],
        "ZeRO stage": found.stage,
        "world size": found.world_size,
        "also": ", ".join(found.kinds) or None,
        "precision": found.precision,
        "step": found.step,
        "global batch": found.global_batch,
        "optimizer": found.optimizer and " or ".join(map(harmless.word, found.optimizer.split(" or "))),
        "parameters": found.parameters and f"{found.parameters.total:,} ({found.parameters.frozen:,} frozen)",
        "size": format_size(found.disk.total),
        "good for": found.good_for,
    }
    yield from (f"{name}: {value}" for name, value in facts.items() if value is not None)
    yield from (f"{finding.severity}: {finding.code}" for finding in found.findings)


def _logs(path: Path) -> Iterator[list[str]]:
    """A file, or the newest logs in a folder."""
    try:
        files = [path]
        if path.is_dir():
            files = [file for file in path.iterdir() if _LOG_NAME.fullmatch(file.name) and file.is_file()]
            files.sort(key=lambda file: -file.stat().st_mtime)
        if not files or len(files) > _MAX_LOGS:
            yield [
                f"the folder holds {pluralize(len(files), 'log')}"
                + (f"; the newest {_MAX_LOGS} follow" if files else "")
            ]
        for file in sorted(files[:_MAX_LOGS]):
            with file.open("rb") as stream:
                size = stream.seek(0, os.SEEK_END)
                stream.seek(max(0, size - _LOG_BYTES))
                lines = stream.read(_LOG_BYTES).decode(errors="replace").splitlines()
            yield [format_size(size), *(list(harmless.signs(lines)) or ["no known error near its end"])]
    except OSError as error:
        yield [f"cannot be read: {error.strerror}"]
