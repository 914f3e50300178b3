"""`host:path`, read with the `find` and `dd` that Linux hosts have."""

from __future__ import annotations

import os
import posixpath
import shlex

from shardwright.errors import ShardwrightError
from shardwright.storage.remote import Entry, RemotePlace
from shardwright.storage.shell import Host, LinkError

_DESCRIBE = r"-printf '%y %s %T@ %f\0'"


class SshPlace(RemotePlace):
    """A relative path starts at the remote home folder."""

    def __init__(self, host: Host, path: str) -> None:
        path = posixpath.normpath("." if path == "~" else path.removeprefix("~/"))
        super().__init__("" if path == "." else path)
        self.host = host

    def __str__(self) -> str:
        return f"{self.host.name}:{self.path}"

    @property
    def _quoted(self) -> str:
        """Starts with / or ./, so that no program takes it for an option."""
        return shlex.quote(posixpath.join(".", self.path).replace("\0", "?"))

    def _stat(self) -> Entry | None:
        found = self._find(f"[ ! -e {self._quoted} ] || find -L {self._quoted} -maxdepth 0 {_DESCRIBE}")
        return next(iter(found.values()), None)

    def _list(self) -> dict[str, Entry | None]:
        return self._find(f"find -L {self._quoted} -mindepth 1 -maxdepth 1 {_DESCRIBE}")

    def _find(self, script: str) -> dict[str, Entry | None]:
        with self.host.shell() as shell:
            *records, complaint = shell.ask(f'{{ why=$({{ {script}; }} 2>&1 >&3); }} 3>&1; printf %s "$why"').split(
                b"\0"
            )
        if complaint and not records:
            cause = f"cannot be read: {complaint.decode(errors='replace').splitlines()[0]}"
            advice = "Check its permissions, and that the host has GNU find and dd."
            raise ShardwrightError(cause, file=self, advice=advice, code="unreadable")
        fields = (os.fsdecode(record).split(" ", 3) for record in records)
        return {
            name: Entry(kind == "d", int(size), time) if kind in "df" else None for kind, size, time, name in fields
        }

    def _fetch(self, offset: int, out: memoryview) -> None:
        """A reply that falls short would leave us waiting, so the shell exits unless the file is as it was."""
        assert self.entry is not None
        copy = f"dd if={self._quoted} bs=256K skip={offset} count={len(out)} iflag=skip_bytes,count_bytes status=none"
        expected = shlex.quote(f"{self.entry.size} {self.entry.version}")
        same = f"[ \"$(find -L {self._quoted} -maxdepth 0 -printf '%s %T@')\" = {expected} ]"
        for last in (False, True):
            try:
                with self.host.shell() as shell:
                    shell.ask(f"{copy} && {same} || exit", out)
                return
            except LinkError:
                if self._stat() != self.entry:  # raises if the host is gone
                    raise self._changed() from None
                if last:
                    raise
