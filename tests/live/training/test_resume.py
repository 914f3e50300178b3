"""A resumed run is the unbroken run, in each framework, at the layout that saved it and at others."""

import pytest

from tests.live.recipe import FRAMEWORKS, Recipe
from tests.live.resuming import assert_continues, attached, in_turn, stock

DTYPES = {1: "bf16", 2: "fp16", 3: "fp32"}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sample(4)
def test_a_run_that_saves_stops_and_resumes_is_the_unbroken_run(jobs, framework, stage):
    """The save is in mid-epoch, where Lightning alone would feed the epoch's first samples again.

    test_saving.py has background saves, and stock DeepSpeed loading ours.
    """
    dropout = ("dropout",) * (framework in ("trainer", "accelerate"))
    recipe = Recipe(framework, stage, DTYPES[stage], features=("tied", "frozen", *dropout), steps=5, save_at=(2,))
    ours = recipe.but(out="ours", steps=2)
    again = [attached(each.but(resume=True, save_at=(), steps=5)) for each in (ours, recipe)]
    unbroken, _, *resumes = jobs.run(in_turn, 2, stock(recipe), attached(ours), *again)[0]
    for resumed in resumes:
        assert_continues(resumed, unbroken, 2)
        assert "by name" not in resumed.log


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sample(1)
def test_three_ranks_at_stage_3_resume_on_two_at_stage_2(jobs, framework):
    """Accumulation keeps the global batch, so the later steps see the same samples at the same rates."""
    recipe = Recipe(framework, 3, features=("tied", "frozen"), micro_batch=2, steps=6, save_at=(2,))
    saver = attached if framework in ("engine", "lightning") else stock
    (unbroken,) = jobs.run(in_turn, 3, saver(recipe))[0]
    before = sorted(jobs.folder.rglob("*"))

    smaller = recipe.but(stage=2, resume=True, save_at=())
    for resumed in jobs.run(in_turn, 2, attached(smaller), attached(smaller.but(micro_batch=3)))[0]:
        assert resumed.start.differences(unbroken.saved[2]) == []
        later = [3, 4, 5, 6]
        assert [resumed.losses[step] for step in later] == pytest.approx([unbroken.losses[s] for s in later], rel=1e-4)
        for step, rates in resumed.rates.items():
            assert rates == pytest.approx(unbroken.rates[step])
        assert "saved by 3 ranks at stage 3" in resumed.log
        assert "global batch changes" not in resumed.log
    assert sorted(jobs.folder.rglob("*")) == before
