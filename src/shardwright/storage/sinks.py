"""Where the executor puts bytes."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.storage import disk
from shardwright.storage.mounts import EXT4, XFS, filesystem_type, mount_of


class Sink:
    """Takes one source's bytes. This base class drops them, which is all that checking them needs.

    The calls are `open`, then `write` for each window, from several threads and in roughly rising order,
    then `close`. After a failure anywhere, `abort` comes in place of `close`, or after a `close` that raised.
    """

    #: Set by a sink that can only append: its windows then come one at a time, in order.
    ordered = False
    #: Once it is open: whether each call waits, so that many threads pay.
    distant = False

    def overhead(self, size: int) -> int:
        """The bytes that it will hold for each thread, if it is opened for `size`."""
        return 0

    def open(self, size: int) -> None:
        pass

    def memory(self, offset: int, size: int) -> memoryview | None:
        """The bytes' final home, if they can be read straight into it."""
        return None

    def write(self, offset: int, data: memoryview) -> None:
        """`data` is only good until this returns."""

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


class MemorySink(Sink):
    """Fills a buffer that the caller owns."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer

    def memory(self, offset: int, size: int) -> memoryview:
        return self._buffer[offset : offset + size]


class FileSink(Sink):
    """A new local file, synced when closed. Errors name `shown`, the path that the user asked for."""

    def __init__(self, path: Path, shown: object, mode: int = 0o666) -> None:
        self._path, self._shown, self._mode = path, shown, mode
        self._descriptor = -1
        self._direct: int | None = None

    def open(self, size: int) -> None:
        with writing(self._shown):
            self._descriptor = disk.create(self._path, self._mode)
            self.distant = mount_of(str(self._path), os.fstat(self._descriptor)).distant
            disk.reserve(self._descriptor, size)
            self._direct = open_direct(self._path, size)

    def write(self, offset: int, data: memoryview) -> None:
        with writing(self._shown):
            if not self._write_directly(offset, data):
                disk.write(self._descriptor, offset, data)
                disk.start_writeback(self._descriptor, offset, len(data))

    def _write_directly(self, offset: int, data: memoryview) -> bool:
        if self._direct is None or (offset | len(data)) % ALIGNMENT:
            return False
        try:
            disk.write(self._direct, offset, data)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the memory is not aligned, or this disk takes no such writes
                raise
            return False
        return True

    def close(self) -> None:
        with writing(self._shown):
            disk.sync(self._descriptor)
            self._release()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._release()

    def _release(self) -> None:
        descriptors, self._descriptor, self._direct = (self._descriptor, self._direct), -1, None
        with contextlib.ExitStack() as stack:
            for descriptor in descriptors:
                if descriptor is not None and descriptor >= 0:
                    stack.callback(os.close, descriptor)


@contextlib.contextmanager
def writing(output: object) -> Iterator[None]:
    """Turn the system's errors into one that names the output."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise OutputError(
            f"cannot be written: {error.strerror or error}",
            file=output,
            advice="Free some space, or write to another disk." if full else "Choose a place that you can write to.",
            code="disk-full" if full else None,
        ) from error


#: Of direct writes: offsets and sizes are multiples of the largest page, so that no page is written both ways.
ALIGNMENT = 64 << 10
#: A smaller file gains less than waiting for each write costs.
MIN_SIZE = 16 << 20


def open_direct(path: Path, size: int) -> int | None:
    """A second descriptor, for O_DIRECT writes to a file of `size` bytes, or None where that would not help.

    Every output is synced anyway. Through the page cache, its bytes cost a copy and a fresh page each, under a lock
    that one thread holds at a time, and they push out what the job is reading.
    """
    # On a network filesystem each such write would wait for a round trip, and on tmpfs there is nothing to pass by.
    if sys.platform != "linux" or size < MIN_SIZE or filesystem_type(path) not in (EXT4, XFS):
        return None
    try:
        return os.open(path, os.O_WRONLY | os.O_DIRECT)
    except OSError:
        return None
