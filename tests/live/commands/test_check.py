"""verify, latest and prune on runs that the frameworks have just written."""

import shutil

import pytest

from shardwright import attach, latest, prune, verify
from tests import damage
from tests.damage import codes, only
from tests.live.recipe import Recipe
from tests.live.runs import train


@pytest.mark.parametrize(("framework", "stage"), [("trainer", 3), ("accelerate", 1), ("lightning", 2)])
def test_a_job_resumes_from_what_latest_and_prune_leave(jobs, framework, stage):
    recipe = Recipe(framework, stage, "bf16", steps=3, epoch_steps=1, save_at=(1, 2, 3))
    saved = jobs.run(train, 2, recipe)[0].saved
    run, (second, third) = jobs.folder / "run", (jobs.folder / recipe.checkpoint(step) for step in (2, 3))
    assert codes(verify(third), "warning") == codes(verify(third), "error") == []

    shutil.copyfile(damage.optimizer_file(second, 0), damage.optimizer_file(third, 0))
    assert only(verify(third), "shards-mixed").file == str(damage.optimizer_file(third, 0))
    prune(run, keep=1)
    assert not (jobs.folder / recipe.checkpoint(1)).exists()
    assert latest(run).path == str(second)
    resumed = jobs.run(train, 2, recipe.but(resume=latest(run).path, save_at=()))[0]
    assert resumed.start.differences(saved[2]) == []


def test_a_manifest_proves_a_save_and_exposes_what_the_shards_alone_cannot(jobs):
    recipe = Recipe("engine", 3, "bf16", steps=1, save_at=(1,))
    jobs.run(train, 2, recipe, before=attach)
    jobs.run(train, 2, recipe.but(out="twin", seed=7))
    ours, twin = (jobs.folder / name / "global_step1" for name in ("run", "twin"))
    assert (verify(ours).consistency, codes(verify(ours))) == ("proven", [])

    file = damage.optimizer_file(ours, 1)
    original = file.read_bytes()
    damage.flip_bit(file)
    assert codes(verify(ours)) == ["checksum-mismatch"]

    shutil.copyfile(damage.optimizer_file(twin, 1), file)
    assert only(verify(ours, quick=True), "shards-mixed").file == str(file)
    shutil.copytree(twin, ours, dirs_exist_ok=True)
    assert (verify(ours).consistency, codes(verify(ours))) == ("consistent, unproven", ["manifest-stale"])

    damage.optimizer_file(twin, 1).write_bytes(original)
    assert verify(twin).consistency == "consistent, unproven"
