"""A relay on loopback that makes a server as slow as the mock store."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator

from benchmarks.support.slow_store import LATENCY, RATE
from tests.servers import LOOPBACK

_CHUNK = 1 << 20


@contextlib.contextmanager
def slow_link(port: int) -> Iterator[int]:
    """Yields the port to connect to."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=_relay, args=(server.accept()[0], port), daemon=True).start()

    with socket.create_server((LOOPBACK, 0), backlog=1024) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def _relay(client: socket.socket, port: int) -> None:
    answered = threading.Event()  # so what the client sends next is a new request
    answered.set()
    with client, socket.create_connection((LOOPBACK, port)) as server:
        replies = threading.Thread(target=_pump, args=(server, client, answered, False), daemon=True)
        replies.start()
        _pump(client, server, answered, True)
        replies.join()


def _pump(source: socket.socket, sink: socket.socket, answered: threading.Event, requests: bool) -> None:
    """The bytes stay in the kernel, which leaves the processor to the two ends."""
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _CHUNK)
    with contextlib.suppress(OSError):
        while count := os.splice(source.fileno(), into, _CHUNK):
            delay = count / RATE
            if not requests:
                answered.set()
            elif answered.is_set():
                answered.clear()
                delay += LATENCY
            time.sleep(delay)
            while count:
                count -= os.splice(out, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)
