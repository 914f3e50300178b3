"""Preemption: a signal on one rank becomes a save and a clean exit on all."""

import os
import signal
from pathlib import Path

import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, visible
from tests.live.test_saving import in_turn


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


def test_signals_are_left_alone_unless_asked_for(jobs):
    def stop(run):
        os.kill(os.getpid(), signal.SIGTERM)

    assert jobs.attempt(train, 1, Recipe(), before=attached(), on_step=stop)[0].status == -signal.SIGTERM
