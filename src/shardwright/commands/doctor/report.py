"""What a maintainer asks for, as Markdown with the secrets taken out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright.commands.doctor.result import AnyPath, DoctorResult
from shardwright.commands.doctor.secrets import redact
from shardwright.commands.inspect import inspect
from shardwright.errors import ShardwrightError
from shardwright.storage.documents import read_user_text
from shardwright.text import format_size, pluralize, printable

_VARIABLES = re.compile(
    r"(NCCL|TORCH|PYTORCH|CUDA|DS|DEEPSPEED|ACCELERATE|GLOO|OMP)_\w+|SLURM_(JOB_NUM_NODES|NTASKS|GPUS)\w*"
)
_LOG_NAME = re.compile(r".*\.(log|out|err|txt)")
_LOG_LINES, _LOG_BYTES, _MAX_LOGS, _FILE_LINES, _LINE = 40, 1 << 16, 8, 400, 2000
_STYLE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def markdown(result: DoctorResult, command: str, checkpoint: AnyPath | None, logs: Sequence[AnyPath]) -> str:
    """Everything that came from outside stands in a code block, so that it stays text on any page."""
    machine = result.machine
    hardware = [machine.system, f"{pluralize(machine.cpus, 'CPU')}, {format_size(machine.memory)} of memory"]
    hardware += [f"GPU {at}: {gpu}" for at, gpu in enumerate(machine.gpus)] or ["no NVIDIA GPU"]
    hardware += [f"driver {machine.driver}"] if machine.driver else []
    hardware += [f"checked for: {result.gpu}"] if result.gpu else []
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)]
    sections = [
        ("Versions", [f"{name} {version}" for name, version in machine.versions.items()]),
        ("Hardware", hardware),
        ("Environment", variables),
        ("Launch command", [*filter(None, [command]), *(f"# {launch}" for launch in result.launches)]),
        ("Findings", [line for finding in result.findings for line in finding.lines()] or ["none"]),
        *(("File", [f"# {path}", _file(path)]) for path in result.files),
        ("Checkpoint", list(_checkpoint(checkpoint)) if checkpoint is not None else []),
        *(("Log", lines) for path in logs for lines in _logs(Path(path))),
    ]
    texts = [(title, _STYLE.sub("", "\n".join(lines))) for title, lines in sections if lines]
    cleaned = redact([text for _, text in texts], os.environ)
    return "\n".join(
        ["# Shardwright report\n", *(_section(title, text) for (title, _), text in zip(texts, cleaned, strict=True))]
    )


def _section(title: str, text: str) -> str:
    # Cut only now, since half a secret would not be recognised.
    lines = [printable(line.expandtabs(4)[:_LINE]) for line in text.strip("\n").split("\n")]
    if len(lines) > _FILE_LINES:
        lines[_FILE_LINES:] = [f"[{pluralize(len(lines) - _FILE_LINES, 'more line')}]"]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"## {title}", "", fence, *lines, fence, ""])


def _file(path: str) -> str:
    try:
        return read_user_text(path, "file").text
    except ShardwrightError as error:
        return f"[{error.cause}]"


def _checkpoint(path: AnyPath) -> Iterator[str]:
    try:
        found = inspect(path)
    except ShardwrightError as error:  # which may be the very thing to report
        yield error.summary
        return
    facts = {
        "path": found.path,
        "saved by": found.framework,
        "DeepSpeed": found.release,
        "ZeRO stage": found.stage,
        "world size": found.world_size,
        "also": ", ".join(found.kinds) or None,
        "precision": found.precision,
        "step": found.step,
        "global batch": found.global_batch,
        "optimizer": found.optimizer,
        "parameters": found.parameters and f"{found.parameters.total:,} ({found.parameters.frozen:,} frozen)",
        "size": format_size(found.disk.total),
        "good for": found.good_for,
    }
    yield from (f"{name}: {value}" for name, value in facts.items() if value is not None)
    yield from (f"{finding.file}: {finding.cause}" for finding in found.findings)


def _logs(path: Path) -> Iterator[list[str]]:
    """A file, or the newest logs in a folder."""
    try:
        files = [path]
        if path.is_dir():
            files = [file for file in path.iterdir() if _LOG_NAME.fullmatch(file.name) and file.is_file()]
            files.sort(key=lambda file: -file.stat().st_mtime)
        if not files or len(files) > _MAX_LOGS:
            yield [
                f"# {path} holds {pluralize(len(files), 'log')}" + (f"; the newest {_MAX_LOGS} follow" if files else "")
            ]
        for file in sorted(files[:_MAX_LOGS]):
            yield [f"# the end of {file}", *_tail(file)]
    except OSError as error:
        yield [f"# {error.filename or path} cannot be read: {error.strerror}"]


def _tail(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = file.read(_LOG_BYTES).decode(errors="replace")
    if start:  # the first line is cut, and may begin inside a secret
        text = re.sub(r"\A[^\r\n]*", "", text)
    # A progress bar is shown as it was last drawn.
    return [line.rstrip("\r").rpartition("\r")[2] for line in text.strip("\n").split("\n")][-_LOG_LINES:]
