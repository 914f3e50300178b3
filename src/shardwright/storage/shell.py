"""Shells on another host, through the system's `ssh`. Nothing is installed there.

The only thing on ssh's command line besides our options is a checked host name. Commands go to `sh` on its standard
input, so the user's login shell never sees a path.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import re
import select
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator

from shardwright.errors import ShardwrightError, UsageError

HOST = r"(?:\w[\w.-]*@)?(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])"
SILENCE = 120.0  # seconds without a byte, after which a host counts as gone
_MOST_SHELLS = 2  # on one host: each costs a login, and one keeps the link busy while the other waits
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=3")
_MOST_REPLY = 256 << 20


class LinkError(ShardwrightError):
    code = "host-unreachable"


class Shell:
    """One connection. Each reply ends with a mark that no file or login banner can guess."""

    def __init__(self, host: str, command: list[str]) -> None:
        self._host, self._mark = host, os.urandom(12).hex()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the connection)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._complaints, bufsize=0
            )
        except OSError as error:
            advice = "Install OpenSSH's client, or name another in SHARDWRIGHT_SSH."
            raise LinkError(f"{command[0]} cannot be started: {error.strerror}", advice=advice) from error
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._in, self._out = self._process.stdin.fileno(), self._process.stdout.fileno()
        self._poll = select.poll()
        self._poll.register(self._out, select.POLLIN)
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(self._out, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._failure = "cannot be reached"
        self.ask("export LC_ALL=C")
        self._failure = "the connection was lost"

    def ask(self, script: str, out: memoryview | None = None) -> bytes:
        """Run `script`. The first bytes that it prints fill `out`, and the rest are returned."""
        request = os.fsencode(f"{{ {script}\n}} </dev/null; printf %s {self._mark}\n")
        try:
            while request:
                request = request[os.write(self._in, request) :]
        except OSError:
            raise self._lost() from None
        while out:
            out = out[self._receive(out) :]
        reply, buffer = bytearray(), memoryview(bytearray(64 << 10))
        while not reply.endswith(self._mark.encode()):
            reply += buffer[: self._receive(buffer)]
            if len(reply) > _MOST_REPLY:
                raise self._lost("it does not stop sending")
        return bytes(reply[: -len(self._mark)])

    def _receive(self, out: memoryview) -> int:
        if not self._poll.poll(SILENCE * 1000):
            raise self._lost(f"no answer for {SILENCE:.0f} s")
        count = os.readv(self._out, [out])
        if not count:
            raise self._lost()
        return count

    def _lost(self, reason: str = "") -> LinkError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if reason else 2)
        self._complaints.seek(0)
        said = self._complaints.read(1 << 16).decode(errors="replace").strip().splitlines()
        self.close()
        advice = f"Check that `ssh {shlex.quote(self._host)}` logs in without a prompt, then try again."
        cause = f"{self._failure}: {reason or (said[-1].strip() if said else 'ssh ended')}"
        return LinkError(cause, file=self._host, advice=advice)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._complaints):
            if stream is not None:
                stream.close()


class Host:
    """Lends shells to threads, connecting only when all are busy."""

    def __init__(self, name: str) -> None:
        if not re.fullmatch(HOST, name, re.ASCII):
            raise UsageError(f"{name!r} is not a host name", advice="Write it as host or user@host.")
        self.name = name
        self._idle: list[Shell] = []
        self._room = threading.Semaphore(_MOST_SHELLS)
        atexit.register(self.close)

    @contextlib.contextmanager
    def shell(self) -> Iterator[Shell]:
        with self._room:
            try:
                shell = self._idle.pop()
            except IndexError:
                shell = Shell(self.name, self._command)
            try:
                yield shell
            except BaseException:
                shell.close()  # half a reply may be on its way
                raise
            self._idle.append(shell)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @functools.cached_property
    def _command(self) -> list[str]:
        ssh = shlex.split(os.environ.get("SHARDWRIGHT_SSH") or "ssh")
        ssh += ["-T", *(word for option in _OPTIONS for word in ("-o", option))]
        target = ["--", self.name.replace("[", "").replace("]", "")]
        return [*ssh, *_fastest_ciphers([*ssh, "-G", *target]), *target, "sh"]


def _fastest_ciphers(ask_for_settings: list[str]) -> list[str]:
    """The ciphers that the user's configuration allows, with those that processors do in hardware first."""
    try:
        settings = subprocess.run(ask_for_settings, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    allowed = re.search(rb"^ciphers ([\w@.,-]+)$", settings, re.MULTILINE)
    return ["-c", ",".join(sorted(allowed[1].decode().split(","), key=lambda c: "gcm" not in c))] if allowed else []
