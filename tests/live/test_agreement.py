"""Every command and an attached resume, given the same faulty save, name the same fault."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import shardwright
from tests.cases import DATA
from tests.live.recipe import Recipe
from tests.live.resuming import attached, flip_a_bit, in_turn, shard, stock, the_error

RECIPE = Recipe("trainer", stage=2, dtype="bf16", steps=2, save_at=(1, 2))
SHARDS = "verify", "inspect", "latest", "export", "reshard", "gather", "resume"


def but(*names):
    return tuple(name for name in SHARDS if name not in names)


def from_step_1(save):
    shutil.copyfile(shard(save.parent / "checkpoint-1", 1), shard(save, 1))


def thin(save):
    shutil.copytree(save, save.with_name("checkpoint-3"))
    shardwright.prune(save.parent, keep=1, thin=True)
    shutil.rmtree(save.with_name("checkpoint-3"))


#: Each fault, its code, and who must report it. The others do not read what it damages.
FAULTS = {
    "a missing shard": (lambda save: shard(save, 1).unlink(), "shards-missing", SHARDS),
    "no model file": (lambda save: next(save.rglob("mp_rank*")).unlink(), "shards-missing", SHARDS),
    "a cut shard": (lambda save: os.truncate(shard(save, 1), 3000), "file-cut", SHARDS),
    "an empty shard": (lambda save: os.truncate(shard(save, 0), 0), "file-empty", SHARDS),
    "zeros": (lambda save: shard(save, 1).write_bytes(bytes(shard(save, 1).stat().st_size)), "file-zeroed", SHARDS),
    "a shard of another step": (from_step_1, "shards-mixed", SHARDS),
    "a flipped bit": (lambda save: flip_a_bit(shard(save, 1)), "checksum-mismatch", but("inspect", "export")),
    "a cut trainer_state": (lambda save: os.truncate(save / "trainer_state.json", 100), "file-corrupt", but("export")),
    "a cut scheduler": (lambda save: os.truncate(save / "scheduler.pt", 300), "file-cut", but("export")),
    "no trainer_state": (
        lambda save: (save / "trainer_state.json").unlink(),
        "trainer-state-missing",
        but("export", "gather"),
    ),
    "thinned": (thin, "thinned", [each for each in SHARDS if each != "export"]),  # its weights are whole
}


def refusal(command, *args, **options):
    try:
        command(*args, **options)
    except shardwright.ShardwrightError as error:
        return error.code
    return None


def chief(result):
    return next((each.code for each in result.findings if each.leaves != "resuming"), None)


def verdicts(save):
    out = save.parent.with_name(f"{save.parent.name}-out")
    return {
        "verify": chief(shardwright.verify(save)),
        "inspect": chief(shardwright.inspect(save)),
        "latest": newest_skipped(save),
        "export": refusal(shardwright.export, save, out / "model.safetensors"),
        "reshard": refusal(shardwright.reshard, save, out / "resharded", world_size=3),
        "gather": refusal(shardwright.gather, save, out / "gathered"),
    }


def newest_skipped(save):
    return next((each.finding.code for each in shardwright.latest(save.parent).skipped), None)


@pytest.mark.parametrize("saver", [attached, stock])
def test_damage(jobs, saver):
    jobs.run(in_turn, 2, saver(RECIPE))
    saves = {}
    for number, (name, (damage, _, _)) in enumerate(FAULTS.items()):
        run = shutil.copytree(jobs.folder / "run", jobs.folder / str(number))
        damage(saves.setdefault(name, run / "checkpoint-2"))
        if name == "thinned":  # `latest` needs a whole one to fall back on
            shutil.rmtree(run / "checkpoint-1")
            shutil.copytree(jobs.folder / "run/checkpoint-1", run / "checkpoint-1")
    ranks = jobs.run(
        in_turn, 2, *(attached(RECIPE.but(resume=str(save), save_at=(), steps=3)) for save in saves.values())
    )

    found, expected = {}, {}
    for turn, (name, (_, code, who)) in enumerate(FAULTS.items()):
        said = verdicts(saves[name]) | {"resume": the_error(ranks, turn).code}
        found[name], expected[name] = {each: said[each] for each in who}, dict.fromkeys(who, code)
    assert found == expected


def as_zenflow(save):
    for file in save.rglob("*model_states.pt"):
        state = torch.load(file, weights_only=False)
        state["ds_config"]["zero_optimization"]["zenflow"] = {}
        torch.save(state, file)


def as_adafactor(save):
    for file in save.rglob("*optim_states.pt"):
        state = torch.load(file, weights_only=False)
        state["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"][0]["beta2_decay"] = -0.8
        torch.save(state, file)


@pytest.mark.parametrize(("change", "word"), [(as_zenflow, "ZenFlow"), (as_adafactor, "Adafactor")])
def test_what_cannot_be_read_or_cut_again(jobs, change, word):
    recipe = RECIPE.but(stage=3)
    jobs.run(in_turn, 2, stock(recipe))
    change(save := jobs.folder / "run/checkpoint-2")
    ranks = jobs.run(in_turn, 1, attached(recipe.but(resume=str(save), steps=3)))
    with pytest.raises(shardwright.UnsupportedError, match=word) as caught:
        shardwright.reshard(save, jobs.folder / "out", world_size=1)
    assert (the_error(ranks, 0).cause, the_error(ranks, 0).code) == (caught.value.cause, caught.value.code)

    unreadable = change is as_zenflow  # either resumes at its own layout, so both are whole
    for result in (shardwright.verify(save), shardwright.inspect(save)):
        assert [each.cause for each in result.findings if each.code == "unsupported"] == [
            caught.value.cause
        ] * unreadable
    assert refusal(shardwright.export, save, jobs.folder / "out.safetensors") == ("unsupported" if unreadable else None)
    assert any(word in note for note in shardwright.gather(save, jobs.folder / "whole").notes) == unreadable
    assert Path(shardwright.latest(save.parent).path) == save


def test_a_released_save_resumes(jobs):
    run = shutil.copytree(DATA / "released-1/trainer", jobs.folder / "run")
    recipe = Recipe("trainer", dtype="bf16", model="gpt2", global_batch=4, steps=4, resume=True)
    ours, theirs = jobs.run(in_turn, 2, attached(recipe), stock(recipe))[0]
    assert f"Loaded {run.name}/checkpoint-3/global_step3" in ours.log
    assert list(ours.losses) == [4]
    assert (ours.losses, ours.end.differences(theirs.end)) == (theirs.losses, [])
