"""MiCS: ZeRO-3 within groups of ranks, each of which has a copy of the state. `make test-mics` runs these."""

from types import SimpleNamespace

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from tests.live.models import make_model
from tests.live.recipe import Recipe
from tests.live.resuming import attached, in_turn, logged
from tests.live.runs import engine
from tests.live.saving import check_manifest
from tests.live.truth import differences

pytestmark = pytest.mark.skipif(not hasattr(deepspeed.zero, "MiCS_Init"), reason="this DeepSpeed has no MiCS")

PLAIN = Recipe(stage=3, dtype="bf16", features=("tied", "frozen"), steps=4)
#: The linear layer of 0.16 fails on a frozen weight with a trained bias.
MICS = PLAIN.but(zero={"mics_shard_size": 2, "memory_efficient_linear": False})
KEYS = ("exp_avg", "exp_avg_sq")


def gather_each(outputs, inputs, group, async_op):
    """In place of DeepSpeed's coalesced gather, which gloo lacks."""
    for output, mine in zip(outputs, inputs, strict=True):
        dist.all_gather_into_tensor(output.detach(), mine.detach(), group=group)
    return SimpleNamespace(wait=lambda: None)


class MicsRun(engine.FrameworkRun):
    def build_model(self):
        if dist.get_backend() == "gloo":
            deepspeed.comm.all_gather_coalesced = gather_each
        torch.manual_seed(int(bool(self.recipe.resume)))
        with deepspeed.zero.MiCS_Init(config_dict_or_path=self.config):
            return make_model(features=self.recipe.features)

    def truth(self):
        """Masters and moments, by the names that an export gives them."""
        zero, found = self.engine.optimizer, {}
        for name, param in self.model.named_parameters():
            for key in (None, *KEYS) if param.requires_grad and self.step else ():
                parts = [None] * param.comm.param_shard_size
                mine = zero._get_fp32_opt_state_partition(param, False, optim_state_key=key)
                mine = mine[0] if isinstance(mine, tuple) else mine
                dist.all_gather_object(parts, mine.detach().cpu().clone(), group=param.comm.param_shard_group)
                found[f"{key}/{name}" if key else name] = torch.cat(parts)[: param.ds_numel].view(param.ds_shape)
        return found


def mics(recipe, **options):
    """A turn. With options, it trains with Shardwright."""

    def turn():
        run = MicsRun(recipe)
        if options:
            shardwright.attach(run.engine, **options)
        run.train()
        if options and not recipe.resume:
            shardwright.save_model(run.engine, f"{recipe.out}-model", dtype="fp32")
        shardwright.wait()
        return SimpleNamespace(losses=run.losses, start=run.start, saved=run.saved.get(2), end=run.truth())

    return lambda: logged(turn)


def assert_holds(folder, truth):
    found = {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
    assert differences({name: found.get(name) for name in truth}, truth) == []


def test_saves_resume_and_export_as_the_unbroken_run(jobs):
    outs = {"stock": {}, "direct": {"background": False}, "background": {"background": True}}
    saves = [mics(MICS.but(out=out, save_at=(2,)), **options) for out, options in outs.items()]
    loads = [mics(MICS.but(out=out, resume=True), background=False) for out in outs]  # DeepSpeed alone cannot
    for unbroken, direct, background, *resumes in jobs.run(in_turn, 4, *saves, *loads):
        assert direct.losses == background.losses == unbroken.losses
        for resumed in resumes:
            assert differences(resumed.start, unbroken.saved) == []
            assert resumed.losses == {step: unbroken.losses[step] for step in (3, 4)}
            assert differences(resumed.end, unbroken.end) == []

    for out in outs:
        assert shardwright.verify(jobs.folder / out).ok
        shardwright.export(jobs.folder / out, jobs.folder / f"{out}-export", optimizer=True)
        assert_holds(jobs.folder / f"{out}-export", unbroken.saved)
    check_manifest(jobs.folder / "background/global_step2")
    assert_holds(jobs.folder / "direct-model", {name: value for name, value in unbroken.end.items() if "/" not in name})

    (plain,) = jobs.run(in_turn, 3, attached(PLAIN.but(stage=2, out="background", resume=True)))[0]
    found = plain.start.masters | {f"{k}/{name}": state[k] for name, state in plain.start.state.items() for k in KEYS}
    assert differences(found, unbroken.saved) == []
    assert plain.losses[3] == pytest.approx(unbroken.losses[3], rel=0.02)


def test_groups_on_private_disks_resume(jobs):
    """Only the first group writes, so the second node's disk has no shard."""
    recipe = MICS.but(save_at=(2,))
    turns = mics(recipe, background=True), mics(recipe.but(resume=True, save_at=()), background=True)
    for unbroken, resumed in jobs.run(in_turn, 4, *turns, nodes=["a", "b"]):
        assert differences(resumed.start, unbroken.saved) == []
        assert resumed.losses == {step: unbroken.losses[step] for step in (3, 4)}
