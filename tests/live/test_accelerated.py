"""The settings of jobs on GPUs. On the CPU the same jobs run, with no pinned memory and no second stream."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from tests.live import devices
from tests.live.recipe import Recipe
from tests.live.resuming import assert_continues, attached, in_turn, stock
from tests.live.runs import build
from tests.live.truth import differences

LONG = 900  # the first job compiles
COMPILES = devices.KIND == "cuda" or os.environ.get("SHARDWRIGHT_TEST_COMPILED")
compiled = pytest.mark.skipif(not COMPILES, reason="takes minutes to compile")

PINNED = {"device": "cpu", "pin_memory": True}
OVERLAP = {"overlap_comm": True, "reduce_bucket_size": 500}  # several buckets, so that reductions do overlap
BASE = Recipe(dtype="bf16", features=("tied", "frozen"), steps=5, save_at=(2,))
#: DeepSpeed's CPU kernel multiplies up the betas' powers step by step, but calls `pow` after any resume. For these
#: betas both are exact, so the two runs can be compared bit for bit.
EXACT = BASE.but(optimizer_options={"betas": (0.5, 0.75)})
FUSED, OFFLOADED = EXACT.but(optimizer="FusedAdam"), EXACT.but(optimizer="DeepSpeedCPUAdam")
#: The first steps overflow, and after those the scale doubles every other step.
SCALING = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1, "loss_scale_window": 2}}
SCALED = BASE.but(dtype="fp16", config=SCALING, steps=12, save_at=(8,))
RECIPES = {
    "FusedAdam-2": FUSED.but(stage=2),
    "offload-2": OFFLOADED.but(stage=2, zero={"offload_optimizer": PINNED, **OVERLAP}),
    "FusedAdam-3": FUSED.but(stage=3, zero=OVERLAP),
    "offload-3": OFFLOADED.but(stage=3, zero={"offload_optimizer": PINNED, "offload_param": PINNED}),
    "overlap_comm-2": BASE.but(stage=2, zero=OVERLAP),
    "loss-scaling-2": SCALED.but(stage=2),
    "loss-scaling-3": SCALED.but(stage=3),
    "zero.Init": BASE.but(stage=3, zero=OVERLAP, features=("tied", "frozen", "zero_init")),
}
CASES = [
    pytest.param(recipe, id=name, marks=pytest.mark.wide if recipe.optimizer == "AdamW" else compiled)
    for name, recipe in RECIPES.items()
]


def final_model(run):
    """Also checks that the job is what its recipe asks for."""
    engine = run.engine
    assert engine.device.type == devices.KIND
    assert type(engine.basic_optimizer).__name__ == run.recipe.optimizer
    shardwright.save_model(engine, f"{run.recipe.out}-model", dtype="fp32")


@pytest.mark.parametrize("ranks", [1, 2])  # so that a machine with one GPU tries both NCCL and gloo
@pytest.mark.parametrize("recipe", CASES)
def test_saves_resumes_and_exports_are_the_unbroken_run(jobs, recipe, ranks):
    (step,) = recipe.save_at
    direct, background = recipe.but(out="direct"), recipe.but(out="background")
    turns = [stock(recipe), attached(direct, after=final_model), attached(background, background=True)]
    turns += [attached(each.but(resume=True, save_at=())) for each in (recipe, direct, background)]
    elsewhere = background.but(stage=5 - recipe.stage, zero={}, optimizer="AdamW", features=BASE.features)
    turns += [attached(elsewhere.but(resume=True, save_at=()))]
    for unbroken, first, second, *resumes, moved in jobs.run(in_turn, ranks, *turns, timeout=LONG):
        saved = unbroken.saved[step]
        assert first.losses == second.losses == unbroken.losses
        for resumed in resumes:
            assert_continues(resumed, unbroken, step)
        # Another optimizer has other settings, and only zero.Init makes buffers in 16 bits.
        assert moved.start.differences(saved, ignore=("groups", "buffers/positions")) == []
        assert torch.equal(*(truth.buffers["positions"].bfloat16() for truth in (moved.start, saved)))
        assert moved.losses[step + 1] == pytest.approx(unbroken.losses[step + 1], rel=0.02)
    if recipe.dtype == "fp16":
        assert 0 < saved.counters["skipped_steps"] < step

    assert shardwright.verify(jobs.folder / "background").ok
    shardwright.export(jobs.folder / "background", jobs.folder / "export")
    for folder, truth in (("export", saved), ("direct-model", unbroken.end)):
        found = load_file(jobs.folder / folder / "model.safetensors")
        assert differences({name: found[name] for name in truth.masters}, truth.masters) == []


@pytest.mark.wide
@pytest.mark.parametrize("stage", [2, 3])
def test_the_final_model_after_lightning_has_moved_it_to_the_host(jobs, stage):
    def script():
        from lightning.pytorch.strategies import DDPStrategy

        run = build(BASE.but(framework="lightning", stage=stage, dtype="fp32", steps=2, save_at=()))
        run.train()
        masters = run.truth().masters
        DDPStrategy.teardown(run.target.strategy)  # what `fit` ends with where no shim is applied
        shardwright.save_model(run.target, "model")
        return masters

    masters = jobs.run(script, 2)[0]
    found = load_file(jobs.folder / "model/model.safetensors")
    assert differences({name: found[name] for name in masters}, masters) == []


@pytest.mark.wide
def test_the_selftest_with_a_rank_for_each_device(jobs):
    """Under the real launcher, with no shim."""
    ranks = torch.cuda.device_count() if devices.KIND == "cuda" else 1
    zero = {"stage": 3, "overlap_comm": True}
    Path(jobs.folder, "ds.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": "auto"}}))
    (outcome,) = jobs.torchrun(["-m", "shardwright.selftest", "trial", "--config", "ds.json"], ranks).wait()
    assert "All checks passed" in outcome.stdout, outcome.describe()
    assert {"cuda": "nccl", "cpu": "gloo"}[devices.KIND] in outcome.stdout


def test_ranks_are_on_the_chosen_device(jobs):
    def place():
        run = build(Recipe())
        return str(dist.get_backend()), run.engine.device, next(run.model.parameters()).device

    gpus = torch.cuda.device_count() if devices.KIND == "cuda" else 0
    own = [torch.device("cuda", rank % gpus) if gpus else torch.device("cpu") for rank in range(2)]
    assert jobs.run(place, 2, nodes=["a", "b"]) == [("nccl" if gpus > 1 else "gloo", each, each) for each in own]
