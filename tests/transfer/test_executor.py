"""How many threads carry out a plan."""

import threading

import pytest

from shardwright.storage.sinks import Sink
from shardwright.transfer import executor
from shardwright.transfer.executor import WINDOW, CopyItem, run, wide_window
from shardwright.transfer.sources import Zeros


def test_more_threads_than_cores_start_when_the_first_ones_wait(monkeypatch):
    monkeypatch.setattr(executor, "_cores", lambda: 1)
    four_at_once, threads = threading.Barrier(4, timeout=30), set()

    class SlowDisk(Sink):
        def write(self, offset, data):
            threads.add(threading.current_thread())
            four_at_once.wait()

    run([CopyItem(Zeros(8 * WINDOW), SlowDisk())])
    assert len(threads) == 4


@pytest.mark.parametrize("cores", [1, 2, 4, 5, 8, 192])
def test_wide_windows_take_no_more_memory_than_eight_plain_ones(monkeypatch, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    assert WINDOW <= wide_window() <= 8 * WINDOW // min(max(cores, 4), 8)
