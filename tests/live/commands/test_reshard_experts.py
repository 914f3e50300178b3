"""A run with experts goes on at another size and degree: by `reshard` and DeepSpeed's own loader, and attached."""

import pytest
import torch.distributed as dist

import shardwright
from tests.live import experts
from tests.live.experts import FAMILIES, Setup

MOE, MIXTRAL = Setup("moe", 2, 2), Setup("mixtral", 1, 2)
ROUND_ROBIN = {"round_robin_gradients": True}
GAINING = {"expert_parallel": 2, "model_parameters": "generator"}
DATA_FIRST = {"use_data_before_expert_parallelism": True}


def unbroken(setups):
    """For each: the truth at its save, and the losses that follow."""
    found = {}
    for name, setup in setups.items():
        engine = experts.start(setup)
        experts.train(engine, 2)
        engine.save_checkpoint(name)
        if setup.model != "moe" and dist.get_rank() == 0:
            engine.module.config.save_pretrained(name)
        found[name] = experts.whole_truth(engine), experts.train(engine, 2)
    return found


def resumed(moves, runs):
    """Each move is the name of a run, the new job, and what `reshard` is told: None for the job's config."""
    ranks = dist.get_world_size()
    for number, (name, setup, options) in enumerate(moves):
        out, (truth, losses) = f"{name}-{ranks}-{number}", runs[name]
        if dist.get_rank() == 0:
            options = {"config": setup.config(ranks)} if options is None else options
            shardwright.reshard(name, out, world_size=ranks, **options)
        dist.barrier()
        for folder in (out, name):
            engine = experts.start(setup, seed=1)
            if folder == name:
                shardwright.attach(engine)
            engine.load_checkpoint(folder)
            assert experts.whole_truth(engine).differences(truth) == [], (folder, setup)
            close = pytest.approx(losses, rel=1e-5 if setup.dtype == "fp32" else 2e-2)
            assert experts.train(engine, 2) == close, (folder, setup)


@pytest.mark.slow
def test_deepspeeds_own_experts_and_autoeps_go_on_at_fewer_ranks_more_ranks_and_another_degree(jobs):
    setups = {"moe": MOE, "autoep": MIXTRAL.but(stage=3), "plain": MIXTRAL.but(degree=None)}
    runs = jobs.run(unbroken, 2, setups)[0]
    more = [
        ("moe", MOE, {}),
        ("moe", MOE.but(degree=4), {"expert_parallel": 4}),
        ("autoep", MIXTRAL.but(stage=3), {}),
        ("autoep", MIXTRAL.but(degree=4), None),
        ("plain", MIXTRAL, GAINING),
        ("plain", MIXTRAL.but(optimizer="flat"), GAINING | {"model_parameters": "list"}),
    ]
    jobs.run(resumed, 4, more, runs)
    with pytest.raises(shardwright.ShardwrightError, match="--model-parameters list"):
        shardwright.reshard(jobs.folder / "plain", jobs.folder / "out", world_size=2, expert_parallel=2)
    fewer = [
        ("moe", MOE.but(degree=1), {"expert_parallel": 1}),
        ("autoep", MIXTRAL.but(stage=3, degree=1), None),
        ("autoep", MIXTRAL.but(stage=2, degree=None), {"expert_parallel": 1, "stage": 2}),
    ]
    jobs.run(resumed, 1, fewer, runs)


@pytest.mark.wide
def test_other_settings_of_deepspeeds_own_experts(jobs):
    wide = MOE.but(stage=1, dtype="bf16", settings={"data_types": {"grad_accum_dtype": "fp32"}})
    setups = {
        "dealt": MOE.but(zero=ROUND_ROBIN, settings=DATA_FIRST, optimizer="listed"),
        "frozen": MOE.but(frozen=r"layers\.0.*experts.*bias"),
        "wide": wide,
    }
    runs = jobs.run(unbroken, 4, setups)[0]
    same = [
        ("dealt", setups["dealt"].but(settings={}), None),
        ("frozen", setups["frozen"], {}),
        ("wide", wide.but(degree=4), {"expert_parallel": 4}),
    ]
    jobs.run(resumed, 4, same, runs)
    fewer = [("dealt", setups["dealt"], {}), ("frozen", setups["frozen"].but(stage=1), {"stage": 1})]
    jobs.run(resumed, 2, fewer, runs)
    odd = [(name, setup.but(degree=1), {"expert_parallel": 1}) for name, setup in setups.items()]
    jobs.run(resumed, 3, odd, runs)


