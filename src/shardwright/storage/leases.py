"""One writer at a time for an output in an object store, which has no locks."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from shardwright.errors import OutputError, ShardwrightError
from shardwright.storage.objects import ObjectPath
from shardwright.storage.paths import DeniedError
from shardwright.storage.scratch import SCRATCH_MARK

LEASE_NAME = f"{SCRATCH_MARK}writer"
#: Seconds between renewals, and without one after which the writer counts as dead. No two clocks are compared.
RENEW_EVERY, DEAD_AFTER = 2.0, 30.0


class Lease:
    """A small object beside the output that names the writer, and that changes for as long as the writer lives."""

    def __init__(self, output: ObjectPath, *, folder: bool) -> None:
        parent, _, name = output.path.rpartition("/")
        self._path = f"{parent}/.{name}{LEASE_NAME}"
        self._inside = f"{output.path}/{LEASE_NAME}" if folder else None
        self._output, self._name = output, os.urandom(16).hex().encode()
        self._renewals, self._over = 0, threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._take()
        except DeniedError:  # a key may be limited to the output's own prefix
            if self._inside is None:
                raise
            self._path = self._inside
            self._take()
        renewer = threading.Thread(target=self._renew, name="shardwright-lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self._over.set()
            renewer.join()
            with contextlib.suppress(ShardwrightError):  # it runs out by itself
                if self.is_mine():
                    self._output.call(lambda: self._output.fs.rm_file(self._path))

    def is_mine(self) -> bool:
        try:
            return (self._read() or b"").startswith(self._name)
        except DeniedError:  # with a key that can only write, the conditional write is all there is
            return True

    def require(self) -> None:
        """Call this before each change that readers will see."""
        if not self.is_mine():
            raise self._taken()

    def _take(self) -> None:
        seen = None
        with contextlib.suppress(DeniedError):
            seen = self._read()
        deadline = time.monotonic() + DEAD_AFTER
        while seen is not None and time.monotonic() < deadline:
            time.sleep(RENEW_EVERY / 4)
            if self._read() != seen:
                raise self._taken()
        self._output.call(self._create if seen is None else self._write)
        self.require()

    def _create(self) -> None:
        try:
            self._write(mode="create")
        except FileExistsError:  # another's, or our own from a request whose reply was lost
            pass
        except Exception:  # not every store has conditional writes
            if not self._output.fs.exists(self._path):
                self._write()

    def _write(self, **options: str) -> None:
        self._renewals += 1
        self._output.fs.pipe_file(self._path, b"%s %d" % (self._name, self._renewals), **options)

    def _read(self) -> bytes | None:
        return self._output.call(lambda: bytes(self._output.fs.cat_file(self._path)), absent=lambda: None)

    def _renew(self) -> None:
        while not self._over.wait(RENEW_EVERY):
            with contextlib.suppress(ShardwrightError):
                if self.is_mine():
                    self._output.call(self._write, retry=False)

    def _taken(self) -> OutputError:
        advice = "Wait for that one, or choose another name."
        return OutputError(
            "is being written by another process", file=self._output, advice=advice, code="output-exists"
        )
