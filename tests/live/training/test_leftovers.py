"""After a kill, a script that picks its checkpoint from a listing finds only whole ones."""

import glob
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.live.rank import as_main
from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, check_manifest, hold_writes, scratch

#: It lists before it builds anything, and takes the step from the name.
SCRIPT = """
import os, re, sys
from tests.live.recipe import Recipe
from tests.live.runs import train

folders = sorted((entry.path for entry in os.scandir("run") if entry.is_dir()), key=os.path.getctime)
step = int(re.fullmatch(r"run/[a-z_-]+(\\d)", folders[-1])[1]) if folders else 0
resume = folders and (sys.argv[1] == "engine" or folders[-1])
result = train(Recipe(sys.argv[1], steps=3, save_at=(1, 2), resume=resume or None))
assert min(result.losses) == step + 1
print("resumed at", step)
"""


def kill_in_save(jobs, framework, step):
    def killed():
        import shardwright

        def on_step(run):
            if run.step == step:
                shardwright.wait()
                hold_writes()
            if run.step == step + 1:
                os.kill(os.getpid(), signal.SIGKILL)

        train(Recipe(framework, steps=3, save_at=(1, 2)), before=attached(background=True), on_step=on_step)

    assert jobs.attempt(killed, 1)[0].status == -signal.SIGKILL
    assert scratch(jobs.folder)


@pytest.mark.parametrize(("framework", "step"), [("accelerate", 2), ("engine", 1), ("trainer", 2)])
def test_the_newest_folder_in_a_listing_is_a_whole_save(jobs, framework, step):
    kill_in_save(jobs, framework, step)
    (jobs.folder / "train.py").write_text(SCRIPT)
    (outcome,) = jobs.attempt(as_main, 1, "-m", "shardwright.run", "--background", "train.py", framework)
    assert outcome.status == 0, outcome.describe()
    assert f"resumed at {step - 1}" in outcome.stdout
    assert scratch(jobs.folder) == []


def test_every_listing_agrees_until_a_save_has_swept_up(jobs):
    def again():
        import shardwright

        def by_hand(top):
            for folder, _, names in os.walk(top, topdown=False):
                for name in names:
                    os.remove(Path(folder, name))
                os.rmdir(folder)

        for copy in ("one", "two"):
            shutil.copytree("run", copy)
        run, real = build(Recipe()), (os.listdir, os.scandir, os.rmdir)
        shardwright.attach(run.engine)
        Path("run/.mine").touch()
        whole = sorted(name for name in real[0]("run") if "shardwright" not in name)
        assert sorted(os.listdir("run")) == whole
        assert sorted(path.name for path in Path("run").iterdir()) == whole
        assert next(os.walk("run"))[1] == next(os.fwalk("run"))[1] == ["global_step1"]
        assert glob.glob("run/.*") == ["run/.mine"]
        with pytest.raises(OSError, match="not empty"):
            os.rmdir("run")
        shutil.rmtree("one")
        by_hand("two")
        assert sorted(os.listdir()) == ["run"]
        assert len(real[0]("run")) > len(whole)
        run.engine.save_checkpoint("run", "next")
        assert list(map(id, (os.listdir, os.scandir, os.rmdir))) == list(map(id, real))

    kill_in_save(jobs, "engine", 2)
    jobs.run(again, 1)
    check_manifest(jobs.folder / "run/next")
    assert scratch(jobs.folder) == []


def test_a_folder_that_only_looks_empty_keeps_the_save_of_a_live_job(jobs):
    def run():
        import torch.distributed as dist

        import shardwright
        from shardwright.runs import commit, owners

        staging = Path("other", commit.staging_name("0" * 32))
        shardwright.attach(build(Recipe()).engine)
        if dist.get_rank() == 0:
            staging.mkdir(parents=True)
            owners.claim(staging)
        dist.barrier()
        if dist.get_rank() == 1:
            assert os.listdir("other") == []
            with pytest.raises(OSError, match="not empty"):
                os.rmdir("other")
        dist.barrier()
        return staging.is_dir()

    assert jobs.run(run, 2) == [True, True]
