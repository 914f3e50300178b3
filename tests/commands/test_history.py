import json
import math
from xml.etree import ElementTree

import pytest
import torch

from shardwright import history
from shardwright.commands.history.results import HistoryRow
from shardwright.commands.history.spikes import find_spikes, with_signs
from tests import damage
from tests.cases import DATA, Case, each_case
from tests.damage import STAGES

CASES = [Case(each.parent) for each in sorted(DATA.glob("*/truth.json")) if (each.parent / "checkpoint").is_dir()]


@each_case([each for each in CASES if not each.has("universal", "pipe", "moe", "autotp", "z0", "0.3.16-z3")])
def test_the_figures_are_the_live_jobs(case):
    (row,) = history(case.checkpoint).checkpoints
    masters = [value.double().norm() ** 2 for key, value in case.truth.items() if key.startswith("fp32/")]
    moments = [value.max().item() for key, value in case.truth.items() if key.startswith("exp_avg_sq/")]
    assert (row.problem, row.non_finite, row.signs) == (None, 0, ())
    assert row.weight_norm == pytest.approx(math.sqrt(sum(masters)), rel=1e-6)
    assert row.max_second_moment == max(moments, default=None)
    assert (row.loss_scale is not None) == case.has("fp16")


@each_case([each for each in CASES if each.has("universal", "pipe", "moe", "autotp", "z0")])
def test_split_models_are_read(case):
    assert all(row.weight_norm and not row.problem for row in history(case.checkpoint).checkpoints)


def test_damage_gets_a_row_and_the_change_is_measured_past_it(cli, tmp_path):
    run = tmp_path / "$a$ <b>&\x1b"
    made = damage.make_run(run, STAGES[3], [1, 2, 4, 5])
    truth = Case(DATA / STAGES[3]).truth
    damage.flip_bit(damage.optimizer_file(made[2], 1))
    damage.poke(made[4].iterdir(), weight := truth["fp32/blocks.1.down.weight"], 7.0)
    damage.poke(made[5].iterdir(), truth["exp_avg/blocks.1.down.weight"], math.inf)
    report = json.loads(cli("history", run, "--json", "--plot", tmp_path / "a.svg").stdout, parse_constant=pytest.fail)
    _, damaged, moved, odd = report["checkpoints"]
    assert "altered" in damaged["problem"]
    assert (moved["previous"], [each["name"] for each in moved["moved"]]) == (str(made[1]), ["blocks.1.down.weight"])
    assert moved["change_norm"] == pytest.approx(7 - weight[0, 0].item())
    assert [layer for layer, change in moved["layers"].items() if change] == ["blocks.1"]
    assert (odd["non_finite"], odd["non_finite_in"]) == (1, ["exp_avg/blocks.1.down.weight"])
    assert [(each["step"], each["last_healthy"]) for each in report["spikes"]] == [(5, str(made[4]))]
    assert "$a$ <b>&\\x1b" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert "exists" in cli("history", run, "--plot", tmp_path / "a.svg", status=1).stderr
    cli("history", run, "--plot", tmp_path / "a.txt", status=2)


def test_a_scripts_own_loss_and_scaler_are_found(tmp_path):
    for step, loss in enumerate((2.0, torch.tensor(1.5), math.nan), 1):
        saved = {"state_dict": {"w": torch.ones(2) * step}, "global_step": step, "loss": loss}
        scaler = {"MixedPrecision": {"scale": 512.0, "growth_factor": 2.0}}
        torch.save(saved | scaler, tmp_path / f"step={step}.ckpt")
    torch.save(saved, tmp_path / "last.ckpt")
    rows = history(tmp_path).checkpoints
    assert [(row.loss, row.loss_scale, row.non_finite) for row in rows] == [(2, 512, 0), (1.5, 512, 0), (None, 512, 1)]


@pytest.mark.parametrize(
    ("figure", "values", "spikes"),
    [
        ("loss", [9, 5, 3, 2.5, 2.6, 2.4, 2.5], []),
        ("loss", [2, 0.5, 0.02, 0.01, 0.01, 0.09, 0.01], []),
        ("loss", [3, 2.5, 2.4, 2.4, 5, 4.5, 2.4], [(4, "3", "6")]),
        ("change_norm", [None, 1, 3, 5, 7, 6, 1], []),
        ("change_norm", [None, 1, 1, 1, 9, 9, 9], [(4, "3", None)]),
        ("max_second_moment", [1e-9, 1e-8, 3e-8, 4e-8, 1e-5], [(4, "3", None)]),
        ("loss_scale", [2**32, 2**16, 2**15, 2**16, 2**13, 2**4], [(5, "4", None)]),
    ],
)
def test_what_counts_as_a_spike(figure, values, spikes):
    rows = [
        HistoryRow(str(index), "current", 100 * (index + 1), str(index - 1) if index else None, **{figure: value})
        for index, value in enumerate(values)
    ]
    assert [(int(each.path), each.last_healthy, each.recovered) for each in find_spikes(with_signs(rows))] == spikes


@pytest.mark.parametrize(("change", "spikes"), [(3, 0), (30, 1)])
def test_rounding_explains_only_a_small_change(change, spikes):
    rows = [HistoryRow("0", "current", 1), HistoryRow("1", "current", 2, "0", change_norm=0.1)]
    rows.append(HistoryRow("2", "current", 3, "1", change_norm=change, weight_norm=1000, rounded=True))
    assert len([*find_spikes(with_signs(rows))]) == spikes
