"""Send descriptors 1 and 2 through the tee. Only that level sees every logger, `print`, tqdm and native code."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import os
import socket
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Sequence
from pathlib import Path

from shardwright.monitor import tee

_LINE_BUFFERED = 1  # _IOLBF


class Capture:
    """Lasts as long as the process does, so that the words of its exit are logged too."""

    def __init__(self, rank: int, files: Sequence[Path]) -> None:
        _flush()
        out, err = _channel(1), _channel(2)
        self._control, theirs = socket.socketpair()
        passed = (out[0], err[0], theirs.fileno())
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", tee.__file__, *map(str, (*passed, rank, *files))],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,  # torchrun kills a rank's whole process group
                check=True,
            )
        except BaseException:
            for descriptor in (*out, *err, self._control.detach()):
                os.close(descriptor)
            raise
        finally:
            theirs.close()
        # The reading ends stay open here as well: were the tee killed, the next `print` would otherwise raise.
        self._consoles = {1: os.dup(1), 2: os.dup(2)}
        for descriptor, (_, writer) in ((1, out), (2, err)):
            os.dup2(writer, descriptor)
            os.close(writer)
        _buffer_by_line()
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        self._answered = threading.Event()
        threading.Thread(target=self._listen, name="shardwright-log", daemon=True).start()

    def drain(self) -> None:
        """Return once all that was printed has reached the console and the files, or after a few seconds."""
        _flush()
        self._answered.clear()
        with contextlib.suppress(OSError):
            self._control.send(b"?", getattr(socket, "MSG_NOSIGNAL", 0))
            self._answered.wait(5)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while self._control.recv(1):
                self._answered.set()
        for descriptor, console in self._consoles.items():
            os.dup2(console, descriptor)
        self._answered.set()
        with contextlib.suppress(OSError):
            os.write(2, b"[shardwright] WARNING: the log's writer was killed. Output now goes to the console only.\n")


def _channel(descriptor: int) -> tuple[int, int]:
    """A reading and a writing end. A terminal is replaced by a terminal, so that bars and colours stay as they are."""
    if not os.isatty(descriptor):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(descriptor, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def _buffer_by_line() -> None:
    """What waits in a buffer of Python's or of C's is lost with the process."""
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with contextlib.suppress(ValueError):
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "stdout")
        libc.fflush(stdout)
        libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))
