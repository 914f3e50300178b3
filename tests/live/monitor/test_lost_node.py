"""A script that a lost peer has ended, while its exit waits for a background save."""

import os
import signal
import time

import torch.distributed as dist

from tests.live.recipe import Recipe
from tests.live.runs import build
from tests.live.saving import check_manifest


def saving_on_two_machines(before_sync):
    """Neither rank can see the other's process."""
    import shardwright
    from shardwright.monitor import client
    from shardwright.storage import disk

    client.this_machine = lambda: "another"
    run, sync = build(Recipe("engine", 2)), disk.sync
    shardwright.attach(run.engine, background=True, hang_report=2)
    if run.rank == 1:
        disk.sync = lambda descriptor: before_sync() or sync(descriptor)
    run.save()


def test_the_survivors_do_not_wait_out_the_timeout(jobs):
    def script():
        saving_on_two_machines(lambda: os.kill(os.getpid(), signal.SIGKILL))
        dist.barrier() if dist.get_rank() == 0 else time.sleep(60)

    survivor = jobs.attempt(script, 2, timeout=60)[0]
    assert (survivor.status, survivor.stopped) == (1, False)
    assert "RuntimeError" in survivor.error
    assert "rank 1 ended while saving" in survivor.stderr


def test_a_rank_that_is_only_slow_still_finishes_the_save(jobs):
    def script():
        delays = [5]
        saving_on_two_machines(lambda: time.sleep(delays.pop() if delays else 0))
        raise RuntimeError("NCCL operation timed out")

    assert [outcome.status for outcome in jobs.attempt(script, 2)] == [1, 1]
    check_manifest(jobs.folder / "run/global_step0")
