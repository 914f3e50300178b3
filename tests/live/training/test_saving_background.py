"""What can go wrong when a save returns before its files are written."""

import errno
import inspect
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

import shardwright
from tests.live.monitor.test_logs import eventually
from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, check_manifest, hold_writes, peek, scratch, visible


def test_training_goes_on_and_changes_nothing_in_a_save_that_is_not_yet_visible(jobs):
    def save_then_train():
        import torch
        import torch.distributed as dist

        run, told = build(Recipe("engine", 2, "bf16")), []
        attachment = shardwright.attach(run.engine, background=True, after_save=told.append)
        run.train_step()
        truth, notes, release = run.truth(), {"seen": [1]}, hold_writes()
        run.engine.save_checkpoint("run", client_state=notes)
        notes["seen"].append(2)
        run.engine.config["changed"] = True
        run.train_step()
        run.train_step()
        assert (peek(visible, "run"), told) == ([], [])
        dist.barrier()
        release.set()
        run.engine.save_checkpoint("run", save_latest=False)  # waits for the first
        assert Path("run/latest").read_text() == "global_step1"
        run.load("run")  # waits for the second
        assert told == [Path("run", f"global_step{step}").absolute() for step in (1, 3)]
        assert run.truth().differences(truth) == []
        assert run.client_state["seen"] == [1]
        saved = torch.load("run/global_step1/mp_rank_00_model_states.pt", weights_only=False, mmap=True)
        assert "changed" not in saved["ds_config"]
        tied = [saved["module"][name].untyped_storage().data_ptr() for name in ("embed.weight", "head.weight")]
        assert tied[0] == tied[1]
        attachment.wait()

    jobs.run(save_then_train, 2)


def test_a_script_that_deletes_its_older_save_and_exits_loses_neither_too_soon(jobs):
    def rotate_by_hand():
        import torch.distributed as dist

        run = build(Recipe("engine", 1))
        shardwright.attach(run.engine, background=True)
        run.engine.save_checkpoint("run", "old")
        shardwright.wait()
        release = hold_writes()
        run.engine.save_checkpoint("run", "new")
        threading.Timer(0.3, release.set).start()
        if run.rank == 0:
            shutil.rmtree("run/old", ignore_errors=True)
            assert Path("run/latest").read_text() == "new"
        shardwright.wait()
        release.clear()
        run.engine.save_checkpoint("run", "last")
        dist.destroy_process_group()
        timer = threading.Timer(0.3, release.set)
        timer.daemon = True
        timer.start()

    jobs.run(rotate_by_hand, 2)
    assert (jobs.folder / "run/latest").read_text() == "last"
    check_manifest(jobs.folder / "run/last")


@pytest.mark.parametrize("exchange", [True, False])
def test_the_scripts_own_files_stay_and_its_copies_and_moves_wait(jobs, exchange):
    def run():
        from shardwright.storage import disk

        def busy(path, remove=disk.remove):
            if path.is_dir() and any(path.rglob("*_7_*")):
                raise OSError(errno.EBUSY, "someone has the old shard open")
            remove(path)

        if not exchange:  # as on NFS
            disk.exchange, disk.remove = lambda *_: False, busy
        run = build(Recipe("engine", 1))
        shardwright.attach(run.engine, background=True)
        release, own = hold_writes(), {"run/tag/before.json", "run/tag/hf/config.json", "run/tag/after.json"}
        Path("run/tag/hf").mkdir(parents=True)
        for name in ("before.json", "hf/config.json", "zero_pp_rank_7_mp_rank_00_optim_states.pt"):
            Path("run/tag", name).touch()
        for then in (
            lambda: shutil.copytree("run", "copy"),
            lambda: shutil.make_archive("archive", "tar", "run/tag"),
            lambda: os.rename("run", "moved"),
        ):
            release.clear()
            run.train_step()
            run.engine.save_checkpoint("run", "tag")
            peek(Path("run/tag/after.json").touch)
            assert peek(all, map(os.path.exists, own))
            threading.Timer(0.05, release.set).start()
            then()
        shutil.unpack_archive("archive.tar", "unpacked/tag")

    jobs.run(run, 1)
    for step, name in enumerate(("copy", "unpacked", "moved"), 1):
        for own in ("before.json", "hf/config.json", "after.json"):
            (jobs.folder / name / "tag" / own).unlink()
        assert check_manifest(jobs.folder / name / "tag")["step"] == step


