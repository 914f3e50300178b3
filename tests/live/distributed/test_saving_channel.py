"""How ranks agree through the store."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardwright
from shardwright.distributed.channel import Channel, attempt


def test_values_errors_and_lateness_reach_every_rank_alike(jobs):
    def run():
        import torch.distributed as dist

        from shardwright import DamagedError, ShardwrightError
        from shardwright.distributed import job

        os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]  # each node's torchrun counts by itself
        this, store = job.current(), dist.distributed_c10d._get_default_store()
        channel = this.channel("test")
        dist.barrier()
        keys = store.num_keys()
        dist.barrier()
        large = channel.gather(bytes([this.rank]) * (9 << 20 if this.rank == 1 else 1), "testing")
        assert large == [b"\0", b"\1" * (9 << 20), b"\2"]
        told = channel.tell(bytes([this.rank]) * (5 << 20), "testing", listens=this.rank < 2)
        assert told == (b"\0" * (5 << 20) if this.rank < 2 else None)
        with pytest.raises(ShardwrightError, match="pickle"):
            channel.tell(lambda: None, "testing", listens=False)

        def fail():
            if this.rank:
                raise DamagedError("is cut", file=f"shard{this.rank}")

        with pytest.raises(DamagedError) as damaged:
            channel.together(lambda: channel.together(fail, "reading"), "loading")
        with channel.hurried():
            assert channel.gather(bytes([this.rank]) * (5 << 20), "testing") == [
                bytes([n]) * (5 << 20) for n in range(3)
            ]
            with pytest.raises(DamagedError):
                channel.together(fail, "reading")
            assert channel.gather(this.rank, "testing") == [0, 1, 2]
        dist.barrier()
        channel.tidy()
        for _ in range(2):
            assert this.disks(Path("out"), channel).groups == ((0, 2), (1,))
        assert this.disks(Path("../shared"), channel).shared
        dist.barrier()
        assert store.num_keys() == keys
        dist.barrier()

        channel.timeout = 0.2
        if this.rank == 2:
            dist.barrier()
        with pytest.raises(ShardwrightError) as late:
            channel.gather(0, "testing")
        if this.rank != 2:
            dist.barrier()
        dist.barrier()
        return damaged.value.summary, late.value.summary

    summaries = jobs.run(run, 3, nodes=["a", "b", "a"])
    assert summaries[0] == summaries[1] == summaries[2]
    assert summaries[0][0] == "shard1: is cut (on rank 1, while reading; rank 2 failed too)"
    assert "2 did not answer within 0.2 s while testing" in summaries[0][1]
    assert list((jobs.folder / "a/out").iterdir()) == []


class Counting:
    """One rank's connection to a store."""

    def __init__(self, store):
        self.store, self.changes = store, 0

    def __getattr__(self, name):
        self.changes += name != "check"  # how often a rank looks depends on the time that it waits
        return getattr(self.store, name)


@pytest.fixture
def store():
    return pytest.importorskip("torch.distributed").HashStore()


def test_a_round_costs_each_rank_the_same_at_any_size(store):
    def costs(size):
        links = [Counting(store) for _ in range(size)]
        with ThreadPoolExecutor(size) as pool:
            sums = pool.map(lambda r: Channel(links[r], r, size, 60).decide(lambda: r, sum, "adding"), range(size))
        assert set(sums) == {sum(range(size))}
        return max(link.changes for link in links)

    assert costs(200) <= costs(2) + 2 < 25  # the last to come and the last to go each set one key more
    assert store.num_keys() == 0


def test_a_rank_that_failed_alone_says_why_while_it_waits(store, monkeypatch):
    said = []
    monkeypatch.setattr("shardwright.distributed.channel._OWN_UP_AFTER", 0.01)
    monkeypatch.setattr(logging.getLogger("shardwright"), "error", lambda text, *args, **_: said.append(text % args))
    with pytest.raises(shardwright.ShardwrightError, match="rank 0 did not answer"):
        Channel(store, 1, 2, 0.02).together(lambda: 1 / 0, "saving")
    assert said == ["Rank 1 failed while saving, and waits to tell the others: division by zero"]


def test_a_death_is_not_blamed_on_a_rank_that_is_only_behind(store):
    for rank in (1, 0):
        with pytest.raises(shardwright.ShardwrightError) as lost:
            Channel(store, rank, 3, 60, gone={2}).gather(0, "loading")
        assert lost.value.summary == "rank 2 ended while loading"


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_restarted_job_shares_nothing_with_earlier_starts_in_its_store(store, order):
    def start():
        with ThreadPoolExecutor(3) as pool:
            names = []
            for rank in order:
                names.append(pool.submit(attempt, store, rank, 3, 60))
                time.sleep(0.02)
        (name,) = {each.result() for each in names}
        return name

    first, second = start(), start()
    with pytest.raises(shardwright.ShardwrightError, match="ranks 1-2 did not join"):
        attempt(store, 0, 3, 0.01)  # a start that dies with one seat taken
    assert len({first, second, start()}) == 3


def test_a_commit_sends_the_checksums_to_one_rank_on_each_disk():
    from benchmarks.support.many_commits import SAVE, commit

    checksums = 8 * SAVE / (8 << 20)
    assert checksums < commit(16, 16).bytes / 2 < 1.1 * checksums  # to the store, and from it to rank 0
    assert 6 * checksums < commit(16, 4).bytes < 1.1 * 7 * checksums
