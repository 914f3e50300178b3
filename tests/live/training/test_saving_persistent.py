"""ZeRO-3's small parameters stay gathered. After a save they must be as DeepSpeed's own save leaves them."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live.recipe import Recipe
from tests.live.runs import build
from tests.live.truth import differences

RECIPE = Recipe(stage=3, dtype="bf16", features=("tied", "scalar"), steps=1)


def small(engine):
    return max(engine.optimizer.persistent_parameters, key=lambda parameter: parameter.ds_numel)


def nothing(engine):
    pass


def change_a_stripe(engine):
    if dist.get_rank() == 1:
        small(engine).ds_tensor.data.fill_(3)


def change_a_copy_in_another_ranks_part(engine):
    if dist.get_rank() == 1:
        small(engine).data.view(-1)[0] = 3


def drop_them(engine):
    engine.empty_partition_cache()


def gather_a_large_one(engine):
    next(each for each in engine.module.parameters() if not each.ds_persist).all_gather()


def change_one_in_a_hook(engine):
    import deepspeed

    def hook(*_):
        handle.remove()
        with deepspeed.zero.GatheredParameters([small(engine)], modifier_rank=0):
            small(engine).data.fill_(5)

    handle = engine.module.register_state_dict_pre_hook(hook)


def change_a_stripe_in_a_hook(engine):
    def hook(*_):
        handle.remove()
        small(engine).ds_tensor.data.add_(1)

    handle = engine.module.register_state_dict_pre_hook(hook)


def drop_them_inside_the_save(engine):
    engine.first_in_the_save = engine.empty_partition_cache


CHANGES = (
    nothing,
    change_a_stripe,
    change_a_copy_in_another_ranks_part,
    drop_them,
    gather_a_large_one,
    change_one_in_a_hook,
    change_a_stripe_in_a_hook,
    drop_them_inside_the_save,
)


def save_after_each_change(attached):
    import deepspeed

    run, found = build(RECIPE), {}
    stock = run.target.save_checkpoint

    @functools.wraps(stock)
    def scripts_own(*args, **kwargs):
        vars(run.target).pop("first_in_the_save", lambda: None)()
        return stock(*args, **kwargs)

    run.target.save_checkpoint = scripts_own
    if attached:
        shardwright.attach(run.target)
    run.train()
    engine, backend = run.engine, deepspeed.comm.comm.cdb
    for change in CHANGES:
        change(engine)
        with (
            mock.patch.object(backend, "all_gather_into_tensor", wraps=backend.all_gather_into_tensor) as gathers,
            mock.patch.object(backend, "all_reduce", wraps=backend.all_reduce) as reductions,
        ):
            engine.save_checkpoint(f"run{attached}", change.__name__)
        name = f"run{attached}/{change.__name__}/zero_pp_rank_{dist.get_rank()}_mp_rank_00_model_states.pt"
        state = {
            "live": {n: (p.ds_status.name, p.detach().cpu().clone()) for n, p in engine.module.named_parameters()},
            "saved": torch.load(name, weights_only=False, map_location="cpu")["module"],
        }
        found[change.__name__] = state, gathers.call_count + reductions.call_count
    return found


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_save_leaves_them_as_stock_does_and_gathers_only_if_they_have_changed(jobs, ranks):
    both = jobs.run(lambda: (save_after_each_change(False), save_after_each_change(True)), ranks)
    for stock, ours in both:
        for name, (expected, _) in stock.items():
            assert differences(ours[name][0], expected) == [], name
        assert all(collectives for _, collectives in stock.values())
        assert [name for name, (_, collectives) in ours.items() if not collectives] == ["nothing", "gather_a_large_one"]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_save_inside_an_autocast_to_the_other_type(jobs, stage):
    def run():
        run = build(RECIPE.but(stage=stage, dtype="fp16", model="gpt2"))
        shardwright.attach(run.target)
        run.train()
        with torch.autocast(run.engine.device.type, torch.bfloat16):
            run.engine.save_checkpoint("run")

    jobs.run(run, 1)
    assert shardwright.verify(jobs.folder / "run").ok
    shardwright.export(jobs.folder / "run", jobs.folder / "model")
    assert (jobs.folder / "model/config.json").exists()  # from the record of the live model
