"""Real jobs that go back, start afresh, share a folder, or save through a link."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import shardwright
from tests.live.recipe import Recipe
from tests.live.resuming import attached, in_turn, stock, the_error
from tests.live.runs import build


@pytest.mark.parametrize("saver", [attached, stock])
@pytest.mark.parametrize("framework", ["trainer", "lightning", "engine"])
def test_a_roll_back(jobs, framework, saver):
    recipe = Recipe(framework, steps=6, save_at=(2, 4, 6))
    back = recipe.but(resume=recipe.checkpoint(2), steps=3, save_at=(3,))
    _, went_back, again = jobs.run(
        in_turn,
        1,
        saver(recipe),
        attached(back),
        attached(back.but(resume="last" if framework == "lightning" else True, steps=4, save_at=())),
    )[0]
    assert again.start.differences(went_back.saved[3]) == []
    assert shardwright.latest(jobs.folder / "run").step == 3
    plan = shardwright.prune(jobs.folder / "run", keep=1, abandoned=True, dry_run=True)
    assert {each.step: each.reason for each in plan.changes} == {2: "older", 4: "abandoned", 6: "abandoned"}


@pytest.mark.parametrize("saver", [attached, stock])
def test_a_fresh_start_is_another_run(jobs, saver):
    old, new = Recipe("trainer", steps=6, save_at=(5, 6)), Recipe("trainer", steps=2, save_at=(1, 2), keep=1)
    ranks = jobs.run(in_turn, 1, saver(old), attached(new), attached(new.but(resume=True)))
    assert sorted(os.listdir(jobs.folder / "run")) == ["checkpoint-2", "checkpoint-5", "checkpoint-6"]
    assert the_error(ranks, 2).code == "several-runs"


def listed(folder):
    return sorted(name for name in os.listdir(folder) if not name.endswith(".py"))


def test_neighbours(jobs):
    def save(name):
        run = build(Recipe())
        shardwright.attach(run.engine)
        Path(f"{name}.ready").touch()
        while len(list(Path().glob("*.ready"))) < 2:
            time.sleep(0.01)
        for number in range(20):
            run.engine.save_checkpoint("run", f"{name}-{number}")

    for job in [jobs.start(save, 1, name) for name in "ab"]:
        job.results()
    tags = [f"{name}-{number}" for name in "ab" for number in range(20)]
    assert listed(jobs.folder / "run") == sorted([*tags, "latest"])
    assert all(shardwright.verify(jobs.folder / "run" / tag).ok for tag in tags)


def test_a_link_is_written_through_and_modes_stay(jobs):
    def save(elsewhere):
        run = build(Recipe())
        shardwright.attach(run.engine)
        run.engine.save_checkpoint(elsewhere, "best")
        if run.rank == 0:
            os.makedirs("run")
            os.symlink(f"{elsewhere}/best", "run/best")
            os.chmod(f"{elsewhere}/best", 0o750)
            os.chmod(f"{elsewhere}/best/mp_rank_00_model_states.pt", 0o600)
            Path(elsewhere, "best/mine.txt").touch()
        run.train_step()
        run.engine.save_checkpoint("run", "best")

    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as elsewhere:
        jobs.run(save, 2, elsewhere)
        best = Path(elsewhere, "best")
        assert listed(elsewhere) == listed(jobs.folder / "run") == ["best", "latest"]
        assert (jobs.folder / "run/best").is_symlink()
        assert (shardwright.verify(best).step, shardwright.verify(best).consistency) == (1, "proven")
        assert [path.stat().st_mode & 0o777 for path in (best, best / "mp_rank_00_model_states.pt")] == [0o750, 0o600]
        assert (best / "mine.txt").exists()


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("main(); sys.exit(1)", "dead"),
        ("from sys import exit\ntry: exit(main() or 2)\nfinally: pass", "dead"),
        ("main(); raise SystemExit('no data')", "dead"),
        ("main(); sys.exit(0)", "finished"),
        ("main()\ntry: sys.exit(3)\nexcept SystemExit as caught: caught.code", "finished"),
    ],
)
def test_status_tells_of_a_failing_exit(tmp_path, ending, state):
    start = "import sys\nfrom shardwright import monitor\nfrom shardwright.distributed.attachment import Options\n"
    script = f"{start}def main(): monitor.start(Options(log_dir='logs'))\n{ending}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"})
    assert shardwright.status(tmp_path / "logs").state == state
