"""The process that copies one rank's output to the console and to the log files.

It is a process and not a thread, so that what a rank wrote just before a crash or SIGKILL still reaches the log. It
runs as a script under `python -I -S`, and so imports the standard library only. It ends when its pipes do.
"""

from __future__ import annotations

import contextlib
import os
import queue
import re
import select
import selectors
import signal
import sys
import threading
import time

BAR_SECONDS = 10.0  # a bar that redraws itself leaves one line this often
IDLE_SECONDS = 2.0  # an unfinished line is written after this long: it may be the last thing before a hang
LONGEST_LINE = 1 << 16
_CHUNK = 1 << 16
_BACKLOG = 256  # chunks that may wait for a slow log disk
_REDRAW = re.compile(rb"\r|\x1b\[\d*A")
_ESCAPE = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|[\x00-\x08\x0b-\x1f\x7f]")


class Lines:
    """Cuts one stream into lines of plain text, and thins out those that are drawn over each other."""

    def __init__(self) -> None:
        self._open = b""
        self._written = b""  # the open line as it was last written, so that its end does not repeat it
        self._bar_time = -BAR_SECONDS
        self._fed = 0.0

    def feed(self, data: bytes, now: float) -> list[bytes]:
        *whole, self._open = (self._open + data).split(b"\n")
        self._fed = now
        lines = []
        for line in whole:
            lines += self._take(line)
            self._written = b""
        if len(self._open) > LONGEST_LINE and not _REDRAW.search(self._open):
            return lines + self.flush()
        if _REDRAW.search(self._open):
            self._open = b"\r" + _last_drawn(self._open)[-LONGEST_LINE:] + _ending(self._open)
            if now - self._bar_time >= BAR_SECONDS and (drawn := self._take(self._open)):
                self._bar_time = now
                lines += drawn
            elif self._open.endswith(b"A\r"):
                self._open = b""
        return lines

    def idle(self, now: float) -> list[bytes]:
        is_bar = self._open.startswith(b"\r")
        if now - self._fed < IDLE_SECONDS or (is_bar and now - self._bar_time < BAR_SECONDS):
            return []
        return self._take(self._open) if is_bar else self.flush()

    def flush(self) -> list[bytes]:
        lines, self._open, self._written = self._take(self._open), b"", b""
        return lines

    def _take(self, line: bytes) -> list[bytes]:
        text = _ESCAPE.sub(b"", _last_drawn(line)).rstrip()
        if not text or text == self._written:
            return []
        self._written = text
        return [text]


def _last_drawn(line: bytes) -> bytes:
    return next((part for part in reversed(_REDRAW.split(line)) if part.strip()), b"")


def _ending(line: bytes) -> bytes:
    """What keeps the next text from joining the last drawn. A nested bar ends by moving the cursor up."""
    last = _REDRAW.split(line)[-1]
    return b"" if last.strip() else b"\x1b[A\r" if line.endswith(b"A") else b"\r"


class Files:
    """Appends from a thread of its own, so that a disk which is full or frozen never holds the rank up."""

    def __init__(self, paths: list[str], rank: str, console: int) -> None:
        self._paths, self._rank, self._console = paths, rank, console
        self._queue: queue.Queue[bytes | threading.Event] = queue.Queue(_BACKLOG)
        self._open: dict[str, int] = {}
        self._failing: set[str] = set()
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, lines: list[bytes]) -> None:
        if not lines:
            return
        now = time.time()
        stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(now % 1 * 1000):03}%z", time.localtime(now))
        tag = f"{stamp} [rank {self._rank}] ".encode()
        try:
            self._queue.put(b"".join(tag + line + b"\n" for line in lines), timeout=0 if "" in self._failing else 1)
            self._failing.discard("")
        except queue.Full:
            self._warn("", f"{self._paths[0]!r} takes lines more slowly than they come")

    def wait(self, seconds: float) -> None:
        done = threading.Event()
        with contextlib.suppress(queue.Full):
            self._queue.put(done, timeout=seconds)
            done.wait(seconds)

    def _run(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            for path in self._paths:
                try:
                    if path not in self._open:
                        self._open[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                    # One appending write of whole lines, so that the ranks of a node never cut into each other's.
                    _write(self._open[path], b"\n" + item if path in self._failing else item)
                    self._failing.discard(path)
                except OSError as error:
                    self._warn(path, f"{path!r} cannot be written: {error.strerror}")

    def _warn(self, key: str, cause: str) -> None:
        if key not in self._failing:
            self._failing.add(key)
            text = f"[shardwright] WARNING: rank {self._rank}: the log {cause}. Training goes on; lines are left out.\n"
            with contextlib.suppress(OSError):
                _write(self._console, text.encode())


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # some launchers leave their pipes non-blocking
            select.select([], [descriptor], [])


def copy(streams: dict[int, int], control: int, files: Files) -> None:
    """`streams` maps each pipe to its console. A byte on `control` is answered once the pipes are empty."""
    cutters = {pipe: Lines() for pipe in streams}
    poller = selectors.DefaultSelector()  # `poll` cannot watch a terminal on macOS
    for descriptor in (*streams, control):
        poller.register(descriptor, selectors.EVENT_READ)
    asked = False
    while cutters:
        ready = [key.fd for key, _ in poller.select(0 if asked else IDLE_SECONDS)]
        for descriptor in ready:
            try:
                data = os.read(descriptor, _CHUNK)
            except OSError:  # how a pseudo-terminal says that it has ended
                data = b""
            if not data:
                poller.unregister(descriptor)
            if descriptor == control:
                asked = bool(data)
            elif data:
                files.add(cutters[descriptor].feed(data, time.monotonic()))
                with contextlib.suppress(OSError):  # the console may go before the job does
                    _write(streams[descriptor], data)
            else:
                files.add(cutters.pop(descriptor).flush())
        answer = asked and not ready
        for cutter in cutters.values():
            files.add(cutter.flush() if answer else cutter.idle(time.monotonic()))
        if answer:
            asked = False
            files.wait(2)
            with contextlib.suppress(OSError):
                os.write(control, b".")
    files.wait(30)


def main(out: str, err: str, control: str, rank: str, *paths: str) -> None:
    # Schedulers signal every process of a job, and launchers a rank's children. The rank's last words come after that.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGTTOU"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if os.fork() == 0:
        copy({int(out): 1, int(err): 2}, int(control), Files(list(paths), rank, 2))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
