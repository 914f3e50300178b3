"""Saves under each framework: the losses of an unbroken run, in files that stock DeepSpeed loads."""

import pytest

from tests.live.recipe import FRAMEWORKS, Recipe
from tests.live.runs import train
from tests.live.saving import attached, check_manifest, scratch, visible


def tag_folder(recipe, step):
    tags = {"engine": "", "trainer": f"global_step{step}", "accelerate": "pytorch_model", "lightning": "checkpoint"}
    return f"{recipe.checkpoint(step)}/{tags[recipe.framework]}"


def start_afresh():
    """Accelerate and transformers keep a run's settings in globals."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


def in_turn(*runs):
    """Several runs in one job."""
    import shardwright

    results = []
    for recipe, before in runs:
        results.append(train(recipe, before=before))
        shardwright.wait()
        start_afresh()
    return results


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(jobs, framework, stage):
    features = ("tied", "frozen", *(("dropout",) if framework in ("trainer", "accelerate") else ()))
    base = Recipe(framework, stage, "bf16", features=features, epoch_steps=2, steps=4)
    direct, background = (base.but(out=out, save_at=(2,)) for out in ("direct", "background"))
    stock, *saving = jobs.run(in_turn, 2, (base, None), (direct, attached()), (background, attached(background=True)))[
        0
    ]
    for recipe, run in zip((direct, background), saving, strict=True):
        assert run.losses == stock.losses
        manifest = check_manifest(jobs.folder / tag_folder(recipe, 2))
        assert (manifest["step"], manifest["world_size"], manifest["framework"]) == (2, 2, framework)
        assert scratch(jobs.folder / recipe.out) == []

    loads = ((direct, None), (background, None), (background, attached()))
    runs = [(recipe.but(resume=True, save_at=()), before) for recipe, before in loads]
    for resumed in jobs.run(in_turn, 2, *runs)[0]:
        assert resumed.start.differences(saving[0].saved[2]) == []
        assert resumed.losses == {step: stock.losses[step] for step in (3, 4)}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_private_disk_is_committed_and_rotated(jobs, framework):
    automatic = framework == "accelerate"
    recipe = Recipe(framework, 2, steps=3, save_at=(1, 2, 3), keep=2, automatic_names=automatic)
    jobs.run(train, 2, recipe, before=attached(background=True), nodes=["a", "b"])
    if framework == "lightning":  # it sends every rank to rank 0's absolute path
        assert visible(jobs.folder / "a/run") == ["step=2.ckpt", "step=3.ckpt"]
        return
    manifests = []
    for rank, node in enumerate("ab"):
        folder = jobs.folder / node / tag_folder(recipe, 3)
        manifests.append(check_manifest(folder, complete=False))
        assert (folder.parent / "latest").read_text() == folder.name
        assert (folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").exists()
        assert not (folder / f"zero_pp_rank_{1 - rank}_mp_rank_00_optim_states.pt").exists()
        if framework != "engine":
            kept = [path.name for path in (jobs.folder / node / recipe.checkpoint(step) for step in (2, 3))]
            assert visible(folder.parent.parent) == kept
            assert (folder.parent / ("scheduler.bin" if automatic else "trainer_state.json")).exists()
        assert scratch(jobs.folder / node) == []
    assert manifests[0] == manifests[1]


def test_trainers_gathered_weights_are_part_of_the_commit(jobs):
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    recipe = Recipe("trainer", 3, "bf16", zero, model="gpt2", steps=2, save_at=(1,))
    runs = [(recipe, attached(background=True)), (recipe.but(seed=3), attached())]  # the second replaces the first
    jobs.run(in_turn, 2, *runs)
    assert "model.safetensors" in check_manifest(jobs.folder / tag_folder(recipe, 1))["beside"]
    assert scratch(jobs.folder) == []
