"""The version of the weights that is written is the one that was meant, and it is finite."""

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

import shardwright
from tests.live.releases import DEEPSPEED
from tests.live.trained import base, live_weights, steps, tensors_in, train
from tests.live.truth import differences


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD. In train mode the parameters lie between the iterate `z` and the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "momentum": 0.9, "k": 0, "train_mode": True})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            for each in group["params"]:
                z, beta = self.state[each].setdefault("z", each.clone()), group["momentum"]
                average = each.lerp(z, 1 - 1 / beta)
                z -= group["lr"] * each.grad
                each.copy_(z.lerp(average.lerp(z, 1 / group["k"]), beta))

    @torch.no_grad()
    def eval(self):
        for group in self.param_groups:
            group["train_mode"] = False
            for each in group["params"]:
                each.lerp_(self.state[each]["z"], 1 - 1 / group["momentum"])


def masters(model):
    return {name: safe_get_full_fp32_param(each).clone() for name, each in model.named_parameters()}


def refusal(call, *args, **options):
    with pytest.raises(shardwright.ShardwrightError) as caught:
        call(*args, **options)
    return caught.value.code


def train_all():
    found = {}
    for stage in (2, 3):
        engine = train(base(f"ema{stage}"), stage, dtype="bf16", attach=stage == 3)
        early = live_weights(engine.module)["model.norm.weight"]
        weight = steps(engine, 4).module.model.norm.weight
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data.lerp_(early, 0.5)
        engine.save_checkpoint(f"ema{stage}/run")
        shardwright.save_model(engine, f"ema{stage}/final", dtype="fp32")
        working = {name: value.float() for name, value in live_weights(engine.module).items()}
        found[f"ema{stage}"] = {"working": working, "masters": masters(engine.module)}

    engine = train(base("last"), 3, dtype="bf16", attach=True)
    engine.save_checkpoint("last/before")
    with deepspeed.zero.GatheredParameters([head := engine.module.lm_head.weight], modifier_rank=0):
        head.data[-1] += 1
    engine.save_checkpoint("last/after")

    for kind in ("stock", "attached"):
        engine = train(base(f"frozen-{kind}"), 3, dtype="bf16", attach=kind == "attached")
        (norm := engine.module.model.norm.weight).requires_grad_(False)
        steps(engine, 1).save_checkpoint(f"frozen-{kind}/before")
        with deepspeed.zero.GatheredParameters([norm], modifier_rank=0):
            norm.data *= 0.5
        engine.save_checkpoint(f"frozen-{kind}/one", exclude_frozen_parameters=kind == "attached")
        engine.module.requires_grad_(False)
        engine.save_checkpoint(f"frozen-{kind}/all")
        found[f"frozen-{kind}"] = {name: value.float() for name, value in live_weights(engine.module).items()}

    engine = train(base("swapped"), 2, dtype="bf16", attach=True)
    found["swapped"], norm = masters(engine.module), engine.module.model.norm.weight
    for name, factor in (("same", 1), ("other", 0.5)):
        norm.data = norm.data * factor
        engine.save_checkpoint(f"swapped/{name}")

    model = base("free")
    engine = train(model, 2, optimizer=(optimizer := ScheduleFree(model.parameters())), count=8)
    engine.save_checkpoint("free/train")
    assert refusal(shardwright.save_model, engine, "free/refused") == "weights-ambiguous"
    optimizer.eval()
    engine.save_checkpoint("free/eval")
    shardwright.save_model(engine, "free/final")
    found["free"] = masters(model)
    assert differences(found["free"], live_weights(model)) != []

    engine = train(base("odd"), 3)
    for name, value in (("large", -1e5), ("nan", torch.nan)):
        values = safe_get_full_fp32_param(head := engine.module.lm_head.weight)
        values[-1, -1] = value
        safe_set_full_fp32_param(head, values)
        with deepspeed.zero.GatheredParameters([head], modifier_rank=0):
            head.data.copy_(values)
        engine.save_checkpoint(f"odd/{name}")
        dtype = "fp16" if name == "large" else None
        assert refusal(shardwright.save_model, engine, "odd/refused", dtype=dtype) == "weights-not-finite"
        shardwright.save_model(engine, f"odd/{name}-allowed", dtype=dtype, allow_nonfinite=True)
    return found


