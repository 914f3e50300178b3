"""An output that is being written and that nobody can take for whole yet."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from pathlib import PurePosixPath

from shardwright.errors import OutputError
from shardwright.storage.paths import StoragePath
from shardwright.storage.sinks import Sink

_MARKERS = re.compile(
    r"latest|shardwright\.json|.*\.index\.json|(\w*model)\.safetensors|(adapter_)?config\.json|\.metadata"
)


def is_marker(name: str) -> bool:
    """Whether a reader that finds this file takes the folder for whole."""
    return bool(_MARKERS.fullmatch(name.rpartition("/")[2]))


class Staging(ABC):
    @property
    @abstractmethod
    def ticket(self) -> str:
        """With this, another process can `join` in writing the files."""

    @abstractmethod
    def sink(self, name: str | None = None, mode: int = 0o666) -> Sink:
        """The staged file itself, or the file at the relative path `name`. It will allow no more than `mode` does."""

    @abstractmethod
    def reopen(self) -> StoragePath:
        """What has been written, to check it before it is published."""

    def discard(self) -> None:  # noqa: B027 (most stagings are removed whole by whoever made them)
        """Take back this process's files, after a failure."""

    @staticmethod
    def _inside(name: str, output: object) -> str:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise OutputError(f"the name {name!r} leads outside the output", file=output)
        return str(relative)


def wrong_kind(output: object, folder: bool) -> OutputError:
    kinds = "a file, and the output is a folder" if folder else "a folder, and the output is a file"
    return OutputError(f"is {kinds}", file=output, advice="Choose another name.")


def already_exists(output: object) -> OutputError:
    advice = "Choose another name, or replace it with --force."
    return OutputError("already exists", file=output, advice=advice, code="output-exists")
