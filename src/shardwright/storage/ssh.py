"""`host:path`, read with the `find` and `dd` that Linux hosts have."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import shlex

from shardwright.errors import ShardwrightError
from shardwright.storage.paths import DeniedError
from shardwright.storage.remote import RemotePath, RemoteStat
from shardwright.storage.shell import LinkError, SshHost

_DESCRIBE = r"-printf '%y %m %s %T@ %f\0'"
_DENIED = (os.strerror(errno.EACCES), os.strerror(errno.EPERM))  # as find and dd report them
_RECORD = re.compile(r"(\w) ([0-7]+) (\d+) (\S+) (.*)", re.DOTALL)
# An entry that has just gone, or a link that leads nowhere. After any other complaint, a listing may lack something.
_HARMLESS = re.compile(r"(No such file or directory|Not a directory|symbolic links)$|loop detected")


class SshPath(RemotePath):
    """A relative path starts at the remote home folder."""

    def __init__(self, host: SshHost, path: str) -> None:
        path = posixpath.normpath("." if path == "~" else path.removeprefix("~/"))
        super().__init__("" if path == "." else path)
        self.host = host

    def _shown(self) -> str:
        return f"{self.host.name}:{self.path}"

    @property
    def _quoted(self) -> str:
        """Starts with / or ./, so that no program takes it for an option."""
        return shlex.quote(posixpath.join(".", self.path).replace("\0", "?"))

    def _stat(self) -> RemoteStat | None:
        return next(iter(self._find("-maxdepth 0").values()), None)

    def _list(self) -> dict[str, RemoteStat | None]:
        return self._find("-mindepth 1 -maxdepth 1")

    def _find(self, depth: str) -> dict[str, RemoteStat | None]:
        find = f"find -L {self._quoted} {depth} {_DESCRIBE}"
        reply = self.host.ask(f'{{ why=$({find} 2>&1 >&3); }} 3>&1; printf %s "$why"')
        *records, complaints = os.fsdecode(reply).split("\0")
        for complaint in complaints.splitlines():
            # Among entries that were listed, it is a link into somebody else's folder.
            if not _HARMLESS.search(complaint) and not (records and complaint.endswith(_DENIED)):
                raise self._unreadable(complaint)
        entries: dict[str, RemoteStat | None] = {}
        for record in records:
            if not (fields := _RECORD.fullmatch(record)):
                raise self._interrupted()
            kind, mode, size, time, name = fields.groups()
            entries[name] = RemoteStat(kind == "d", int(size), time, int(mode, 8)) if kind in "df" else None
        return entries

    def _fetch(self, offset: int, out: memoryview) -> None:
        """A reply that falls short would leave us waiting, so the shell exits unless the file is as it was."""
        assert self.entry is not None
        flags = "iflag=skip_bytes,count_bytes,fullblock status=none"  # without fullblock, a short read costs a block
        copy = f"dd if={self._quoted} bs=256K skip={offset} count={len(out)} {flags}"
        expected = shlex.quote(f"{self.entry.size} {self.entry.version}")
        same = f"[ \"$(find -L {self._quoted} -maxdepth 0 -printf '%s %T@')\" = {expected} ]"
        try:
            extra = self.host.ask(f"{copy} && {same} || exit", out)
        except LinkError as error:
            if self._stat() != self.entry:  # raises if the host is gone
                raise self._changed() from None
            if complaint := re.search(r"\bdd: .*", error.stderr):
                raise self._unreadable(complaint[0]) from None
            raise
        if extra:
            raise self._interrupted()

    def _unreadable(self, complaint: str) -> ShardwrightError:
        advice = "Check its permissions, and that the host has GNU find and dd."
        kind = DeniedError if complaint.endswith(_DENIED) else ShardwrightError
        return kind(f"cannot be read: {complaint}", file=self, advice=advice, code="unreadable")

    def _interrupted(self) -> ShardwrightError:
        advice = "Keep the host's start-up files from leaving anything running that prints."
        return LinkError("something else on the host wrote into the reply", file=self, advice=advice)
