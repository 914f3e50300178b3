"""Preemption: a signal on one rank becomes a save and a clean exit on all."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, check_manifest, visible
from tests.live.training.test_saving import in_turn


@pytest.mark.parametrize(
    ("framework", "number", "saved"),
    [
        ("engine", signal.SIGUSR1, ["global_step1", "global_step3"]),
        ("trainer", signal.SIGTERM, ["checkpoint-1", "checkpoint-3"]),
        ("accelerate", signal.SIGUSR1, ["step_1", "step_3"]),
        ("lightning", signal.SIGTERM, ["last.ckpt", "step=1.ckpt"]),
    ],
)
def test_one_ranks_signal_saves_and_stops_all_at_that_step(jobs, framework, number, saved):
    features = ("dropout",) if framework in ("trainer", "accelerate") else ()
    recipe = Recipe(framework, 2, features=features, micro_batch=3, steps=5, save_at=(1,))

    def preempt(run):
        if run.step == 3 and run.rank == 1:
            os.kill(os.getpid(), number)

    before = attached(save_on_signal=True, background=True)
    outcomes = jobs.attempt(train, 2, recipe, before=before, on_step=preempt)
    assert [(outcome.status, outcome.value) for outcome in outcomes] == [(0, None)] * 2, outcomes[0].describe()
    assert f"Received {number.name}: saving step 3, then exiting." in outcomes[0].stderr
    assert [name for name in visible(jobs.folder / "run") if name != "latest" and name[-3:] != ".py"] == saved

    again = recipe.but(save_at=(), resume="last" if framework == "lightning" else True)
    unbroken, resumed = jobs.run(in_turn, 2, (recipe.but(save_at=(), out="other"), None), (again, attached()))[0]
    assert resumed.losses == {step: unbroken.losses[step] for step in (4, 5)}


def test_a_step_that_is_saved_already_is_not_saved_again(jobs):
    def run():
        import shardwright

        run = build(Recipe("engine", 1))
        shardwright.attach(run.engine)
        shardwright.attach(run.engine, save_on_signal=True)
        run.train_step()
        run.engine.save_checkpoint("run", "mine", client_state={"epoch": 1})
        os.kill(os.getpid(), signal.SIGTERM)
        run.train_step()
        Path("went on").touch()

    assert jobs.attempt(run, 1)[0].status == 0
    assert (jobs.folder / "run/latest").read_text() == "mine"
    assert visible(jobs.folder) == ["run"]


def test_a_signals_save_keeps_out_of_the_folder_that_gave_the_starting_weights(jobs):
    def run():
        import shardwright

        run = build(Recipe("engine", 1))
        run.engine.save_checkpoint("base")
        shardwright.attach(run.engine, save_on_signal=True)
        run.engine.load_checkpoint("base", load_module_only=True)
        run.train_step()
        os.kill(os.getpid(), signal.SIGUSR1)
        run.train_step()

    jobs.run(run, 1)
    assert [(jobs.folder / name / "latest").read_text()[-1] for name in ("base", "checkpoints")] == ["0", "1"]


def test_signals_are_left_alone_unless_asked_for(jobs):
    def stop(run):
        os.kill(os.getpid(), signal.SIGTERM)

    assert jobs.attempt(train, 1, Recipe(), before=attached(), on_step=stop)[0].status == -signal.SIGTERM


def test_a_signal_to_the_whole_process_group_spares_the_loaders_workers(jobs):
    """As torchrun and the deepspeed launcher send it. The teacher's engine, built last, makes no steps."""

    def run():
        import multiprocessing

        import deepspeed
        import torch

        import shardwright
        from shardwright.integrations.engine import adopt

        run = build(Recipe("accelerate", 1, steps=10**6, schedule_steps=10**6))
        attachment = shardwright.attach(run.target, save_on_signal="preempted")
        run.prepare()
        adopt(attachment, deepspeed.initialize(model=torch.nn.Linear(1, 1), config={"train_batch_size": 1})[0])
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        (worker,) = multiprocessing.active_children()

        def on_step(run):
            if run.step == 2:
                subprocess.run(["sh", "-c", f"kill -TERM {worker.pid} {os.getpid()}"], check=True)
                for _ in range(20):
                    next(batches)

        run.on_step = on_step
        try:
            run.train()
        finally:
            worker.terminate()  # as multiprocessing does at exit
            worker.join()
            assert worker.exitcode == 0

    (outcome,) = jobs.attempt(run, 1, timeout=30)
    assert outcome.status == 0, outcome.describe()
    assert check_manifest(jobs.folder / "preempted/pytorch_model")["step"] == 2
