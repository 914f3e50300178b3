"""The training runs, with stock DeepSpeed alone: the baseline that other tests compare with."""

import pytest

from tests.live.recipe import FRAMEWORKS, Recipe
from tests.live.runs import train


@pytest.mark.parametrize(("framework", "stage"), list(zip(FRAMEWORKS, (3, 2, 1, 3), strict=True)))
@pytest.mark.sample(2)
def test_a_run_repeats_after_a_stock_resume_and_at_another_world_size(jobs, framework, stage):
    recipe = Recipe(framework, stage, steps=4, epoch_steps=2, micro_batch=6, save_at=(2,))
    unbroken = jobs.run(train, 2, recipe)[0]
    assert (jobs.folder / recipe.checkpoint(2)).is_dir()
    assert unbroken.end.differences(unbroken.saved[2]) != []

    resumed = jobs.run(train, 2, recipe.but(resume=True))[0]
    assert resumed.start.differences(unbroken.saved[2]) == []
    assert resumed.end.differences(unbroken.end) == []
    assert resumed.losses == {step: unbroken.losses[step] for step in (3, 4)}

    alone = jobs.run(train, 1, recipe.but(save_at=()))[0]
    assert alone.losses == pytest.approx(unbroken.losses, rel=1e-4)
    assert alone.rates == unbroken.rates
