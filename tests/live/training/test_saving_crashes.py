"""Whatever stops a save, the next start resumes from the old one or the new one, whole."""

import contextlib
import gc
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, scratch, visible
from tests.live.saving_faults import Failing, PowerCuts, intercepted, likeness, restore
from tests.live.training.test_saving import in_turn, start_afresh


class SameName:
    """An Accelerate run with a whole save of step 1, about to save step 2 over it."""

    def __init__(self, stage=1, **options):
        import shardwright

        self.run = run = build(Recipe("accelerate", stage, steps=1))
        self.attachment = shardwright.attach(run.target, **options)
        run.record_start = lambda: None
        run.train()
        self.truths = {1: run.truth()}
        self.save()
        self.advance()
        self.truths[2] = run.truth()

    def advance(self):
        self.run.recipe = self.run.recipe.but(steps=2)
        self.run.train()

    def save(self):
        self.run.target.save_state("run/state")
        self.attachment.wait()

    def load(self):
        """The step that a resume finds, with the scheduler's file from the same save as the shards."""
        self.run.engine.global_steps = self.run.scheduler.scheduler.last_epoch = 0
        self.run.target.load_state("run/state")
        step = self.run.step
        assert self.run.truth().differences(self.truths[step]) == []
        assert self.run.scheduler.scheduler.last_epoch == step * self.run.world_size
        return step


@pytest.mark.parametrize(("background", "lasting"), [(False, True), (True, False)])
def test_failing_any_file_operation_is_raised_on_all_ranks_and_loses_nothing(jobs, background, lasting):
    def fail_each():
        import torch.distributed as dist

        from shardwright import ShardwrightError

        job, outcomes, resumes = SameName(background=background), [], {}
        if dist.get_rank() == 0:
            shutil.copytree("run", "old")
        dist.barrier()
        for victim in range(2):
            for number in range(1000):
                if dist.get_rank() == 0:
                    shutil.rmtree("run")
                    shutil.copytree("old", "run")
                dist.barrier()
                failing, error = Failing(number if dist.get_rank() == victim else 10**6, lasting=lasting), None
                with intercepted(failing):
                    try:
                        job.save()
                    except ShardwrightError as raised:
                        error = str(raised)
                dist.barrier()
                seen = [None, None]
                dist.all_gather_object(seen, (failing.reached, likeness("run")))
                if seen[0][1] not in resumes:  # many failures leave the same files
                    resumes[seen[0][1]] = job.load()
                    job.advance()
                    dist.barrier()
                outcomes.append((error, resumes[seen[0][1]]))
                if not seen[victim][0]:
                    break
        return outcomes

    first, second = jobs.run(fail_each, 2, timeout=400)
    assert first == second
    assert len(first) > 30
    assert all(step == 2 for error, step in first if error is None)
    assert all("Input/output error" in error for error, _ in first if error)
    assert {step for error, step in first if error} == {1, 2}


@pytest.mark.parametrize(("nodes", "exchange"), [(["top/a"], False), (["top/a", "top/b"], True)])
def test_a_power_cut_during_a_save_under_the_same_name(jobs, nodes, exchange):
    def cut_and_resume(base):
        import torch.distributed as dist

        job, node = SameName(), Path.cwd().name
        cuts = PowerCuts(base / "top", base / "notes", exchange=exchange)
        if dist.get_rank() == 0:
            cuts.sync_everything()
        dist.barrier()
        with intercepted(cuts):
            job.save()
        dist.barrier()
        steps = []
        for index, image in enumerate([*cuts.images(), cuts.image(names=False, data=False)]):
            if dist.get_rank() == 0:
                restore(image, base / f"image{index}")
            dist.barrier()
            os.chdir(base / f"image{index}" / node)
            steps.append(job.load())
        return steps

    *during, after = jobs.run(cut_and_resume, 2, jobs.folder, nodes=nodes, timeout=400)[0]
    assert set(during) == {1, 2}
    assert after == 2


@pytest.mark.parametrize("framework", ["engine", "trainer", "accelerate", "lightning"])
def test_a_power_cut_while_the_only_older_checkpoint_is_rotated_away(jobs, framework):
    recipe = Recipe(framework, 2, steps=2, save_at=(1, 2), keep=1, automatic_names=framework == "accelerate")

    def cut_and_resume(base):
        cuts = PowerCuts(base / "top", base / "notes")
        with contextlib.ExitStack() as stack:

            def arm(run):
                if run.step == 2:
                    cuts.sync_everything()
                    stack.enter_context(intercepted(cuts))

            saved = train(recipe, before=attached(), on_step=arm).saved
        start_afresh()
        steps = []
        for index, image in enumerate([*cuts.images(), cuts.image(names=False, data=False)]):
            restore(image, base / f"image{index}")
            os.chdir(base / f"image{index}")
            start = in_turn((recipe.but(resume=True, save_at=(), steps=3), attached()))[0].start
            steps += [step for step, truth in saved.items() if not start.differences(truth)] or [None]
        return steps

    *during, after = jobs.run(cut_and_resume, 1, jobs.folder, nodes=["top"], timeout=400)[0]
    assert set(during) == {1, 2}
    assert after == 2