def test_a_failure_that_nobody_waits_for_fails_every_process(jobs):
    def fail_on_one_rank():
        from shardwright.storage import disk

        run = build(Recipe("engine", 2))
        shardwright.attach(run.engine, background=True)
        if run.rank == 1:
            disk.sync = lambda descriptor: os.fsync(-1 % 2**20)
        run.save()

    for outcome in jobs.attempt(fail_on_one_rank, 2):
        assert outcome.status == 1
        assert "zero_pp_rank_1_mp_rank_00_optim_states.pt: cannot be written" in outcome.stderr
    assert list((jobs.folder / "run").iterdir()) == []


def test_nobody_waits_out_the_timeout_for_a_rank_that_was_killed_while_writing(jobs):
    def run():
        from shardwright.storage import disk

        run = build(Recipe("engine", 2))
        shardwright.attach(run.engine, background=True, hang_report=1)
        if run.rank == 1:
            disk.sync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        run.save()

    survivor = jobs.attempt(run, 2, timeout=60)[0]
    assert survivor.status == 1
    assert "rank 1 ended while saving" in survivor.stderr


def test_short_memory_means_a_direct_save_and_a_warning(jobs):
    def save():
        import psutil

        run = build(Recipe("engine", 3))
        shardwright.attach(run.engine, background=True)
        if run.rank == 1:
            memory = psutil.virtual_memory()._replace(available=100)
            psutil.virtual_memory = lambda: memory
        run.save()
        shardwright.wait()
        check_manifest("run/global_step0")

    first, second = jobs.attempt(save, 2, nodes=[".", "."])
    assert (first.status, second.status) == (0, 0), first.describe()
    assert "too short for a background save on rank 1: writing directly" in first.stderr


