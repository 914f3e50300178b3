import json
import math
import os

import pytest

from shardwright import latest
from tests import damage
from tests.cases import case
from tests.damage import STAGES


def test_only_the_path_is_on_stdout_and_the_reasons_are_on_stderr(cli, tmp_path):
    made = damage.make_run(tmp_path / "my run", "ds0.20-z3-bf16-w2-trainer", [9, 10, 20, 30, 100])
    (made[100] / "trainer_state.json").unlink()
    os.truncate(damage.optimizer_file(made[30], 1), 5000)
    damage.flip_bit(damage.optimizer_file(made[20], 0))
    result = cli("latest", tmp_path / "my run")
    assert result.stdout == f"{made[10]}\n"
    assert [line.split("[")[1].split("]")[0] for line in result.stderr.splitlines()] == [
        "trainer-state-missing",
        "file-cut",
        "checksum-mismatch",
    ]
    assert json.loads(cli("latest", tmp_path / "my run", "--quick", "--json").stdout)["step"] == 20


@pytest.mark.parametrize("stage", STAGES)
def test_a_diverged_save_is_passed_over_whatever_the_latest_file_says(stage, tmp_path):
    made = damage.make_run(tmp_path, STAGES[stage], [1, 2, 4])
    damage.poke(made[4].iterdir(), case(STAGES[stage]).truth["exp_avg/blocks.1.down.weight"], math.nan)
    result = latest(tmp_path)
    assert (result.path, result.root, result.tag) == (str(made[2]), str(tmp_path), "global_step2")
    assert "global_step4" in result.notes[0]


@pytest.mark.parametrize(("framework", "name"), [("accelerate", "step_3"), ("lightning", "last.ckpt")])
def test_the_path_is_the_one_that_the_framework_resumes_from(framework, name, tmp_path):
    root = case(f"ds0.20-z2-bf16-w2-{framework}").copy_to(tmp_path / name)
    assert latest(tmp_path).path == str(root)


def test_with_nothing_whole_stdout_stays_empty(cli, tmp_path):
    made = damage.make_run(tmp_path, STAGES[3], [1])
    damage.optimizer_file(made[1], 2).unlink()
    result = cli("latest", tmp_path, status=1)
    assert result.stdout == ""
    assert "rank 2 is missing" in result.stderr
