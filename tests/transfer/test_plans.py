"""Plans over stripes, from near and distant files: exact bytes, every checksum, and a clean end at any failure."""

import itertools
import random
import sys
import threading
import time
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.zero3 import SubGroup
from shardwright.storage.paths import VirtualFile
from shardwright.storage.sinks import MemorySink, Sink
from shardwright.tensors import BF16, FP32, Tensor
from shardwright.transfer import executor, stripes
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import WINDOW, CopyItem, run
from shardwright.transfer.sources import Chain, Slice, Stored, Summed, Trailer
from shardwright.transfer.verifier import Record
from shardwright.transfer.views import Strided

HEADER = b"a header"


class Distant(VirtualFile):
    distant = True


class Shards:
    """One file in memory for each rank. `on_read` is called before each read."""

    def __init__(self, numels, ranks, distant, seed=0, on_read=lambda: None):
        generator, self.reads, self.on_read = np.random.default_rng(seed), [], on_read
        numbers = (generator.integers(0, 0x7F00, numel, np.uint32) << 16 for numel in numels)  # exact in bf16
        self.truth = {str(index): each for index, each in enumerate(numbers)}
        self.shapes = {name: each.shape for name, each in self.truth.items()}
        self.data = [bytearray(HEADER + row) for row in self.rows(ranks)]
        parts = []
        for rank, data in enumerate(self.data):
            file = (Distant if distant else VirtualFile)(f"rank {rank}", "shard", len(data), self._reader(data))
            record = Record(file, len(HEADER), len(data) - len(HEADER), zlib.crc32(data[len(HEADER) :]), "data/0")
            parts.append(Tensor(FP32, (record.size // 4,), Stored(record)))
        self.tensors = SubGroup(self.shapes, ranks).split(parts)

    def _reader(self, data):
        def read_into(offset, out):
            self.reads.append(len(out))
            self.on_read()
            out[:] = memoryview(data)[offset : offset + len(out)]

        return read_into

    def rows(self, ranks):
        padded = [np.pad(each, (0, -len(each) % ranks)) for each in self.truth.values()]
        return [row.tobytes() for row in np.hstack([each.reshape(ranks, len(each) // ranks) for each in padded])]

    def export(self):
        return Chain(tensor.source for tensor in self.tensors.values())

    def reshard(self, ranks):
        group, sources = SubGroup(self.shapes, ranks), {name: each.source for name, each in self.tensors.items()}
        return [group.join(sources, 4, rank) for rank in range(ranks)]


class Kept(Sink):
    """Holds the executor to the order of calls that a sink is promised."""

    def __init__(self, ordered=False, on_call=lambda: None):
        self.ordered, self.on_call, self.state, self.sizes, self.data = ordered, on_call, "new", [], b""

    def open(self, size):
        assert self.state == "new"
        self.state, self.data = "open", bytearray(size)
        self.on_call()

    def write(self, offset, data):
        self.on_call()
        if self.state != "open" or (self.ordered and offset != sum(self.sizes)):
            self.state = "misused"
        self.data[offset : offset + len(data)] = data
        self.sizes.append(len(data))

    def close(self):
        self.on_call()
        self.state = "closed" if (self.state, sum(self.sizes)) == ("open", len(self.data)) else "misused"

    def abort(self):
        self.state = "aborted" if self.state in ("new", "open") else "misused"


def with_checksum(source):
    summed = Summed(source)
    return Chain([summed, Trailer(summed.running, lambda crc: crc.to_bytes(4, "little"))])


def write(sources, ordered=False, **options):
    sinks = [Kept(ordered) for _ in sources]
    verifier = run(map(CopyItem, sources, sinks), **options)
    assert {sink.state for sink in sinks} == {"closed"}
    assert not verifier.unchecked_files()
    return [sink.data for sink in sinks]


@settings(max_examples=40)
@given(
    numels=st.lists(st.sampled_from([1, 7, 64, 300, 1025, 5000]) | st.integers(0, 2000), min_size=9, max_size=20),
    old=st.sampled_from([1, 2, 8, 13, 40]),
    new=st.sampled_from([1, 3, 11, 40]),
    distant=st.booleans(),
    ordered=st.booleans(),
    window=st.sampled_from([1 << 10, 1 << 13, 1 << 16]),
    budget=st.sampled_from(["", "100kB", "12MiB"]),
    threads=st.sampled_from([None, 1, 7]),
    seed=st.integers(0, 1000),
)
def test_bytes_are_exact_and_any_flipped_bit_is_found(
    numels, old, new, distant, ordered, window, budget, threads, seed
):
    shards, chance = Shards([1, *numels], old, distant, seed), random.Random(seed)
    whole = np.concatenate(list(shards.truth.values()))
    backwards = [*shards.tensors][::-2]
    rows = len(whole) // 3

    def plans():
        yield [shards.export()], [whole.tobytes()]
        yield [Chain(cast(t, BF16).source for t in shards.tensors.values())], [(whole >> 16).astype("<u2").tobytes()]
        yield (
            [Chain(shards.tensors[n].source for n in backwards * 2), shards.export()],
            [
                b"".join(shards.truth[name].tobytes() for name in backwards * 2),
                whole.tobytes(),
            ],
        )
        yield (
            [with_checksum(each) for each in shards.reshard(new)],
            [row + zlib.crc32(row).to_bytes(4, "little") for row in shards.rows(new)],
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_MEMORY", budget)
        patch.setattr(stripes, "_FEW_STRIPES", 0)
        options = {"ordered": ordered, "window": window, "threads": threads, "lanes": chance.choice([1, 3])}
        for sources, expected in plans():
            assert write(sources, **options) == expected
        transposed = [Strided(shards.export(), 4, (3, rows), (1, 3)), shards.export()]
        assert write(transposed, window=1 << 16)[0] == whole[: 3 * rows].reshape(rows, 3).T.tobytes()
        shards.data[0][chance.randrange(len(HEADER), len(shards.data[0]))] ^= 1 << chance.randrange(8)
        with pytest.raises(DamagedError, match=r"rank 0.*altered"):
            write(chance.choice([*plans()])[0], **options)


@pytest.mark.parametrize("distant", [False, True])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_after_a_failure_at_any_call_nothing_is_open_or_at_work(monkeypatch, distant, ordered, error):
    monkeypatch.setattr(stripes, "_FEW_STRIPES", 0)
    for fatal in itertools.chain(range(8), range(8, 10**6, 13)):
        calls, late, over = itertools.count(), [], []

        def read(calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise error("planted")
            time.sleep(0.0002)

        def call(late=late, over=over, read=read):
            read()
            late += over

        shards = Shards([700] * 12, 9, distant, on_read=read if distant else call)
        sinks = [Kept(ordered, call) for _ in range(10)]
        try:
            run(map(CopyItem, map(with_checksum, shards.reshard(10)), sinks), window=1024, threads=6)
        except error as caught:
            over.append(str(caught))
        if not over:
            assert next(calls) <= fatal
            break
        time.sleep(0.003)
        assert (over, late) == (["planted"], [])
        assert {sink.state for sink in sinks} <= {"new", "closed", "aborted"}
    assert fatal > 40


@pytest.mark.parametrize("when", ["progress", "start"])
def test_ctrl_c_waits_for_the_threads_and_starts_no_more_reads(monkeypatch, when):
    reading, start = threading.Event(), threading.Thread.start

    def interrupt(*_):
        assert reading.wait(30)
        raise KeyboardInterrupt

    def started(thread):
        start(thread)
        if when == "start" and threading.current_thread() is threading.main_thread():
            interrupt()

    monkeypatch.setattr(threading.Thread, "start", started)
    shards, sink = Shards([1 << 21], 2, True, on_read=lambda: (reading.set(), time.sleep(0.1))), Kept()
    with pytest.raises(KeyboardInterrupt):
        run([CopyItem(shards.export(), sink)], window=1 << 13, progress=interrupt)
    reads = len(shards.reads)
    time.sleep(0.25)
    assert (sink.state, len(shards.reads)) == ("aborted", reads)
    assert sum(shards.reads) < len(sink.data) / 2


def test_ctrl_c_does_not_wait_for_a_silent_store_whose_late_reply_changes_nothing(monkeypatch):
    monkeypatch.setattr(Distant, "buffers_replies", True)
    asked, awake, replies = threading.Event(), threading.Event(), []

    def interrupt(*_):
        assert asked.wait(30)
        raise KeyboardInterrupt

    shards = Shards([1 << 12], 2, True, on_read=lambda: (asked.set(), replies.append(awake.wait(30))))
    out = bytearray(4 << 12)
    with pytest.raises(KeyboardInterrupt):
        run([CopyItem(shards.export(), MemorySink(memoryview(out)))], window=1024, progress=interrupt)
    assert not replies
    awake.set()
    for thread in threading.enumerate():
        if thread.name == "shardwright-request":
            thread.join(30)
            assert not thread.is_alive()
    assert replies
    assert not any(out)


@pytest.mark.parametrize("allowed", [0, 1, 3])
def test_a_limit_on_threads_only_slows_it(monkeypatch, allowed):
    monkeypatch.setattr(stripes, "_FEW_STRIPES", 0)
    starts, start = itertools.count(), threading.Thread.start

    def limited(thread):
        if next(starts) >= allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    shards = Shards([700] * 12, 9, True)
    assert write(shards.reshard(10), window=1024) == shards.rows(10)


def test_many_large_requests_are_in_flight(monkeypatch):
    monkeypatch.setattr(executor, "_cores", lambda: 1)
    flying, enough = itertools.count(1), threading.Event()

    def wait():
        if next(flying) >= 16:
            enough.set()
        assert enough.wait(30)

    shards = Shards([4 * WINDOW], 2, True, on_read=wait)
    run([CopyItem(shards.export(), Sink()) for _ in range(2)])
    assert min(shards.reads) == WINDOW


@pytest.mark.parametrize("distant", [False, True])
def test_thin_stripes_are_read_together(distant):
    shards = Shards([64 * 50] * 300, 64, distant)
    assert write([shards.export()]) == [b"".join(each.tobytes() for each in shards.truth.values())]
    assert len(shards.reads) <= 64 * 4
    shards.reads.clear()
    assert write(shards.reshard(60), window=1 << 16, threads=1) == shards.rows(60)
    assert len(shards.reads) <= 64 * 6


def test_tiny_reads_from_many_files_get_threads_again_once_they_wait_for_a_disk(monkeypatch):
    monkeypatch.setattr(executor, "_cores", lambda: 1)
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", "64MiB")
    readers, several = set(), threading.Event()

    def wait_once_under_way():
        if len(shards.reads) > 5 * 64:
            readers.add(threading.get_ident())
            if len(readers) > 1:
                several.set()
            assert several.wait(30)

    shards = Shards([64 * 16] * 300, 64, False, on_read=wait_once_under_way)
    assert write([shards.export()], window=1 << 15) == [b"".join(each.tobytes() for each in shards.truth.values())]
    assert several.is_set()


def test_a_few_thin_stripes_and_samples_of_them_are_moved_without_numpy(monkeypatch):
    norms, wide = Shards([1024] * 43, 2, False), Shards([1024] * 43, 8, False)
    expected = [*norms.rows(8), b"".join(each[:16].tobytes() for each in wide.truth.values())]
    monkeypatch.setitem(sys.modules, "numpy", None)
    samples = Chain(Slice(tensor.source, 0, 64) for tensor in wide.tensors.values())
    assert write([*norms.reshard(8), samples], window=1 << 16, threads=1) == expected


def test_tiny_stripes_in_a_distant_buffer_of_their_own_are_fetched_once():
    norms, matrices = Shards([256] * 20, 8, True), Shards([1 << 14] * 20, 8, True)
    layers = [(each, name) for name in norms.tensors for each in (norms, matrices)]
    found = write([Chain(each.tensors[name].source for each, name in layers)], window=1 << 16, threads=1)
    assert found == [b"".join(each.truth[name].tobytes() for each, name in layers)]
    assert len(norms.reads) == 8
