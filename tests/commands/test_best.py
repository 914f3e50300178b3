import json

import pytest

from shardwright import ShardwrightError, export, inspect, prune
from tests import damage

TRAINER = "ds0.20-z3-bf16-w2-trainer"


def record(folder, step, best, log=()):
    state = {"global_step": step, "best_model_checkpoint": f"/old/place/checkpoint-{best}", "log_history": [*log]}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def test_the_newest_record_counts_wherever_the_run_now_is(cli, tmp_path):
    made = damage.make_run(tmp_path / "run", TRAINER, [1, 2, 4, 5])
    assert "no record" in cli("export", tmp_path / "run", tmp_path / "out", "--best", status=1).stderr
    for step, best in ((1, 1), (2, 2), (4, 2)):
        record(made[step], step, best, [{"loss": 1}])
    (made[5] / "trainer_state.json").unlink()
    record(tmp_path / "run", 9, 1, [{"loss": 2}])  # of an earlier run
    for given in (tmp_path / "run", made[1]):
        result = export(given, tmp_path / "out", best=True, force=True)
        assert (result.step, result.chosen, result.notes) == (2, "the best, by trainer_state.json", ())
    assert "checkpoint-2 is the best" in cli("export", made[4], tmp_path / "other").stderr
    assert export(made[2], tmp_path / "same").notes == ()
    found = inspect(tmp_path / "run")
    assert (found.best, [row.step for row in found.checkpoints if row.best]) == (str(made[2]), [2])
    for flags in ({}, {"thin": True, "dtype": "bf16"}):
        assert prune(tmp_path / "run", keep=1, dry_run=True, **flags).checkpoints[1].reason.startswith("the best")
    cli("export", tmp_path / "run", tmp_path / "x", "--best", "--tag", "global_step1", status=2)

    record(tmp_path / "run", 4, 3, [{"loss": 1}, {"eval_loss": 1}])
    with pytest.raises(ShardwrightError, match="no longer holds checkpoint-3"):
        export(tmp_path / "run", tmp_path / "x", best=True)


def test_a_rewritten_config_is_no_more_readable_than_its_source(tmp_path):
    (made,) = damage.make_run(tmp_path / "run", TRAINER, [1]).values()
    for name in ("config.json", "generation_config.json"):
        (made / name).chmod(0o600)
    export(made, tmp_path / "out")
    modes = {file.name: file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()}
    assert {name for name, mode in modes.items() if mode == 0o600} == {"config.json", "generation_config.json"}