def test_a_manifest_that_cannot_be_read_back_costs_neither_save(jobs):
    def run():
        import shardwright
        from shardwright.checkpoint import manifest

        def unreadable(folder):
            raise shardwright.DamagedError("cannot be read: Stale file handle", file=folder)

        run = build(Recipe("engine", 1))
        shardwright.attach(run.engine)
        run.save()
        run.train_step()
        read, manifest.read = manifest.read, unreadable
        with pytest.raises(shardwright.DamagedError, match="manifest cannot be read"):
            run.save()
        assert Path("run/latest").read_text() == "global_step0"
        manifest.read = read
        run.load("run")
        return run.step

    assert jobs.run(run, 1) == [1]


def test_sigkill_at_random_moments(jobs):
    recipe = Recipe("engine", 2, steps=10**6)

    def save_for_ever(background):
        import shardwright

        run = build(recipe)
        shardwright.attach(run.engine, background=background, after_save=lambda path: print("durable", flush=True))
        if Path("run").exists():
            run.load("run")
            assert run.truth().differences(truths(run.step)) == []
        print(f"started at {run.step}.", flush=True)
        while True:
            run.train_step()
            truths(run.step, run.truth())
            run.engine.save_checkpoint("run", tag="same" if run.step % 3 else None)

    def truths(step, truth=None):
        import torch

        file = f"truth-{step}-{os.environ['RANK']}"
        return torch.load(file, weights_only=False) if truth is None else torch.save(truth, file)

    chance, starts = random.Random(5), []
    for turn in range(4):
        job = jobs.start(save_for_ever, 2, turn % 2 == 0)
        job.wait_for_output(0, "durable")
        time.sleep(chance.uniform(0, 0.2))
        job.signal(chance.randrange(2), signal.SIGKILL)
        output = job.stop()[0].stdout
        starts.append((int(output.split("started at ")[1].split(".")[0]), output.count("durable")))
    for (start, durable), (following, _) in zip(starts, starts[1:], strict=False):  # noqa: RUF007
        assert start + durable <= following <= start + durable + 1


def test_a_full_disk_fails_on_all_ranks_and_keeps_the_old_save(jobs):
    small = jobs.folder / "small"
    small.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", str(small)]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small disk needs root")

    def fill_and_save():
        import torch.distributed as dist

        from shardwright import ShardwrightError

        job, errors = SameName(3, background=True), []  # at stage 3 a collective follows the writes
        for room in (0, 8_000, 30_000):
            if dist.get_rank() == 0:
                Path("filler").unlink(missing_ok=True)
                Path("filler").write_bytes(bytes(shutil.disk_usage(".").free - room))
            dist.barrier()
            with pytest.raises(ShardwrightError) as raised:
                job.save()
            errors.append(str(raised.value))
            dist.barrier()
            assert scratch(".") == []
        assert job.load() == 1
        job.advance()
        Path("filler").unlink(missing_ok=True)
        job.save()
        assert job.load() == 2
        return errors

    try:
        first, second = jobs.run(fill_and_save, 2, nodes=["small"])
    finally:
        subprocess.run(["umount", "--lazy", str(small)], check=True)
    assert first == second
    assert "No space left on device" in first[-1]


def test_fifty_saves_and_rotations_leak_nothing(jobs):
    def cycle():
        import torch
        import torch.distributed as dist

        import shardwright

        run = build(Recipe("accelerate", 2, steps=1, keep=2, automatic_names=True))
        shardwright.attach(run.target, background=True)
        run.train()
        process, store, counts = psutil.Process(), dist.distributed_c10d._get_default_store(), []
        for number in range(55):
            run.target.save_state(client_state={"ballast": torch.ones(1 << 18)})  # a leaked copy would show
            if number in (4, 54):
                shardwright.wait()
                dist.barrier()
                for thread in threading.enumerate():
                    if thread.name in ("shardwright-save", "shardwright-transfer"):
                        thread.join(10)
                gc.collect()
                counts.append(
                    (threading.active_count(), process.num_fds(), store.num_keys(), process.memory_info().rss)
                )
                dist.barrier()
        return counts

    for (threads, descriptors, keys, memory), later in jobs.run(cycle, 2, timeout=300):
        assert later[:2] == (threads, descriptors)
        assert later[2] <= keys + 4  # the watchdog's come and go
        assert later[3] - memory < 16 << 20
    assert visible(jobs.folder / "run/checkpoints") == ["checkpoint_53", "checkpoint_54"]
    assert scratch(jobs.folder) == []
