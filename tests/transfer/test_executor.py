"""How many threads carry out a plan."""

import threading
import time

import pytest

import shardwright
from shardwright.errors import UsageError
from shardwright.storage.sinks import Sink
from shardwright.transfer import executor
from shardwright.transfer.executor import WINDOW, CopyItem, run, wide_window
from shardwright.transfer.sources import Zeros
from tests.cases import case

RUN = case("ds0.20-z3-bf16-w3-frozen").checkpoint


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


def test_a_large_machine_uses_its_cores(monkeypatch):
    monkeypatch.setattr(executor, "_cores", lambda: 64)
    many_at_once = threading.Barrier(32, timeout=30)

    class Disk(Sink):
        def write(self, offset, data):
            if offset:
                many_at_once.wait()

    run([CopyItem(Zeros(33 * WINDOW), Disk())])


@pytest.mark.parametrize(("budget", "most"), [("1B", 1), ("20MiB", 5), ("", 16)])
def test_threads_that_need_more_memory_are_fewer(monkeypatch, budget, most):
    monkeypatch.setattr(executor, "_cores", lambda: 64)
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", budget)
    threads = set()

    class Costly(Zeros):
        def fill(self, start, out, reader):
            reader.scratch(WINDOW)
            threads.add(threading.current_thread())
            time.sleep(0.01)

    run([CopyItem(Costly(20 * most * WINDOW), Sink())])
    assert most // 2 < len(threads) <= most


def test_what_a_sink_will_hold_counts_before_it_is_open(monkeypatch):
    """As in an upload, where small files go first and start many threads."""
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", "64MiB")
    writing, most = set(), []

    class Upload(Sink):
        distant = True

        def __init__(self, large):
            self.large = large

        def overhead(self, size):
            return min(size, 7 * WINDOW)

        def open(self, size):
            time.sleep(0.1)

        def write(self, offset, data):
            if self.large:
                writing.add(offset)
                time.sleep(0.02)
                most.append(len(writing))
                writing.remove(offset)

    small = [CopyItem(Zeros(100), Upload(large=False)) for _ in range(60)]
    run([*small, CopyItem(Zeros(40 * WINDOW), Upload(large=True))])
    assert max(most) <= 4


def test_a_budget_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", "plenty")
    with pytest.raises(UsageError, match="SHARDWRIGHT_MEMORY: 'plenty' is not a size"):
        run([CopyItem(Zeros(1), Sink())])


@pytest.mark.parametrize(("budget", "cause"), [("1e9", "'1e9' is not a size"), ("512", "512 is a number of bytes")])
def test_a_budget_that_is_no_size_is_refused_and_no_checkpoint_is_blamed(cli, monkeypatch, budget, cause):
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", budget)
    for command in ("verify", "latest", "inspect"):
        assert f"SHARDWRIGHT_MEMORY: {cause}" in cli(command, RUN, status=2).stderr
        with pytest.raises(UsageError, match=f"^SHARDWRIGHT_MEMORY: {cause}"):
            getattr(shardwright, command)(RUN)
