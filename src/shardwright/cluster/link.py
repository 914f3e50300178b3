"""Reads of other ranks' files, over a gloo group of our own."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import mmap
import os
import pickle
import posixpath
import struct
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy
import torch

from shardwright.checksums import crc32
from shardwright.cluster import network
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.errors import ShardwrightError
from shardwright.storage.paths import LocalPath, StoragePath, VirtualFile
from shardwright.transfer.executor import CopyItem, Progress, run
from shardwright.transfer.reader import new_buffer
from shardwright.transfer.verifier import ChecksumVerifier

_MESSAGE = 32 << 20  # the most that one request moves; each has a cost of its own
_THREADS = 3  # that ask, and that serve: six messages bound a rank's buffers
_REQUEST = struct.Struct("<16s4q?")  # the file's key, the asking rank, the reply's tag, offset, size, and "no CRC"
_STATUS = struct.Struct("<IH2042s")  # the data's CRC-32, and the length and pickle of an error
_REQUESTS = 0  # the tag of every request
_IDLE = timedelta(days=30)
_FAREWELL = timedelta(seconds=5)


@contextlib.contextmanager
def linked(job: Job, channel: Channel, offered: Mapping[str, StoragePath]) -> Iterator[Link]:
    """Collective. In the block, other ranks can read what this one has `offered`.

    Read only inside one of the channel's steps, so that no rank leaves while another still needs it.
    """
    # A rank that waits for a silent one must give up before the others give up on both.
    link = Link(job, network.connect(job, channel), channel.timeout / 2, offered)
    try:
        yield link
    finally:
        link.close()


def pull(plan: list[CopyItem], progress: Progress | None = None, *, finish_checks: bool = True) -> ChecksumVerifier:
    """Carry out a plan whose bulk is on other ranks."""
    return run(plan, progress=progress, finish_checks=finish_checks, window=_MESSAGE, threads=_THREADS)


class Link:
    """A rank's buffers come to one message for each serving thread, however much it serves."""

    def __init__(self, job: Job, group: Any, timeout: float, offered: Mapping[str, StoragePath]) -> None:
        self._rank, self._size, self._timeout = job.rank, job.world_size, timedelta(seconds=timeout)
        self._offered = {_key(name): path for name, path in offered.items()}
        self._tags = itertools.count()
        self._group = group
        # Plain threads: replicas may still be on their way at exit, when a ThreadPoolExecutor takes no more work.
        self._asked: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        works = [self._listen, *[self._serve] * _THREADS]
        self._threads = [threading.Thread(target=work, name="shardwright-link", daemon=True) for work in works]
        for thread in self._threads:
            thread.start()

    def place(self, rank: int, name: str, size: int, *, checksummed: bool = False) -> StoragePath:
        """What `rank` offers. Each reply has a CRC, unless the caller checks the bytes against saved checksums."""
        read_into = partial(self.read_into, rank, name, raw=checksummed)
        return VirtualFile(f"{name} on rank {rank}", posixpath.basename(name), size, read_into)

    def read_into(self, rank: int, name: str, offset: int, out: memoryview, raw: bool) -> None:
        """Fill `out` from what `rank` offered as `name`. Safe to call from several threads."""
        for start in range(0, len(out), _MESSAGE):
            self._read(rank, name, offset + start, out[start : start + _MESSAGE], raw)

    def close(self) -> None:
        """gloo cannot cancel a receive or send to oneself, so each rank wakes the next one's listener."""
        with contextlib.suppress(RuntimeError):
            stop = bytearray(_REQUEST.pack(b"", self._rank, 0, 0, 0, False))
            self._group.send([_tensor(stop)], (self._rank + 1) % self._size, _REQUESTS).wait(_FAREWELL)
        for _ in range(_THREADS):
            self._asked.put(None)
        deadline = time.monotonic() + _FAREWELL.total_seconds()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _read(self, rank: int, name: str, offset: int, out: memoryview, raw: bool) -> None:
        tag = 1 + 2 * (next(self._tags) % 2**29)
        request = bytearray(_REQUEST.pack(_key(name), self._rank, tag, offset, len(out), raw))
        status = bytearray(_STATUS.size)
        try:
            replies = [self._group.recv([_tensor(out)], rank, tag), self._group.recv([_tensor(status)], rank, tag + 1)]
            for work in [self._group.send([_tensor(request)], rank, _REQUESTS), *replies]:
                work.wait(self._timeout)
        except RuntimeError as error:
            raise _lost(rank, name, network.reason(error)) from error
        crc, length, failure = _STATUS.unpack(status)
        if length:
            raise pickle.loads(failure[:length])
        if not raw and crc32(out) != crc:
            raise _lost(rank, name, "the bytes changed on the way")

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # whoever was waiting for a reply reports the lost link
            while True:
                request = bytearray(_REQUEST.size)
                self._group.recv_anysource([_tensor(request)], _REQUESTS).wait(_IDLE)
                asked = _REQUEST.unpack(request)
                if not any(asked[0]):
                    return
                self._asked.put(asked)

    def _serve(self) -> None:
        buffer = new_buffer(_MESSAGE)
        while request := self._asked.get():
            with contextlib.suppress(RuntimeError):
                self._reply(buffer, *request)

    def _reply(self, buffer: memoryview, key: bytes, rank: int, tag: int, offset: int, size: int, raw: bool) -> None:
        file, data, failure = self._offered[key], buffer[:size], b""
        with contextlib.ExitStack() as stack:
            try:
                if raw and (mapped := stack.enter_context(_mapped(file, offset, size))):
                    data = mapped
                else:
                    file.read_into(offset, data)
            except ShardwrightError as error:
                brief = type(error)(f"{error.cause[:300]} (on rank {self._rank})", code=error.code)
                brief.file, brief.advice = error.file and error.file[-150:], error.advice[:300]
                failure = pickle.dumps(brief)
            sending = self._group.send([_tensor(data)], rank, tag)
            status = bytearray(_STATUS.pack(0 if raw else crc32(data), len(failure), failure))
            for work in (sending, self._group.send([_tensor(status)], rank, tag + 1)):
                work.wait(self._timeout)


@contextlib.contextmanager
def _mapped(file: StoragePath, offset: int, size: int) -> Iterator[memoryview | None]:
    """Bytes straight from the page cache, where that is possible. Only the kernel may read them: a bad page is then
    a failed send, and not a signal."""
    start, mapping = offset - offset % mmap.ALLOCATIONGRANULARITY, None
    if isinstance(file, LocalPath) and offset + size <= file.size():
        with contextlib.suppress(OSError, ValueError), file.path.open("rb") as stream:
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            mapping = mmap.mmap(stream.fileno(), offset + size - start, flags, mmap.PROT_READ, offset=start)
    if mapping is None:
        yield None
        return
    with mapping:  # torch takes no read-only buffer, so it gets the address
        address = numpy.frombuffer(mapping, numpy.uint8).ctypes.data + offset - start
        yield memoryview((ctypes.c_ubyte * size).from_address(address))


def _key(name: str) -> bytes:
    return hashlib.blake2b(os.fsencode(name), digest_size=16).digest()


def _tensor(data: bytearray | memoryview) -> Any:
    return torch.frombuffer(data, dtype=torch.uint8)


def _lost(rank: int, name: str, reason: str) -> ShardwrightError:
    advice = "Check that node and its network, then start the job again. No saved file was changed."
    return ShardwrightError(f"could not be read from rank {rank}: {reason}", file=name, advice=advice, code="link-lost")