@pytest.mark.wide
def test_other_settings_of_autoep(jobs):
    qwen = Setup("qwen2_moe", 3, 2)
    setups = {
        "script": qwen.but(optimizer="script", zero={"sub_group_size": 300}, settings=DATA_FIRST),
        "listed": qwen.but(stage=2, dtype="bf16", optimizer="listed", zero=ROUND_ROBIN, frozen="embed"),
        "plain-script": qwen.but(optimizer="script", degree=None),
        "plain-listed": qwen.but(optimizer="listed", degree=None, frozen=r"0\.mlp\.gate\."),
    }
    runs = jobs.run(unbroken, 4, setups)[0]
    fewer = [
        ("script", setups["script"], {}),
        ("script", setups["script"].but(degree=None, stage=2), None),
        ("script", setups["script"].but(optimizer="listed", stage=1), None),
        ("listed", setups["listed"].but(stage=3), {"stage": 3}),
        ("listed", setups["listed"].but(degree=None), {"expert_parallel": 1}),
        ("plain-script", setups["plain-script"].but(degree=2), {"expert_parallel": 2}),
        ("plain-listed", setups["plain-listed"].but(degree=2, stage=2), None),
    ]
    jobs.run(resumed, 2, fewer, runs)
    jobs.run(resumed, 4, [("script", setups["script"].but(settings={}), None)], runs)


@pytest.mark.wide
def test_each_preset_goes_to_plain_zero_and_back(jobs):
    setups = {f"{model}-{degree}": Setup(model, 2, degree) for model in FAMILIES for degree in (2, None)}
    runs = jobs.run(unbroken, 2, setups)[0]
    moves = [
        (name, setup.but(degree=None if setup.degree else 2), {"expert_parallel": 1} if setup.degree else GAINING)
        for name, setup in setups.items()
    ]
    jobs.run(resumed, 2, moves, runs, timeout=280)


@pytest.mark.wide
def test_under_zero_init_the_routers_have_flat_buffers_of_their_own(jobs):
    early = MIXTRAL.but(stage=3, zero_init=True)
    setups = {"early": early, "cut": early.but(zero={"sub_group_size": 1000}), "script": early.but(optimizer="script")}
    runs = jobs.run(unbroken, 2, setups)[0]
    plain = ("early", MIXTRAL.but(degree=None), None)
    jobs.run(resumed, 4, [*((name, setup, {}) for name, setup in setups.items()), plain], runs)
    with pytest.raises(shardwright.UnsupportedError, match="the routers were saved apart"):
        shardwright.reshard(jobs.folder / "early", jobs.folder / "out", world_size=2, stage=2)


@pytest.mark.wide
def test_top_2_residual_and_unequal_layers_fp16_and_frozen_experts(jobs):
    top_2 = {"k": 2, "top2_2nd_expert_sampling": False}
    setups = {
        "pyramid": MOE.but(layers=(top_2 | {"use_residual": True}, top_2 | {"num_experts": 24})),
        "degrees": MOE.but(layers=({"ep_size": 1}, {})),
        "moe": MOE.but(dtype="fp16"),
        "autoep": MIXTRAL.but(stage=3, dtype="fp16"),
        "frozen": MIXTRAL.but(stage=2, dtype="bf16", frozen=r"0\.mlp\.experts"),
    }
    runs = jobs.run(unbroken, 2, setups)[0]
    moves = [(name, setups[name], {}) for name in ("degrees", "autoep")]
    moves += [
        (name, setups[name].but(degree=4, stage=2), {"expert_parallel": 4, "stage": 2})
        for name in ("pyramid", "moe", "autoep", "frozen")
    ]
    jobs.run(resumed, 4, moves, runs, timeout=280)
