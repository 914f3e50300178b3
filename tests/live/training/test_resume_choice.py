"""Which save a resume takes, and what each framework then makes of its own files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.live.recipe import FRAMEWORKS, Recipe
from tests.live.resuming import (
    assert_continues,
    attached,
    flip_a_bit,
    in_turn,
    logged,
    on_rank_0,
    shard,
    snapshot,
    stock,
    the_error,
)


@pytest.mark.parametrize(
    ("framework", "saver"), [*zip(FRAMEWORKS, (attached, stock) * 2, strict=True), ("engine", stock)]
)
@pytest.mark.sample(2)
def test_an_automatic_resume_falls_back_and_a_named_one_fails(jobs, framework, saver):
    recipe = Recipe(framework, steps=5, save_at=(2, 3, 4, 5), automatic_names=framework == "accelerate")
    folder = {step: Path(recipe.checkpoint(step)) for step in recipe.save_at}

    def damage():
        flip_a_bit(shard(folder[3], 1))
        shard(folder[4], 1).write_bytes(shard(folder[4], 1).read_bytes()[:-100])
        shard(folder[5], 0).unlink()

    again = recipe.but(save_at=(), automatic_names=True)
    named = [attached(again.but(resume=str(folder[step]))) for step in (3, 4, 5)]
    ranks = jobs.run(in_turn, 2, saver(recipe), on_rank_0(damage), attached(again.but(resume=True)), *named)
    unbroken, _, resumed, *_ = ranks[0]
    assert_continues(resumed, unbroken, 2)
    for turn, step in enumerate((3, 4, 5), 3):
        assert f"{folder[step]}: " in [line for line in resumed.log.splitlines() if "Skipped" in line][5 - step]
        assert str(folder[step]) in the_error(ranks, turn).file
    assert [the_error(ranks, turn).code for turn in (3, 4, 5)] == ["checksum-mismatch", "file-cut", "shards-missing"]


def test_latest_rolls_back_and_a_run_with_no_whole_save_does_not_start_afresh(jobs):
    recipe = Recipe(steps=3, save_at=(1, 2, 3))
    again, run = attached(recipe.but(resume=True, save_at=())), jobs.folder / "run"
    turns = [attached(recipe), on_rank_0((run / "latest").write_text, "global_step1\r\n"), again]
    turns += [on_rank_0((run / "latest").write_text, "gone"), on_rank_0(shutil.rmtree, run / "global_step3"), again]
    turns += [on_rank_0(lambda: [shard(tag, 1).unlink() for tag in run.glob("global_step*")]), again]
    ranks = jobs.run(in_turn, 2, *turns)
    assert_continues(ranks[0][2], ranks[0][0], 1)
    assert_continues(ranks[0][5], ranks[0][0], 2)
    assert "Skipped run/gone, which latest names" in ranks[0][5].log
    assert the_error(ranks, 7).code == "no-whole-save"


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_run_that_went_back_resumes_from_what_it_saved_last(jobs, framework):
    """As it would without Shardwright, although the branch that it left has a later step."""
    recipe = Recipe(framework, steps=3, save_at=(1, 3), automatic_names=True)

    def save(run):
        if framework == "accelerate":
            run.target.project_configuration.iteration = 4
            run.target.save_state()

    back = recipe.but(resume=recipe.checkpoint(1), steps=2, save_at=(2,) * (framework == "lightning"))
    turns = attached(recipe), attached(back, after=save), attached(recipe.but(resume=True, save_at=()))
    _, branch, resumed = jobs.run(in_turn, 1, *turns)[0]
    assert resumed.start.differences(branch.end) == []
    assert "is at a later step" in resumed.log


def test_tags_may_be_nested_empty_or_whole_paths(jobs):
    recipe = Recipe(steps=1, save_at=(1,), save_options={"tag": "a/b"})

    def load(run):
        calls = [("run", None), ("run", "a/b"), ("run/a/b", ""), ("elsewhere", Path("run/a/b").absolute())]
        return [Path(run.engine.load_checkpoint(*call)[0]).parent.resolve() for call in calls]

    assert jobs.run(in_turn, 1, attached(recipe, after=load))[0][0].extra == [jobs.folder / "run/a/b"] * 4


def test_shards_of_two_saves_under_one_name_are_refused_and_a_stale_manifest_is_not(jobs):
    recipe = Recipe(steps=2, save_at=(2,), save_options={"tag": "global_step"})
    older = recipe.but(steps=1, save_at=(1,))

    def mix(run):
        shutil.copy(shard(Path("old"), 1), shard(Path(run), 1))

    turns = [stock(older.but(out="old")), attached(recipe.but(out="ours")), stock(recipe.but(out="stock"))]
    turns += [on_rank_0(mix, "ours"), on_rank_0(mix, "stock"), attached(older), stock(recipe.but(steps=3))]
    turns += [attached(recipe.but(resume=f"{run}/global_step", steps=3)) for run in ("ours", "stock", "run")]
    ranks = jobs.run(in_turn, 2, *turns)
    assert the_error(ranks, 7).code == "shards-mixed"
    assert the_error(ranks, 8).code == "shards-mixed"
    assert_continues(ranks[0][9], ranks[0][6], 2)
    assert "manifest is out of date" in ranks[0][9].log


def test_an_accelerators_two_models_load_from_one_save(jobs):
    def work():
        from accelerate import Accelerator, DeepSpeedPlugin

        import shardwright

        plugins = {name: DeepSpeedPlugin(hf_ds_config=Recipe().deepspeed_config(1)) for name in "ab"}
        accelerator, engines, outputs = Accelerator(deepspeed_plugins=plugins), [], []
        shardwright.attach(accelerator)
        for name in plugins:
            accelerator.state.select_deepspeed_plugin(name)
            model = torch.nn.Linear(5, 1)
            engines.append(accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0])
        for folder in ("old", "new"):
            for engine in engines:
                engine.backward(engine(torch.ones(5)).sum())
                engine.step()
            accelerator.save_state(folder)
            outputs.append([engine(torch.ones(5)).item() for engine in engines])
        accelerator.load_state("old")
        assert [engine(torch.ones(5)).item() for engine in engines] == outputs[0] != outputs[1]
        shutil.copytree("old/pytorch_model_1", "new/pytorch_model_1", dirs_exist_ok=True)
        return logged(lambda: accelerator.load_state("new")).error.code

    assert jobs.run(work, 1) == ["shards-mixed"]


def test_trainer_skips_checkpoints_whose_own_files_are_torn(jobs):
    recipe = Recipe("trainer", features=("tied", "dropout"), steps=5, save_at=(1, 2, 3, 4))

    def damage():
        Path("run/checkpoint-9").mkdir()
        Path("run/checkpoint-4/trainer_state.json").unlink()
        Path("run/checkpoint-3/trainer_state.json").write_text('{"global_step": 3')
        flip_a_bit(Path("run/checkpoint-2/rng_state_1.pth"))

    again = recipe.but(resume=True, save_at=())
    ranks = jobs.run(in_turn, 2, stock(recipe), on_rank_0(damage), attached(again), attached(again.but(out="new")))
    assert_continues(ranks[0][2], ranks[0][0], 1)
    assert ranks[0][2].log.count("Skipped") == 4
    assert isinstance(the_error(ranks, 3), ValueError)  # as from Trainer, for the scripts that catch it
    assert "No valid checkpoint found" in str(the_error(ranks, 3))


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
@pytest.mark.sample(1)
def test_random_generators_are_restored_at_another_world_size_and_the_save_is_not_changed(jobs, framework):
    """Stock passes over a missing file in silence, and one process looks for it under another name."""
    recipe = Recipe(framework, features=("tied", "dropout"), micro_batch=4, global_batch=24, steps=2, save_at=(2,))

    def first_draw(target):
        def note(module, inputs):
            draws.append(torch.get_rng_state())

        draws = target.draws = []
        torch.nn.modules.module.register_module_forward_pre_hook(note)

    saved = jobs.run(in_turn, 2, attached(recipe, after=lambda run: torch.get_rng_state()))
    before = snapshot(jobs.folder)
    again = attached(recipe.but(resume=True, steps=3), before=first_draw, after=lambda run: run.target.draws[0])
    for world_size in (1, 3):
        for rank, (resumed,) in enumerate(jobs.run(in_turn, world_size, again)):
            assert torch.equal(resumed.extra, saved[rank % 2][0].extra)
    assert snapshot(jobs.folder) == before


def test_a_changed_global_batch_is_reported_with_the_setting_that_keeps_it(jobs):
    settings = {
        "engine": "train_micro_batch_size_per_gpu to 3 and gradient_accumulation_steps to 4",
        "trainer": "per_device_train_batch_size to 3 and gradient_accumulation_steps to 4",
        "accelerate": "batch_size to 3 and gradient_accumulation_steps to 4",
        "lightning": "batch_size to 3 and accumulate_grad_batches to 4",
    }
    recipes = [Recipe(name, out=name, micro_batch=3, steps=1, save_at=(1,)) for name in FRAMEWORKS]
    jobs.run(in_turn, 2, *map(stock, recipes))
    halved = [attached(recipe.but(resume=True, global_batch=6, steps=2)) for recipe in recipes]
    for name, resumed in zip(FRAMEWORKS, jobs.run(in_turn, 1, *halved)[0], strict=True):
        assert "The global batch changes from 12 to 6 samples" in resumed.log
        assert settings[name] in resumed.log


def test_trainer_takes_its_micro_batch_from_the_arguments_and_wrappers_keep_their_signatures(jobs):
    def signatures(run):
        import inspect

        names = inspect.signature(run.engine.load_checkpoint).parameters, inspect.signature(run.target.train).parameters
        return [*names[0], *names[1]]

    recipe = Recipe("trainer", steps=3, save_at=(1,))
    again = attached(recipe.but(resume=True, micro_batch=2, save_at=()), after=signatures)
    unbroken, resumed = jobs.run(in_turn, 2, stock(recipe), again)[0]
    assert resumed.losses == pytest.approx({step: unbroken.losses[step] for step in (2, 3)}, rel=1e-5)
    assert {"load_module_strict", "resume_from_checkpoint"} <= set(resumed.extra)
    assert json.loads((jobs.folder / "run/checkpoint-1/trainer_state.json").read_text())["train_batch_size"] == 6


def test_lightning_starts_afresh_only_when_there_is_no_last_and_keeps_its_place_in_a_later_epoch(jobs):
    recipe = Recipe("lightning", stage=3, automatic_names=True, resume=True, seed=0, steps=8, save_at=(6,))
    again = attached(recipe.but(seed=1, save_at=()), after=lambda run: run.target.ckpt_path)
    unbroken, resumed = jobs.run(in_turn, 2, attached(recipe), again)[0]
    assert "nothing was loaded" in unbroken.log
    assert_continues(resumed, unbroken, 6)
    assert resumed.extra == str(jobs.folder / "run/last.ckpt")


def test_lightning_shuffles_as_the_unbroken_run_did_when_workers_fetch_ahead(jobs):
    """Without help they start before the sampler knows the epoch, and feed the first one's order again."""

    def shuffle(trainer):
        fit = trainer.fit

        def fit_shuffled(model, loader, **options):
            fit(model, DataLoader(loader.dataset, loader.batch_size, shuffle=True, num_workers=1), **options)

        trainer.fit = fit_shuffled

    recipe = Recipe("lightning", epoch_steps=2, steps=4, save_at=(2, 3))
    again = [attached(recipe.but(resume=recipe.checkpoint(step), save_at=()), before=shuffle) for step in (2, 3)]
    unbroken, at_the_start, in_the_middle = jobs.run(in_turn, 1, attached(recipe, before=shuffle), *again)[0]
    assert_continues(at_the_start, unbroken, 2)
    assert_continues(in_the_middle, unbroken, 3)
