"""What release 0.1 stored, in version 1 of each of our formats."""

import shutil

import pytest

import shardwright
from shardwright.cluster.stores import read_origin
from shardwright.storage.paths import LocalPath
from tests.cases import DATA

RELEASED = DATA / "released-1"


@pytest.mark.parametrize("run", ["engine/ckpt", "engine/mirror", "trainer"])
def test_its_saves_are_proven(run):
    found = shardwright.latest(RELEASED / run)
    assert (found.step, found.skipped) == (3, ())
    result = shardwright.verify(found.path)
    assert (result.consistency, result.findings) == ("proven", ())


def test_its_tensors_are_the_live_engines():
    from safetensors import safe_open

    opened, truth = (
        shardwright.open_checkpoint(RELEASED / "engine/ckpt"),
        safe_open(RELEASED / "engine/truth.safetensors", "np"),
    )
    names = [key.removeprefix("fp32/") for key in truth.keys() if key.startswith("fp32/")]  # noqa: SIM118
    assert len(names) == 19
    for name in names:
        assert (opened.weights[name].numpy() == truth.get_tensor(f"fp32/{name}")).all()
        assert (opened.optimizer_state[name]["exp_avg"].numpy() == truth.get_tensor(f"exp_avg/{name}")).all()


def test_its_markers_and_heartbeats_are_read():
    thinned = shardwright.verify(RELEASED / "trainer/checkpoint-1")
    assert (thinned.ok, thinned.good_for, [each.code for each in thinned.findings]) == (True, "weights", ["thinned"])
    assert read_origin(LocalPath(RELEASED / "engine/mirror/global_step3")) == "ckpt"
    assert shardwright.status(RELEASED / "engine/logs").state == "finished"


def test_its_thinned_save_has_a_place_in_the_run(tmp_path):
    run = shutil.copytree(RELEASED / "trainer", tmp_path / "run")
    shardwright.export(run / "checkpoint-1", tmp_path / "first.safetensors")
    assert shardwright.diff(run / "checkpoint-1/weights.safetensors", tmp_path / "first.safetensors").same
    whole = shardwright.history(run).checkpoints
    assert [(row.step, row.line, row.problem) for row in whole] == [(step, "current", None) for step in (1, 2, 3)]
    assert [each.step for each in shardwright.prune(run, keep=1, thin=True, dtype="bf16").changes] == [2]
    thin = shardwright.history(run)
    assert [row.weight_norm for row in thin.checkpoints] == pytest.approx([row.weight_norm for row in whole], rel=1e-3)
    assert [each.step for each in shardwright.average(run, tmp_path / "mean", last=3).sources] == [1, 2, 3]


def test_its_run_is_pruned(tmp_path):
    run = shutil.copytree(RELEASED / "engine/ckpt", tmp_path / "run")
    shardwright.prune(run, keep=2)
    assert sorted(path.name for path in run.iterdir()) == ["global_step2", "global_step3", "latest"]