def test_trainer_writes_once_rotates_by_save_and_loads_a_best_model_that_is_also_the_last(jobs):
    recipe = Recipe("trainer", 3, model="gpt2", steps=4, save_at=(1, 2, 3, 4), keep=2)

    def run():
        from deepspeed import DeepSpeedEngine
        from transformers import TrainerCallback

        writes, write = [], DeepSpeedEngine._save_zero_checkpoint
        DeepSpeedEngine._save_zero_checkpoint = lambda *args: writes.append(args[2]) or write(*args)
        run = build(recipe)

        class Meddler(TrainerCallback):
            def on_save(self, args, state, control, **_):
                Path(f"run/checkpoint-{state.global_step}/note").touch()  # callbacks write here at once
                if state.global_step == 3:
                    shardwright.wait()
                    Path("run/checkpoint-2/late").touch()
                    Path("run/checkpoint-2.resharded").mkdir(exist_ok=True)
                if state.global_step == 4:
                    args.load_best_model_at_end, state.best_model_checkpoint = True, "run/checkpoint-4"

            def on_train_end(self, *_, **__):
                assert Path("run/checkpoint-4/latest").exists()

        run.target.add_callback(Meddler())
        shardwright.attach(run.target, background=True)
        run.train()
        assert run.truth().differences(run.saved[4]) == []
        return writes

    job = jobs.start(run, 2)
    assert job.results()[0] == [f"global_step{step}" for step in (1, 2, 3, 4)]
    assert "Saving the full checkpoint instead" not in job.output(0)
    assert visible(jobs.folder / "run") == ["checkpoint-2.resharded", "checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_no_framework_rotates_away_the_last_durable_save(jobs, framework):
    recipe = Recipe(framework, 1, steps=3, save_at=(1, 2), keep=1, automatic_names=framework == "accelerate")

    def run():
        releases = []

        def on_step(run):
            if run.step == 2:
                shardwright.wait()
                releases.append(hold_writes())
            if run.step == 3:  # the framework has saved step 2 and asked for step 1 to go
                assert peek(Path(recipe.checkpoint(1), "latest").exists)
                assert not peek(Path(recipe.checkpoint(2), "latest").exists)
                releases[0].set()

        train(recipe, before=attached(background=True), on_step=on_step)

    jobs.run(run, 1)
    assert visible((jobs.folder / recipe.checkpoint(2)).parent) == [Path(recipe.checkpoint(2)).name]
    assert scratch(jobs.folder) == []


def test_lightnings_link_moves_only_to_a_durable_save(jobs):
    def run():
        run, releases = build(Recipe("lightning", 2, steps=3, save_at=(1, 2))), []
        run.target.checkpoint_callback.save_last = "link"

        def on_step(run):
            if run.step == 2:
                shardwright.wait()
                releases.append(hold_writes())
            if run.step == 3:
                assert peek(os.readlink, "run/last.ckpt") == "step=1.ckpt"
                releases[0].set()

        run.on_step = on_step
        shardwright.attach(run.target, background=True)
        run.train()
        return os.readlink("run/last.ckpt")

    assert jobs.run(run, 1) == ["step=2.ckpt"]


def test_lightning_does_not_take_the_name_of_a_pending_save_again(jobs):
    def run():
        run, release = build(Recipe("lightning", 1, steps=2, save_at=(1, 2), keep=2)), hold_writes()
        run.target.checkpoint_callback.filename = "model"
        run.on_step = lambda run: run.step == 2 and threading.Timer(0.1, release.set).start()
        shardwright.attach(run.target, background=True)
        run.train()

    jobs.run(run, 1)
    assert visible(jobs.folder / "run") == ["model-v1.ckpt", "model.ckpt"]


def test_a_hub_push_and_a_subclass_find_the_checkpoint_whole(jobs):
    def run(background):
        from transformers import Trainer

        from tests.live.runs.trainer import FrameworkRun

        seen = []

        class Uploading(Trainer):
            def _push_from_checkpoint(self, folder):
                seen.append(("push", Path(folder, "latest").exists()))

            def _save_checkpoint(self, model, trial):
                self.args.push_to_hub = background
                super()._save_checkpoint(model, trial)
                seen.append(("subclass", Path("run/checkpoint-1/latest").exists()))

        FrameworkRun.trainer_class = Uploading
        run = FrameworkRun(Recipe("trainer", 2, model="gpt2", steps=1, save_at=(1,)))
        shardwright.attach(run.target, background=background)
        run.train()
        return seen

    assert jobs.run(run, 1, True) == [[("push", True), ("subclass", True)]]
    shutil.rmtree(jobs.folder / "run")
    assert jobs.run(run, 1, False) == [[("subclass", True)]]


def test_trainer_keeps_an_earlier_checkpoint_of_the_same_name_until_the_new_one_is_whole(jobs):
    recipe = Recipe("trainer", 2, model="gpt2", steps=2, save_at=(1,))
    jobs.run(train, 1, recipe, before=attached())
    folder = jobs.folder / "run/checkpoint-1"
    old = check_manifest(folder / "global_step1")

    def again():
        release = hold_writes()

        def on_step(run):
            if run.step == 2:
                assert peek(check_manifest, folder / "global_step1") == old
                release.set()

        train(recipe.but(seed=7), before=attached(background=True), on_step=on_step)

    jobs.run(again, 1)
    new = check_manifest(folder / "global_step1")
    assert new["beside"].keys() == old["beside"].keys()
    assert new["beside"]["model.safetensors"] != old["beside"]["model.safetensors"]


def test_save_16bit_model_has_its_file_on_return_and_signatures_stay(jobs):
    """Trainer reads the signature, and without that argument would save all of a PEFT model's frozen weights."""

    def run():
        run = build(Recipe("engine", 2, "bf16"))
        shardwright.attach(run.engine, background=True)
        run.save()
        run.engine.save_16bit_model("model")
        assert "exclude_frozen_parameters" in inspect.signature(run.engine.save_checkpoint).parameters
        return os.listdir("model")

    assert jobs.run(run, 1) == [["pytorch_model.bin"]]


@pytest.mark.parametrize("framework", ["trainer", pytest.param("accelerate", marks=pytest.mark.slow)])
def test_rotation_leaves_the_save_that_another_job_is_writing(jobs, framework):
    recipe = Recipe(framework, steps=1, save_at=(1,), keep=1, automatic_names=framework == "accelerate")

    def stalled(target):
        from shardwright.training.saving.committing import StagedSave

        shardwright.attach(target, background=True)
        prepare = StagedSave._prepare

        def late(*args):
            Path("stalled").touch()
            eventually(Path("go").exists)
            prepare(*args)

        StagedSave._prepare = late

    first = jobs.start(train, 1, recipe, before=stalled)
    eventually((jobs.folder / "stalled").exists)
    jobs.run(train, 1, recipe.but(steps=2, save_at=(2,)), before=attached())
    (jobs.folder / "go").touch()
    first.results()
    assert shardwright.verify(jobs.folder / recipe.checkpoint(1)).ok
    assert scratch(jobs.folder) == []
