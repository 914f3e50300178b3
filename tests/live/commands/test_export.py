"""Exports of fresh runs equal the live engine, bit for bit, in combinations that the stored checkpoints lack."""

import importlib.util

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.truth import differences

EVERYTHING = ("tied", "frozen", "scalar", "unused")
ROUND_ROBIN = {"round_robin_gradients": True}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}  # with bf16 at stage 1, this selects BF16_Optimizer
ADAM = {"exp_avg", "exp_avg_sq"}

LAYOUTS = {
    "round-robin-three-groups": (4, Recipe(stage=2, dtype="bf16", zero=ROUND_ROBIN, groups=3, features=EVERYTHING)),
    "round-robin-stage-1": (4, Recipe(stage=1, dtype="fp16", zero=ROUND_ROBIN, features=EVERYTHING)),
    "round-robin-aligned": (3, Recipe(dtype="bf16", zero=ROUND_ROBIN | {"parameter_alignment": True}, groups=3)),
    "elastic-round-robin": (3, Recipe(zero=ROUND_ROBIN | {"elastic_checkpoint": True}, features=("tied", "frozen"))),
    "frozen-tie-stage-1": (2, Recipe(stage=1, dtype="bf16", features=("tied", "frozen", "frozen_embedding"))),
    "frozen-tie-sub-groups": (
        3,
        Recipe(stage=3, dtype="fp16", zero={"sub_group_size": 100}, features=(*EVERYTHING, "frozen_embedding")),
    ),
    "untied-zero-init": (4, Recipe(stage=3, dtype="bf16", groups=3, features=("zero_init", "frozen", "wrapped"))),
    "bf16-optimizer": (3, Recipe(stage=1, dtype="bf16", config=FP32_GRADIENTS, groups=3, features=("tied", "frozen"))),
    "trainer": (3, Recipe("trainer", 3, "fp16", model="gpt2", features=("tied", "frozen"), micro_batch=2)),
    "accelerate": (3, Recipe("accelerate", 2, "fp16", zero=ROUND_ROBIN, features=EVERYTHING, automatic_names=True)),
    "lightning": (3, Recipe("lightning", 1, "bf16", features=("tied", "frozen", "scalar"))),
}


def saved_truth(jobs, world_size, recipe, step=2):
    return jobs.run(train, world_size, recipe.but(steps=step, save_at=(step,)))[0].saved[step]


def in_fp32(truth):
    """Frozen parameters are widened, which is exact."""
    return {name: value.float() if value.is_floating_point() else value for name, value in truth.weights.items()}


def assert_exports(checkpoint, truth):
    out = checkpoint.parent / "exported"
    shardwright.export(checkpoint, out, optimizer=bool(truth.state), tied="copy")
    assert differences(load_file(out / "model.safetensors"), in_fp32(truth)) == []
    if truth.state:
        state = {f"{key}/{name}": value for name, values in truth.state.items() for key, value in values.items()}
        assert differences(load_file(out / "optimizer.safetensors"), state) == []


@pytest.mark.parametrize(("world_size", "recipe"), LAYOUTS.values(), ids=LAYOUTS)
def test_weights_and_moments(jobs, world_size, recipe):
    truth = saved_truth(jobs, world_size, recipe)
    assert all(state.keys() == ADAM for state in truth.state.values())
    assert truth.state
    assert_exports(jobs.folder / recipe.checkpoint(2), truth)
    checkpoint = shardwright.open_checkpoint(jobs.folder / recipe.out)
    assert (checkpoint.stage, checkpoint.world_size, checkpoint.step) == (recipe.stage, world_size, 2)


@pytest.mark.parametrize(
    ("stage", "optimizer", "options", "states"),
    [
        (2, "Adagrad", {}, {"sum"}),
        (3, "Adagrad", {}, {"sum"}),
        (1, "RMSprop", {"momentum": 0.5, "centered": True}, {"square_avg", "momentum_buffer", "grad_avg"}),
        (3, "AdamW", {"amsgrad": True}, ADAM | {"max_exp_avg_sq"}),
        (2, "NAdam", {}, ADAM),  # it also keeps a scalar, mu_product
        (3, "SGD", {}, set()),
    ],
)
def test_other_optimizers(jobs, stage, optimizer, options, states):
    recipe = Recipe(stage=stage, dtype="bf16", optimizer=optimizer, optimizer_options=options, groups=3)
    truth = saved_truth(jobs, 2, recipe)
    assert {key for state in truth.state.values() for key in state} == states
    assert_exports(jobs.folder / "run", truth)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_save_before_the_first_step(jobs, stage):
    truth = saved_truth(jobs, 2, Recipe(stage=stage, dtype="bf16", features=EVERYTHING), step=0)
    shardwright.export(jobs.folder / "run", jobs.folder / "model.pt")
    exported = torch.load(jobs.folder / "model.pt", weights_only=True)
    assert differences(exported, in_fp32(truth)) == []


def test_bf16_gives_the_weights_that_the_model_ran_with(jobs):
    truth = saved_truth(jobs, 3, Recipe(stage=3, dtype="bf16", features=EVERYTHING))
    shardwright.export(jobs.folder / "run", jobs.folder / "model.safetensors", dtype="bf16")
    exported, live = load_file(jobs.folder / "model.safetensors"), truth.live | truth.frozen
    assert differences({name: exported[name] for name in live}, live) == []
    assert differences(exported["counter"], truth.buffers["counter"]) == []


@pytest.mark.parametrize("stage", [2, 3])
def test_client_state_from_a_module_that_is_gone(jobs, stage):
    module = jobs.folder / "lab_settings.py"
    module.write_text("import enum\nMode = enum.Enum('Mode', 'FAST')\nclass Settings(dict): pass\n")

    def save_with_settings():
        import lab_settings

        run = build(Recipe(stage=stage, steps=1))
        run.train()
        settings = lab_settings.Settings(mode=lab_settings.Mode.FAST)
        settings.weights = torch.ones(3)
        run.engine.save_checkpoint("run", client_state={"settings": settings, "kind": lab_settings.Settings})
        return run.truth()

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(jobs.folder)
        truth = jobs.run(save_with_settings, 2)[0]
    module.unlink()
    assert importlib.util.find_spec("lab_settings") is None
    assert_exports(jobs.folder / "run", truth)
