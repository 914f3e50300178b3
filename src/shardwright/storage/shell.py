"""Shells on another host, through the system's `ssh`. Nothing is installed there.

The only thing on ssh's command line besides our options is a checked host name. Commands go to `sh` on its standard
input, so the user's login shell never sees a path.
"""

from __future__ import annotations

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
import time
import weakref

from shardwright.errors import UsageError
from shardwright.storage.parallel import most_threads
from shardwright.storage.paths import UnreachableError

HOST = r"(?:\w[\w.-]*@)?(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])"
SILENCE = 120.0  # seconds without a byte, after which a host counts as gone
# Shells on one host. Each costs a login. Nearby, one keeps the link busy while the other waits. Far away, a connection
# moves only a window of bytes in each round trip.
_NEAR_SHELLS, _FAR_SHELLS = 2, 16
_FAR = 0.005  # seconds for a round trip
_LOGINS = threading.Semaphore(8)  # at once: all may pass one jump host, whose sshd drops some beyond 10 by default
#: Seconds before each further try, after a server has hung up on a login.
PAUSES = (1.0, 4.0)
_HUNG_UP = re.compile(r"exchange_identification|Connection (closed|reset) by|Exceeded MaxStartups")
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=3"),
    # An open master connection is still used. As a master, ours would take other sessions with it when it ends.
    *("ControlMaster=no", "ClearAllForwardings=yes", "ForwardX11=no"),
)
_MAX_REPLY = 256 << 20


class LinkError(UnreachableError):
    """The connection to a host failed. `stderr` is the last line that ssh, or a program on the host, printed."""

    code = "host-unreachable"
    stderr = ""


class Shell:
    """One connection. Each reply ends with a mark that no file or login banner can guess."""

    def __init__(self, host: str, command: list[str]) -> None:
        self._host, self._mark = host, os.urandom(12).hex()
        try:
            self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the connection)
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._complaints, bufsize=0
            )
        except OSError as error:
            absent = isinstance(error, FileNotFoundError | PermissionError)
            advice = "Install OpenSSH's client, or name another in SHARDWRIGHT_SSH." if absent else "See `ulimit -a`."
            raise LinkError(f"{command[0]} cannot be started: {error.strerror}", advice=advice) from error
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._in, self._out = self._process.stdin.fileno(), self._process.stdout.fileno()
        self._poll = select.poll()
        self._poll.register(self._out, select.POLLIN)
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(self._out, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._failure = "cannot be reached"
        self.ask("export LC_ALL=C")  # its reply takes away whatever the login printed
        self._failure = "the connection was lost"

    def is_far(self) -> bool:
        """A busy machine delays some replies, but hardly all."""
        for _ in range(4):
            start = time.monotonic()
            self.ask(":")
            if time.monotonic() - start < _FAR:
                return False
        return True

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
            if len(reply) > _MAX_REPLY:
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
        stderr = said[-1].strip() if said and not reason else ""
        if "resolve hostname" in stderr:
            advice = "Check the name. A path with a colon is taken for host:path, unless it exists here."
        error = LinkError(f"{self._failure}: {reason or stderr or 'ssh ended'}", file=self._host, advice=advice)
        error.stderr = stderr
        return error

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._complaints):
            if stream is not None:
                stream.close()


class SshHost:
    """Lends shells to threads, connecting only when all are busy."""

    def __init__(self, name: str, ssh: str) -> None:
        if not re.fullmatch(HOST, name, re.ASCII):
            raise UsageError(f"{name!r} is not a host name", advice="Write it as host or user@host.")
        self.name, self._ssh = name, ssh
        self._idle: list[Shell] = []
        self._room = threading.Semaphore(_NEAR_SHELLS)
        self._unmeasured = threading.Lock()
        weakref.finalize(self, _close_all, self._idle)

    def ask(self, script: str, out: memoryview | None = None) -> bytes:
        """As `Shell.ask`, once more if the link drops. So `script` must be safe to repeat."""
        with self._room:
            try:
                shell = self._idle.pop()
            except IndexError:
                shell = self._log_in()
            try:
                return self._ask(shell, script, out)
            except LinkError:
                return self._ask(self._log_in(), script, out)

    def _ask(self, shell: Shell, script: str, out: memoryview | None) -> bytes:
        try:
            if self._unmeasured.acquire(blocking=False) and shell.is_far():
                self._room.release(most_threads(_FAR_SHELLS) - _NEAR_SHELLS)
            reply = shell.ask(script, out)
        except BaseException:
            shell.close()  # half a reply may be on its way
            raise
        self._idle.append(shell)
        return reply

    def _log_in(self) -> Shell:
        pauses = list(PAUSES)
        while True:
            try:
                with _LOGINS:
                    return Shell(self.name, self._command)
            except LinkError as error:
                if not pauses or not _HUNG_UP.search(error.stderr):
                    raise
            time.sleep(pauses.pop(0))

    @functools.cached_property
    def _command(self) -> list[str]:
        try:
            ssh = shlex.split(self._ssh)
        except ValueError as error:
            raise UsageError(f"SHARDWRIGHT_SSH is not a command: {error}", advice="Check its quotes.") from None
        ssh += ["-T", *(word for option in _OPTIONS for word in ("-o", option))]
        target = ["--", self.name.replace("[", "").replace("]", "")]
        return [*ssh, *_overrides([*ssh, "-G", *target]), *target, "sh"]


_HOSTS: weakref.WeakValueDictionary[tuple[str, str], SshHost] = weakref.WeakValueDictionary()


def host_named(name: str) -> SshHost:
    """All paths on a host share its connections, which end when the last of them is dropped."""
    ssh = os.environ.get("SHARDWRIGHT_SSH", "").strip() or "ssh"
    return _HOSTS.setdefault((name, ssh), SshHost(name, ssh))


def _close_all(shells: list[Shell]) -> None:
    while shells:
        shells.pop().close()


def _overrides(ask_for_settings: list[str]) -> list[str]:
    """Options that depend on the user's settings. Of their ciphers, those that processors do in hardware go first."""
    try:
        settings = subprocess.run(ask_for_settings, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    options = []
    if allowed := re.search(rb"^ciphers ([\w@.,-]+)$", settings, re.MULTILINE):
        options += ["-c", ",".join(sorted(allowed[1].decode().split(","), key=lambda c: "gcm" not in c))]
    if re.search(rb"^remotecommand ", settings, re.MULTILINE):  # an ssh before 7.6 would reject the option
        options += ["-o", "RemoteCommand=none"]
    return options
