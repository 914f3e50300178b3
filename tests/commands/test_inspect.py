import json
import os

import pytest

from shardwright import inspect
from tests import damage
from tests.cases import all_cases, case, each_case
from tests.damage import STAGES


def elements(real, kind):
    return sum(value.numel() for key, value in real.truth.items() if key.startswith(f"{kind}/"))


@each_case([each for each in all_cases() if each.name.startswith("ds0.20-")])
def test_the_facts_are_the_live_engines(case):
    result, facts = inspect(case.checkpoint), case.facts
    assert (result.stage, result.step, result.precision) == (facts["stage"], facts["step"], facts["dtype"])
    assert result.good_for == "resuming"
    named = [name for name in ("Trainer", "Accelerate", "Lightning") if case.has(name.lower())]
    assert result.framework == (named or ["DeepSpeed"])[0]
    assert result.samples == result.step * result.global_batch
    if result.stage and not case.has("pipe"):  # each stage trains its own copy of a tied layer
        assert result.parameters.trained == elements(case, "fp32")
    if result.stage and not case.lacks_frozen:
        assert result.parameters.frozen == elements(case, "frozen")


@pytest.mark.parametrize("stage", STAGES)
def test_disk_use_adds_up(stage):
    real = case(STAGES[stage])
    result = inspect(real.checkpoint)
    disk, trained = result.disk, elements(real, "fp32")
    assert (disk.masters, disk.moments, disk.frozen) == (4 * trained, 8 * trained, 2 * elements(real, "frozen"))
    assert disk.working_copy == (0 if stage == 3 else 2 * trained)
    assert disk.total == sum(file.stat().st_size for file in real.checkpoint.rglob("*.pt"))
    assert sum(vars(disk).values()) == 2 * disk.total
    assert (result.world_size, result.optimizer, result.release) == (3, "AdamW", "0.20.3")
    assert result.learning_rates == pytest.approx((0.007, 0.014))


def test_tensors_are_listed_on_request(cli):
    real = case("ds0.20-z3-bf16-w3-frozentied")
    rows = json.loads(cli("inspect", real.checkpoint, "--tensors", "--json").stdout)["tensors"]
    assert {row["name"]: tuple(row["shape"]) for row in rows} == {n: t.shape for n, t in real.weights().items()}
    assert {row["name"]: row["tied_to"] for row in rows if row["tied_to"]} == real.facts["tied"]


@pytest.mark.parametrize("stage", STAGES)
def test_the_map_shows_missing_and_damaged_ranks(cli, stage, tmp_path):
    root = case(STAGES[stage]).copy_to(tmp_path / "run")
    damage.optimizer_file(root, 1).unlink()
    os.truncate(damage.optimizer_file(root, 2), 999)
    output = cli("inspect", root).stdout
    assert "[#.x] 1 of 3 (missing 1; damaged 2)" in output
    assert ("good for nothing" if stage == 3 else "good for weights only") in output
    assert f"ZeRO stage {stage}, world size 3" in output


def test_tensor_data_is_not_read(tmp_path):
    root = case(STAGES[3]).copy_to(tmp_path / "run")
    before = inspect(root, tensors=True)
    for file in root.rglob("*.pt"):
        damage.flip_bit(file)
    assert inspect(root, tensors=True) == before


def test_a_run_has_a_row_for_each_checkpoint_in_order_of_step(cli, tmp_path):
    made = damage.make_run(tmp_path, "ds0.20-z3-bf16-w2-trainer", [9, 10, 100])
    (made[10] / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-200").mkdir()
    rows = inspect(tmp_path).checkpoints
    assert [(os.path.basename(row.path), row.good_for, row.problem) for row in rows] == [
        ("checkpoint-9", "resuming", None),
        ("checkpoint-10", "weights", "trainer-state-missing"),
        ("checkpoint-100", "resuming", None),
        ("checkpoint-200", "nothing", "shards-missing"),
    ]
    assert "weights (trainer-state-missing)" in cli("inspect", tmp_path).stdout


@pytest.mark.parametrize("command", ["inspect", "verify", "latest"])
def test_a_folder_with_no_checkpoint_is_one_clear_error(cli, command, tmp_path):
    assert "holds no checkpoint" in cli(command, tmp_path, status=1).stderr
    assert "does not exist" in cli(command, tmp_path / "typo", status=1).stderr
