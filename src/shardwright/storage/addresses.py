"""What a user's text stands for: a local path, `host:path` or a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from shardwright.errors import UsageError
from shardwright.storage.objects import ObjectPath
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.remote import RemotePath

Where = str | os.PathLike[str] | StoragePath
#: Where an output can go.
Target = Path | ObjectPath

_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_ON_A_HOST = re.compile(r"[^/:]+:(~|/(?!/))|[^/:]+@[^/:]+:")  # a new name may have a colon, as in 10:30


def locate(where: Where, also: Where | Sequence[Where] = ()) -> StoragePath:
    """The place to read. With `also`, the files in those folders seem to be in it too."""
    others = [also] if isinstance(also, str | os.PathLike | StoragePath) else also
    if not others:
        return _place(where)
    from shardwright.storage.union import UnionPath, in_parallel

    layers = [_place(each) for each in (where, *others)]
    return UnionPath(in_parallel(_folder, layers))


def locate_once(where: Where, also: Where | Sequence[Where] = ()) -> StoragePath:
    """As `locate`, for a command that does not wait for changes. Each of its dozens of looks would be a round trip."""
    path = locate(where, also)
    for layer in () if isinstance(where, StoragePath) else path.layers:
        if isinstance(layer, RemotePath):
            layer.ask_once()
    return path


def target(out: str | os.PathLike[str] | Target) -> Target:
    """The place to write."""
    if not isinstance(out, str | os.PathLike):
        return out
    if out == "-":
        raise UsageError("an output cannot go to stdout", advice="Name a file or a folder.")
    if isinstance(out, str) and _ON_A_HOST.match(out) and not os.path.lexists(out.partition("/")[0]):
        advice = "Run the command on that host, or write to a local folder or an object store."
        raise UsageError("an output cannot be written over ssh", file=out, advice=advice)
    return ObjectPath(out) if isinstance(out, str) and _is_url(out) else _local(out)


def _place(where: Where) -> StoragePath:
    if isinstance(where, StoragePath):
        return where
    if isinstance(where, str) and _is_url(where):
        return ObjectPath(where)
    if isinstance(where, str) and ":" in where.partition("/")[0] and not os.path.lexists(where.partition("/")[0]):
        from shardwright.storage.shell import HOST, host_named
        from shardwright.storage.ssh import SshPath

        remote = re.fullmatch(f"({HOST}):(.*)", where, re.ASCII | re.DOTALL) or re.fullmatch(
            "(.*?):(.*)", where, re.DOTALL
        )
        assert remote is not None
        return SshPath(host_named(remote[1]), remote[2])
    return LocalPath(_local(where))


def _is_url(text: str) -> bool:
    return bool(_URL.match(text)) and not text.startswith("file://")


def _local(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):  # to pathlib it would be the current folder
        raise UsageError("a path is empty", advice="Check that the variable which should hold it is set.")
    return Path(os.path.expanduser(os.fspath(path).removeprefix("file://")))


def _folder(path: StoragePath) -> StoragePath:
    if path.is_dir():
        return path
    if path.is_file():
        return path.parent
    raise path.not_found()
