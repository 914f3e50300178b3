"""Large files are written past the page cache where the disk allows, and hold the same bytes either way."""

import errno
import fcntl
import os
import random

import psutil
import pytest

from shardwright.errors import OutputError
from shardwright.storage import disk, sinks
from shardwright.storage.sinks import FileSink
from shardwright.transfer.executor import WINDOW, CopyItem, run
from shardwright.transfer.sources import Raw

DATA = random.Random(0).randbytes(sinks.MIN_SIZE + WINDOW + 70_001)


@pytest.fixture
def path(tmp_path):
    mounts = [each for each in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(each.mountpoint)]
    if max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype not in ("ext4", "xfs"):
        pytest.skip("direct writes need ext4 or XFS")
    return tmp_path / "out"


def on_direct_writes(monkeypatch, action):
    write = disk.write

    def watched(descriptor, offset, data):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            action(offset)
        write(descriptor, offset, data)

    monkeypatch.setattr(disk, "write", watched)


def test_all_but_the_last_window_go_directly(path, monkeypatch):
    offsets = []
    on_direct_writes(monkeypatch, offsets.append)
    run([CopyItem(Raw(DATA), FileSink(path, path))])
    assert path.read_bytes() == DATA
    assert sorted(offsets) == list(range(0, len(DATA), WINDOW))[:-1]


def test_memory_that_is_not_aligned(path):
    sink, data = FileSink(path, path), memoryview(b"?" + DATA)[1:]
    sink.open(len(data))
    for offset in reversed(range(0, len(data), WINDOW)):
        sink.write(offset, data[offset : offset + WINDOW])
    sink.close()
    assert path.read_bytes() == DATA


def test_a_failed_direct_write_is_an_error_and_leaks_nothing(path, monkeypatch):
    def fail(_offset):
        raise OSError(errno.EIO, "Input/output error")

    on_direct_writes(monkeypatch, fail)
    with pytest.raises(OutputError, match="Input/output error"):
        run([CopyItem(Raw(DATA), FileSink(path, path))])
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_transfer_goes_on_where_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    run([CopyItem(Raw(DATA), FileSink(tmp_path / "out", "out"))])
    assert (tmp_path / "out").read_bytes() == DATA
