"""Resuming a bare engine whose layout, groups or parameters are not those that were saved."""

import re
import shutil
import sys

import pytest
import torch

import shardwright
from tests.live.recipe import Recipe
from tests.live.releases import DEEPSPEED
from tests.live.resuming import attached, flip_a_bit, in_turn, logged, shard, stock, the_error

ODD = ("tied", "frozen", "scalar")
LAYOUTS = {
    "stage 1": {"stage": 1},
    "round robin": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "aligned": {"stage": 2, "zero": {"parameter_alignment": True}},
    "elastic": {"stage": 2, "zero": {"elastic_checkpoint": True}},
    "fp32 gradients": {"stage": 1, "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "sub-groups": {"stage": 3, "zero": {"sub_group_size": 200}},
    # Under zero.Init, DeepSpeed 0.16 cannot train the bias of a frozen weight.
    "zero.Init": {"stage": 3, "features": (*ODD, "zero_init")} if DEEPSPEED >= (0, 17) else {"stage": 3},
}


def known(layouts):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    settings = set(DeepSpeedZeroConfig.model_fields)
    if DEEPSPEED < (0, 20):  # its own elastic save fails on the step count of today's torch
        settings.remove("elastic_checkpoint")
    return {name: layout for name, layout in layouts.items() if layout.get("zero", {}).keys() <= settings}


@pytest.mark.slow
def test_every_layout_loads_into_others(jobs):
    """Stock DeepSpeed scrambles some of these pairs without a word, and refuses the rest."""
    base = Recipe(dtype="bf16", features=ODD, groups=3, steps=2, save_at=(2,))
    layouts = jobs.run(known, 1, LAYOUTS, join_group=False)[0]
    recipes = [base.but(out=name, **layout) for name, layout in layouts.items()]
    saved = jobs.run(in_turn, 2, *map(stock, recipes))[0]
    for world_size, shift in ((2, 1), (3, 3), (1, 5)):
        targets = recipes[shift:] + recipes[:shift]
        loads = [new.but(resume=old.out, save_at=(), steps=3) for old, new in zip(recipes, targets, strict=True)]
        for load, before, after in zip(
            loads, saved, jobs.run(in_turn, world_size, *map(attached, loads))[0], strict=True
        ):
            # zero.Init leaves buffers in fp32, where the engine would cast them.
            assert after.start.differences(before.end, ignore=["buffers/positions"]) == [], (load, world_size)
            assert torch.equal(*(truth.buffers["positions"].bfloat16() for truth in (after.start, before.end)))
            assert after.end.counters["optimizer_step"] == 3


def test_the_second_copy_that_hpz_keeps_is_of_the_loaded_weights(jobs):
    hpz = {"features": ("tied", "zero_init"), "zero": {"zero_hpz_partition_size": 2}}
    recipe = Recipe(stage=3, model="gpt2", steps=3, save_at=(2,), **hpz)
    (unbroken,) = jobs.run(in_turn, 2, stock(recipe))[0]  # a process can set up hpZ only once
    (resumed,) = jobs.run(in_turn, 2, attached(recipe.but(resume=recipe.out, save_at=())))[0]
    assert resumed.losses == {3: unbroken.losses[3]}


def test_other_optimizers_precisions_and_a_save_before_the_first_step(jobs):
    base = Recipe(stage=3, steps=2, save_at=(0, 2))
    recipes = [
        base.but(out="sgd", optimizer="SGD", optimizer_options={"momentum": 0.9}),
        base.but(out="nadam", optimizer="NAdam"),
        base.but(
            out="fp16",
            dtype="fp16",
            config={"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}},
            steps=4,
            save_at=(4,),
        ),
    ]
    sgd, nadam, fp16 = jobs.run(in_turn, 2, *map(attached, recipes))[0]
    assert fp16.end.counters["skipped_steps"]
    loads = [each.but(stage=2, resume=True, save_at=(), steps=5) for each in recipes]
    loads += [loads[1].but(resume="nadam/global_step0"), loads[2].but(dtype="bf16", config={})]
    resumed = jobs.run(in_turn, 1, *map(attached, loads))[0]
    for after, before in zip(resumed, (sgd.end, nadam.end, fp16.end, nadam.saved[0]), strict=False):
        assert after.start.differences(before) == []
    assert resumed[4].start.differences(fp16.end, ignore=["live", "buffers/positions", "counters/loss_scale"]) == []
    assert resumed[4].start.differences(fp16.end, ignore=["masters", "state"]) != []


def with_groups(arrange, turn):
    """The turn, with the optimizer's groups as `arrange` makes them from the usual ones."""

    def run():
        inner = torch.optim.AdamW.__init__
        torch.optim.AdamW.__init__ = lambda self, groups, **options: inner(self, arrange(groups), **options)
        try:
            return turn()
        finally:
            torch.optim.AdamW.__init__ = inner

    return run


def backwards(groups):
    return [group | {"params": group["params"][::-1]} for group in reversed(groups)]


@pytest.mark.parametrize("framework", ["engine", "accelerate", "lightning"])
def test_reordered_groups_keep_their_own_state_settings_and_schedule(jobs, framework):
    recipe = Recipe(framework, steps=4, save_at=(2,))
    again = attached(recipe.but(resume=True, save_at=()))
    unbroken, resumed = jobs.run(in_turn, 2, attached(recipe), with_groups(backwards, again))[0]
    assert resumed.start.differences(unbroken.saved[2], ignore=["groups"]) == []
    assert resumed.start.groups == unbroken.saved[2].groups[::-1]
    assert resumed.rates == {step: unbroken.rates[step][::-1] for step in (3, 4)}
    assert resumed.losses == pytest.approx({step: unbroken.losses[step] for step in (3, 4)}, rel=1e-5)


def test_a_group_that_is_split_off_keeps_the_jobs_settings_and_the_schedules_place(jobs):
    def split(groups):
        matrices = groups[0]["params"]
        return [
            groups[0] | {"params": matrices[1:]},
            groups[1],
            {"params": matrices[:1], "lr": 0.5, "weight_decay": 0.3},
        ]

    recipe = Recipe(steps=4, save_at=(2,))
    again = with_groups(split, attached(recipe.but(resume=True, save_at=())))
    unbroken, resumed = jobs.run(in_turn, 1, attached(recipe), again)[0]
    assert resumed.start.differences(unbroken.saved[2], ignore=["groups"]) == []
    assert [group["weight_decay"] for group in resumed.start.groups] == [0.1, 0.0, 0.3]
    for step in (3, 4):
        assert resumed.rates[step] == pytest.approx([*unbroken.rates[step], 50 * unbroken.rates[step][0]])


@pytest.mark.parametrize("stage", [2, 3])
def test_newly_unfrozen_parameters_get_fresh_state_only_on_request(jobs, stage):
    frozen = Recipe(stage=stage, features=("tied", "frozen"), steps=2, save_at=(2,))
    thawed = frozen.but(features=("tied",), resume=True, save_at=(), steps=3)
    colder = thawed.but(features=("tied", "frozen", "frozen_embedding"))
    merged = with_groups(lambda groups: [{"params": groups[0]["params"] + groups[1]["params"]}], attached(colder))
    ranks = jobs.run(in_turn, 2, attached(frozen), attached(thawed), attached(thawed, fresh_state=True), merged)
    saved, _, fresh, refrozen = ranks[0]
    assert "blocks.1.up.weight" in str(the_error(ranks, 1))
    assert "fresh_state=True" in str(the_error(ranks, 1))

    assert "Fresh optimizer state" in fresh.log
    for name, weight in fresh.start.masters.items():
        assert torch.equal(weight, saved.end.weights[name])
        for kind, value in fresh.start.state[name].items():
            assert torch.equal(value, saved.end.state[name][kind]) if name in saved.end.state else not value.any()
    assert not torch.equal(fresh.end.masters["mix"], fresh.start.masters["mix"])

    assert torch.equal(refrozen.start.frozen["embed.weight"], saved.end.masters["embed.weight"])
    assert "Dropped the optimizer state of embed.weight" in refrozen.log
    assert "keeps the job's settings" in refrozen.log


def load_with(recipe, **options):
    """A turn that only loads. Its result is the state before, the state after and what the call returned."""

    def load():
        import shardwright
        from tests.live.runs import build

        run = build(recipe.but(seed=1))
        shardwright.attach(run.engine)
        before = run.truth()
        try:
            returned = run.engine.load_checkpoint(recipe.out, **options)
        except shardwright.ShardwrightError as error:
            error.changed = run.truth().differences(before)
            raise
        return before, run.truth(), returned

    return lambda: logged(load)


def test_the_options_of_load_checkpoint_keep_their_meaning(jobs):
    client = {"client_state": {"epoch": 7, "seen": torch.arange(3), "range": range(4)}}
    flat = Recipe(stage=2, features=("tied", "frozen"), steps=2, save_at=(2,), out="flat", save_options=client)
    cut = flat.but(stage=3, out="cut")
    lean = flat.but(out="lean", save_options={"exclude_frozen_parameters": True})
    saved, saved_cut, _ = (ran.end for ran in jobs.run(in_turn, 2, attached(flat), attached(cut), attached(lean))[0])
    turns = [
        load_with(flat),
        load_with(flat.but(stage=3), load_optimizer_states=False),
        load_with(cut.but(stage=1), load_module_only=True),
        load_with(flat, load_module_only=True),
        load_with(cut.but(stage=0), load_module_only=True),
        load_with(lean, load_module_strict=False),
        load_with(lean),
        load_with(flat.but(features=("frozen",))),
        load_with(cut.but(stage=0)),
        load_with(flat.but(out="nowhere")),
        load_with(flat, tag="global_step9"),
    ]
    ranks = jobs.run(in_turn, 3, *turns)
    whole, *weights_only = (ran.result for ran in ranks[0][:5])
    path, state = whole[2]
    assert path == "flat/global_step2/mp_rank_00_model_states.pt"
    assert (state["epoch"], state["seen"].tolist(), state["range"]) == (7, [0, 1, 2], range(4))
    for (_, after, (path, _)), step in zip(weights_only, (2, 0, 0, 0), strict=True):
        truth = saved if path.startswith("flat") else saved_cut
        assert after.differences(truth, ignore=["state", "counters", "groups"]) == []
        assert (after.state, after.counters["step"]) == ({}, step)

    before, after, _ = ranks[0][5].result
    assert (
        after.differences(saved, ignore=["frozen"])
        == before.differences(after, ignore=["m", "s", "l", "b", "c", "g"])
        == []
    )
    for turn, words in ((6, "load_module_strict=False"), (7, "head.weight"), (8, "no ZeRO optimizer")):
        assert words in str(the_error(ranks, turn))
        assert ranks[0][turn].error.changed == []
    assert ranks[0][9].result[2] == (None, None)
    assert "flat/global_step9: is not on any node" in str(the_error(ranks, 10))


def test_a_flipped_bit_is_found_although_no_rank_reads_its_whole_record(jobs):
    """The ranks of a small job add up their partial checksums. Those of a large one check whole files first."""

    def as_a_large_job():
        from shardwright.backends.deepspeed import direct_load as direct

        direct._MAX_TO_SETTLE = 1

    recipes = [Recipe(stage=stage, out=f"stage{stage}", steps=2, save_at=(1, 2)) for stage in (2, 3)]
    saved, _ = jobs.run(in_turn, 1, *map(stock, recipes))[0]
    files = [shard(jobs.folder / recipe.checkpoint(2), 0) for recipe in recipes]
    for file in files:
        flip_a_bit(file)
    named = [attached(recipe.but(resume=recipe.checkpoint(2))) for recipe in recipes]
    ranks = jobs.run(in_turn, 3, *named, as_a_large_job, attached(recipes[0].but(resume=True, steps=1)))
    for turn, file in enumerate(files):
        error = the_error(ranks, turn)
        assert (error.code, error.file) == ("checksum-mismatch", str(file.relative_to(jobs.folder)))
        assert "partly overwritten" in error.advice
    assert ranks[0][3].start.differences(saved.saved[1]) == []


def test_each_rank_reads_and_holds_only_its_own_share(jobs):
    size = 1 << 22

    def engine_of(stage):
        import deepspeed

        import shardwright

        model = torch.nn.ParameterList([torch.ones(size // 4) for _ in range(4)])
        config = Recipe(stage=stage).deepspeed_config(torch.distributed.get_world_size())
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        shardwright.attach(engine)
        return engine

    def save():
        engine = engine_of(1)
        engine.backward(sum(param.sum() for param in engine.module))
        engine.step()
        engine.save_checkpoint("run")

    def load():
        from shardwright.storage.paths import LocalPath

        engine, inner, sizes = engine_of(3), LocalPath.read_into, []
        LocalPath.read_into = lambda file, offset, out: sizes.append(len(out)) or inner(file, offset, out)
        with torch.profiler.profile(profile_memory=True) as profile:
            engine.load_checkpoint("run")
        return sum(sizes), sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    jobs.run(save, 1)
    share = 3 * 4 * size / 2  # masters and two moments in fp32, on two ranks
    for read, allocated in jobs.run(load, 2):
        assert share <= read < 1.1 * share
        assert share / 2 < allocated < share


def test_ranks_divide_the_old_shards_and_still_find_a_stranger_among_them(jobs):
    recipe = Recipe(stage=3, dtype="bf16", features=("tied", "frozen"), steps=2, save_at=(1, 2), global_batch=24)
    (saved,) = jobs.run(in_turn, 1, stock(recipe))[0]
    for step in (1, 2):
        shardwright.reshard(jobs.folder / recipe.checkpoint(step), jobs.folder / f"wide{step}", world_size=16)
    shutil.copytree(jobs.folder / "wide2", jobs.folder / "mixed", ignore=shutil.ignore_patterns("shardwright.json"))
    shutil.copy(shard(jobs.folder / "wide1", 13), shard(jobs.folder / "mixed", 13))
    opened = set()

    def watch(_target):
        def note(event, args):
            if event == "open" and (found := re.search(r"wide2/.*pp_rank_(\d+)", str(args[0]))):
                opened.add(int(found[1]))

        from shardwright.backends.deepspeed import loading

        load = loading.load_directly  # before it, one rank looks at the end of every file
        loading.load_directly = lambda *args: sys.addaudithook(note) or load(*args)

    again = recipe.but(resume="wide2", save_at=())
    turns = attached(again, before=watch), lambda: opened, attached(again.but(resume="mixed"))
    ranks = jobs.run(in_turn, 4, *turns)
    assert ranks[0][0].start.differences(saved.end) == []
    for rank, (_, shards, _) in enumerate(ranks):
        assert {*range(4 * rank, 4 * rank + 4)} <= shards
        assert len(shards) <= 8
    assert "rank_13_" in the_error(ranks, 2).summary
