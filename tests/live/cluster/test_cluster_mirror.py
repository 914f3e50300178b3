"""`attach(..., mirror=URL)`, against a real S3 server."""

import shutil

import pytest

import shardwright
from tests.live.recipe import Recipe
from tests.live.resuming import assert_continues, attached, in_turn, on, on_rank_0, the_error
from tests.live.truth import differences
from tests.servers import free_port, s3_environment

AB = ["a", "b"]


@pytest.mark.slow
def test_a_job_with_empty_disks_resumes_from_the_mirror(jobs, bucket):
    recipes = [
        Recipe(name, stage, out=name, steps=4, save_at=(2, 3)) for name, stage in (("engine", 3), ("trainer", 2))
    ]
    turns = [attached(each, mirror=f"{bucket.url}/{each.out}", background=each.stage == 2) for each in recipes]
    engine, trainer = jobs.run(in_turn, 2, *turns, nodes=AB, env=bucket.environment)[0]
    weights = shardwright.open_checkpoint(f"{bucket.url}/engine").weights
    assert differences({name: tensor.torch() for name, tensor in weights.items()}, engine.saved[3].weights) == []

    bucket.fs.rm(f"{bucket.url}/trainer/checkpoint-3/global_step3/shardwright.json")  # as after an upload that was cut
    again = [attached(each.but(resume=True, save_at=()), mirror=f"{bucket.url}/{each.out}") for each in recipes]
    resumed = jobs.run(in_turn, 2, *again, nodes=["c", "d"], env=bucket.environment)[0]
    assert_continues(resumed[0], engine, 3)
    assert_continues(resumed[1], trainer, 2)
    assert "read from the mirror" in resumed[0].log


def test_a_name_that_is_saved_again_leaves_the_earlier_upload_whole(jobs):
    mirror = str(jobs.folder / "mirror")
    recipe = Recipe("accelerate", steps=4, save_at=(2, 3))
    first = attached(recipe.but(save_at=(2,), steps=3), after=lambda run: run.save("run/step_2"), mirror=mirror)
    again = on(["c", "d"], attached(recipe.but(resume="run/step_2", save_at=()), mirror=mirror))
    unbroken, _, resumed = jobs.run(in_turn, 2, attached(recipe.but(out="other")), first, again, nodes=AB)[0]
    old, new = sorted((jobs.folder / "mirror").iterdir())
    assert (old.name, new.name[:13]) == ("step_2", "step_2@step3-")
    assert_continues(resumed, unbroken, 3)


def test_the_mirror_gives_the_most_recent_save_of_the_folder_that_is_asked_for(jobs):
    """It also holds a branch that the run went back from, and what the job saved into another folder."""
    mirror, recipe = str(jobs.folder / "mirror"), Recipe(steps=3, save_at=(1, 3))
    again = attached(recipe.but(resume=True, steps=0, save_at=()), mirror=mirror)
    branch = attached(recipe.but(resume="run/global_step1", steps=2, save_at=(2,)), mirror=mirror)
    turns = [attached(recipe, mirror=mirror), on_rank_0(shutil.copytree, "run", "../b/run"), branch]
    turns += [
        attached(recipe.but(out="best", seed=5, save_at=(3,)), mirror=mirror),
        again,
        on("b", again),
        on("c", again),
    ]
    turns += [attached(recipe.but(out="renamed", resume=True), mirror=mirror)]
    ranks = jobs.run(in_turn, 1, *turns, nodes=["a"])
    for resumed in ranks[0][4:7]:  # on the node that saved it, on one with an older save, and on an empty one
        assert resumed.start.differences(ranks[0][2].end) == []
    assert "saves of the folder best, run, and none of renamed" in str(the_error(ranks, 7))


def test_a_mirror_that_cannot_be_reached_is_one_error_and_harms_no_save(jobs, bucket):
    recipe, mirror = Recipe(steps=2, save_at=(1,)), f"{bucket.url}-absent/run"
    turns = attached(recipe, mirror=mirror), attached(recipe.but(resume=True, save_at=()), mirror=mirror)
    ranks = jobs.run(in_turn, 2, *turns, env=bucket.environment)
    assert "run/global_step1 itself is whole" in str(the_error(ranks, 0))
    assert ranks[0][1].start.counters["step"] == 1

    closed = s3_environment(free_port()) | {"AWS_MAX_ATTEMPTS": 1}
    ranks = jobs.run(in_turn, 2, turns[1], nodes=AB, env=closed)
    assert "made-up-secret" not in str(the_error(ranks, 0))  # and with empty disks it does not start afresh