@pytest.fixture(scope="module")
def runs(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("versions")) as jobs:
        return jobs.folder, jobs.run(train_all, 2, timeout=300)[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_an_average_that_was_copied_in_takes_a_choice(runs, stage, tmp_path):
    folder, live = runs[0] / f"ema{stage}", runs[1][f"ema{stage}"]
    assert differences(tensors_in(folder / "final"), live["working"]) == []
    assert refusal(shardwright.export, folder / "run", tmp_path / "out") == "weights-ambiguous"
    for version in live:
        if (stage, version) == (3, "working"):
            assert refusal(shardwright.export, folder / "run", tmp_path / "out", weights=version) == "weights-not-saved"
        else:
            shardwright.export(folder / "run", tmp_path / version, weights=version)
            assert differences(tensors_in(tmp_path / version), live[version]) == []


def test_a_row_that_was_changed_in_the_last_ranks_part_takes_a_choice(runs, tmp_path):
    shardwright.export(runs[0] / "last" / "before", tmp_path / "before")
    assert refusal(shardwright.export, runs[0] / "last" / "after", tmp_path / "after") == "weights-ambiguous"


@pytest.mark.parametrize("kind", ["stock", "attached"])
def test_a_parameter_that_was_frozen_and_then_changed_takes_a_choice(runs, kind, tmp_path):
    folder = runs[0] / f"frozen-{kind}"
    shardwright.export(folder / "before", tmp_path / "before")
    for name in ("one", "all"):
        assert refusal(shardwright.export, folder / name, tmp_path / "out") == "weights-ambiguous"
    shardwright.export(folder / "all", tmp_path / "out", weights="working")
    assert differences(tensors_in(tmp_path / "out"), runs[1][f"frozen-{kind}"]) == []


def test_a_parameter_whose_memory_was_replaced_is_judged_by_its_values(runs, tmp_path):
    shardwright.export(runs[0] / "swapped" / "same", tmp_path / "same")
    assert differences(tensors_in(tmp_path / "same"), runs[1]["swapped"]) == []
    assert refusal(shardwright.export, runs[0] / "swapped" / "other", tmp_path / "other") == "weights-ambiguous"


@pytest.mark.parametrize(
    ("source", "change"),
    [("ema2", {"stage": 3}), ("ema2", {"config": {"zero_optimization": {"stage": 2}}}), ("ema3", {"stage": 2})],
    ids=["to stage 3", "to fp32", "from stage 3"],
)
def test_a_reshard_that_lacks_a_copied_in_average_still_takes_a_choice(runs, source, change, tmp_path):
    result = shardwright.reshard(runs[0] / source / "run", tmp_path / "first", world_size=3, **change)
    assert any("The result has the masters" in note for note in result.notes)
    shardwright.reshard(tmp_path / "first", tmp_path / "second", world_size=1, stage=2)
    for run in (tmp_path / "first", tmp_path / "second"):
        assert refusal(shardwright.export, run, tmp_path / "out") == "weights-ambiguous"
        assert refusal(shardwright.export, run, tmp_path / "out", weights="working") == "weights-not-saved"
        shardwright.export(run, out := run.with_suffix(".model"), weights="masters")
        assert differences(tensors_in(out), runs[1][source]["masters"]) == []


def test_a_reshard_keeps_the_working_weights_where_it_can_and_flags_no_healthy_save(runs, tmp_path):
    shardwright.reshard(runs[0] / "ema2" / "run", tmp_path / "kept", world_size=3)
    shardwright.export(tmp_path / "kept", tmp_path / "working", weights="working")
    assert differences(tensors_in(tmp_path / "working"), runs[1]["ema2"]["working"]) == []
    shardwright.reshard(runs[0] / "swapped" / "same", tmp_path / "healthy", world_size=3, stage=3)
    shardwright.export(tmp_path / "healthy", tmp_path / "out")
    assert differences(tensors_in(tmp_path / "out"), runs[1]["swapped"]) == []


def test_a_schedule_free_optimizer_must_be_in_eval_mode(runs, tmp_path):
    folder, average = runs[0] / "free", runs[1]["free"]
    assert refusal(shardwright.export, folder / "train", tmp_path / "out") == "weights-ambiguous"
    shardwright.export(folder / "eval", tmp_path / "out")
    assert differences(tensors_in(tmp_path / "out"), average) == []
    assert differences(tensors_in(folder / "final"), average) == []


@pytest.mark.parametrize(("name", "dtype"), [("large", "fp16"), ("nan", "fp32"), ("nan", "bf16")])
def test_weights_that_are_not_finite_are_written_only_if_allowed(runs, name, dtype, tmp_path):
    folder = runs[0] / "odd"
    assert refusal(shardwright.export, folder / name, tmp_path / "out", dtype=dtype) == "weights-not-finite"
    assert not list(tmp_path.iterdir())
    assert not (folder / "refused").exists()
    shardwright.export(folder / name, tmp_path / "out", dtype=dtype, allow_nonfinite=True)
    for each in (tmp_path / "out", folder / f"{name}-allowed"):
        assert (~tensors_in(each)["lm_head.weight"].isfinite()).sum() == 1
    shardwright.export(folder / "large", tmp_path / "wide", dtype="bf16")


@pytest.mark.skipif(DEEPSPEED < (0, 18), reason="ZenFlow came to stage 3 later")
def test_zenflows_transposed_matrices_are_refused_though_the_config_is_a_path(jobs):
    def script():
        import json
        from pathlib import Path

        from tests.live.recipe import Recipe

        flow = {"topk_ratio": 0.25, "update_interval": 1, "select_strategy": "step", "select_interval": 4}
        zero = {"offload_optimizer": {"device": "cpu"}, "zenflow": flow}
        config = Recipe(stage=3, dtype="bf16", zero=zero).deepspeed_config(1) | {"zero_force_ds_cpu_optimizer": False}
        Path("ds.json").write_text(json.dumps(config | {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}))
        model = base(".")
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config="ds.json")[0]
        engine.save_checkpoint("stock")
        shardwright.attach(engine)
        engine.save_checkpoint("attached")
        return refusal(shardwright.save_model, engine, "final")

    assert jobs.run(script, 1) == ["unsupported"]
    for run in ("attached", "stock"):
        with pytest.raises(shardwright.UnsupportedError, match="ZenFlow"):
            shardwright.export(jobs.folder / run, jobs.folder / "out.safetensors")


def test_an_attached_trainer_warns_and_saves_in_its_own_way_where_we_would_refuse(jobs):
    def script():
        from tests.live.recipe import Recipe
        from tests.live.runs import build

        run = build(
            Recipe("trainer", 3, zero={"stage3_gather_16bit_weights_on_model_save": True}, model="gpt2", steps=1)
        )
        shardwright.attach(run.target)
        run.train()
        with deepspeed.zero.GatheredParameters([bias := run.model.transformer.ln_f.bias], modifier_rank=0):
            bias.data[0] = torch.nan
        run.target.save_model("final")

    outcomes = jobs.attempt(script, 2)
    assert [outcome.error for outcome in outcomes] == ["", ""]
    assert "in its own way, because transformer.ln_f.bias" in outcomes[0].stderr
    assert tensors_in(jobs.folder / "final")["transformer.ln_f.bias"].isnan().sum() == 1
    assert not list(jobs.folder.rglob(".*"))
