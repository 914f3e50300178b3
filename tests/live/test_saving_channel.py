"""How ranks agree through the store."""

from pathlib import Path

import pytest


def test_values_errors_and_lateness_reach_every_rank_alike(jobs):
    def run():
        import torch.distributed as dist

        from shardwright import DamagedError, ShardwrightError
        from shardwright.training import job

        this, store = job.current(), dist.distributed_c10d._get_default_store()
        channel, keys = this.channel("test"), store.num_keys()
        dist.barrier()
        large = channel.gather(bytes([this.rank]) * (9 << 20 if this.rank == 1 else 1), "testing")
        assert large == [b"\0", b"\1" * (9 << 20), b"\2"]

        def fail():
            if this.rank:
                raise DamagedError("is cut", file=f"shard{this.rank}")

        with pytest.raises(DamagedError) as damaged:
            channel.together(lambda: channel.together(fail, "reading"), "loading")
        assert this.disks(Path("out"), channel).groups == ((0, 2), (1,))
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
