"""`history`, `average` and `export --best` on real runs."""

import math
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.cases import assert_identical
from tests.live.recipe import Recipe
from tests.live.runs import train

DIVERGING = Recipe(
    "trainer", stage=3, model="gpt2", steps=16, schedule_steps=40, save_at=(2, 4, 6, 8, 10, 12, 14, 16),
    options={"logging_steps": 1, "logging_nan_inf_filter": False, "max_grad_norm": 0},
)  # fmt: skip


def raise_the_rate(run):
    """From step 11 on it is a thousand times too high, and at step 15 it is absurd."""
    for group in run.engine.basic_optimizer.param_groups if run.step >= 10 else ():
        group["lr"] = 1e30 if run.step >= 14 else 10.0


@pytest.fixture(scope="module")
def diverged(make_jobs, tmp_path_factory):
    """The run, its first job, and a second that went back to step 10."""
    with make_jobs(tmp_path_factory.mktemp("diverged")) as jobs:
        first = jobs.run(train, 2, DIVERGING, before=shardwright.attach, on_step=raise_the_rate)[0]
        before = shardwright.history(jobs.folder / "run")
        again = DIVERGING.but(stage=2, steps=13, save_at=(11, 13), resume="run/checkpoint-8")
        second = jobs.run(train, 1, again, before=shardwright.attach)[0]
    return jobs.folder / "run", before, first, second


def norm(tensors):
    return math.sqrt(sum(each.double().norm() ** 2 for each in tensors))


def test_the_last_healthy_save_is_named(diverged):
    run, result, live, _ = diverged
    (spike,) = result.spikes
    assert (spike.step, spike.last_healthy, spike.recovered) == (12, str(run / "checkpoint-10"), None)
    assert [bool(row.non_finite) for row in result.checkpoints] == [False] * 7 + [True]
    for earlier, row in zip(result.checkpoints[:6], result.checkpoints[1:7], strict=True):
        now, then = live.saved[row.step], live.saved[earlier.step]
        changes = {name: (value - then.masters[name]).double().norm().item() for name, value in now.masters.items()}
        assert (row.samples, row.loss) == (12 * row.step, pytest.approx(live.losses[row.step], rel=1e-3))
        assert row.learning_rate == now.groups[0]["lr"]
        assert row.weight_norm == pytest.approx(norm(now.masters.values()), rel=1e-6)
        assert row.change_norm == pytest.approx(math.hypot(*changes.values()), rel=1e-6)
        assert row.max_second_moment == max(each["exp_avg_sq"].max().item() for each in now.state.values())
        assert [each.name for each in row.moved] == sorted(changes, key=changes.get, reverse=True)[:5]


def test_the_abandoned_line_is_marked_and_drawn(diverged, cli, tmp_path):
    run, *_ = diverged
    rows = {row.step: row for row in shardwright.history(run).checkpoints}
    assert [step for step, row in rows.items() if row.line == "abandoned"] == [10, 12, 14, 16]
    assert [rows[step].previous for step in (10, 11, 12, 13)] == [rows[step].path for step in (8, 8, 10, 11)]
    assert "Spike at checkpoint-12 (abandoned)" in cli("history", run, "--plot", tmp_path / "run.svg").stdout
    texts = set(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())
    assert {"Loss", "transformer.h.1", "last healthy save: checkpoint-10"} <= texts


def test_the_average_is_of_the_line_that_was_trained_last(diverged, tmp_path):
    from transformers import AutoModelForCausalLM

    run, _, first, second = diverged
    assert [each.step for each in shardwright.average(run, tmp_path / "mean", last=3).sources] == [8, 11, 13]
    states = [first.saved[8].weights, second.saved[11].weights, second.saved[13].weights]
    expected = {name: (sum(state[name].double() for state in states) / 3).float() for name in states[0]}
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict(), expected)


def test_lightnings_best_and_loss_scale_after_a_move(jobs, tmp_path):
    def rank_by_a_metric(trainer):
        saver = trainer.checkpoint_callback
        saver.monitor, saver.save_top_k = "val_loss", 3

    def evaluate(run):
        run.target.callback_metrics["val_loss"] = torch.tensor([0, 3.0, 1.0, 1.25][run.step])

    recipe = Recipe("lightning", dtype="fp16", save_at=(1, 2, 3))
    live = jobs.run(train, 1, recipe, before=rank_by_a_metric, on_step=evaluate)[0]
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert shardwright.export(run, tmp_path / "best.safetensors", best=True, include="*.weight").step == 2
    found = load_file(tmp_path / "best.safetensors")
    assert_identical(found, {name: live.saved[2].weights[name] for name in found})
    assert any("step=2.ckpt is the best" in note for note in shardwright.export(run, tmp_path / "last.pt").notes)
    assert [(row.loss, row.loss_scale) for row in shardwright.history(run).checkpoints] == [
        (3, 256),
        (1, 256),
        (1.25, 256),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_is_averaged_as_merged_models(tmp_path):
    from peft import PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    from tests.live.commands.test_adapters import llama, lora

    llama().save_pretrained(base := tmp_path / "base")
    merged = []
    for rank in (2, 5):
        config = lora(r=rank, target_modules=["q_proj"], init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / str(rank))
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / str(rank))
        merged.append(model.merge_and_unload().state_dict())
    result = shardwright.average([tmp_path / "2", tmp_path / "5"], tmp_path / "mean", merge_lora=True, base=base)
    assert result.kind == "merged"
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict()
    torch.testing.assert_close(found, {name: (merged[0][name] + merged[1][name]) / 2 for name in found})


def test_saved_names_are_matched_with_live_ones(tmp_path):
    """transformers fuses Mixtral's experts as it loads them."""
    from transformers import AutoModelForCausalLM, MixtralConfig

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=3, **sizes)
    models = [AutoModelForCausalLM.from_config(config) for _ in range(3)]
    models[0].save_pretrained(tmp_path / "folder")
    torch.save({"state_dict": {f"lm.{name}": t for name, t in models[1].state_dict().items()}}, tmp_path / "a.ckpt")
    torch.save(models[2].state_dict(), tmp_path / "b.pt")
    shardwright.average([tmp_path / name for name in ("folder", "a.ckpt", "b.pt")], tmp_path / "mean")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict()
    torch.testing.assert_close(found, {name: sum(each.state_dict()[name] for each in models) / 3 for name in found})
