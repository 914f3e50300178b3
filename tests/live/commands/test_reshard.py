"""Stock DeepSpeed resumes from what `reshard` writes, and holds exactly what the old job held."""

import itertools

import pytest
import torch

import shardwright
from tests.cases import case
from tests.commands.test_reshard import edit
from tests.live.numbered import Script, assert_as_planned, assert_same_losses, run
from tests.live.recipe import Recipe
from tests.live.releases import DEEPSPEED

BASE = Recipe(dtype="bf16", features=("tied", "frozen", "scalar"), steps=2, save_at=(2,))
#: Alignment, and several types among the trained parameters, are new in DeepSpeed 0.20.
RECENT = DEEPSPEED >= (0, 20)
ROUND_ROBIN = {"round_robin_gradients": True}
OVERFLOW = "ds0.20-z2-fp16-w2-overflow"
KINDS = {
    "1": BASE.but(stage=1),
    "2": BASE.but(stage=2),
    "3": BASE.but(stage=3),
    "BF16_Optimizer": BASE.but(stage=1, config={"data_types": {"grad_accum_dtype": "fp32"}}),
}


def train_each(recipes):
    """One job for many runs, since starting it costs more than they do."""
    from tests.live.runs import train

    return {name: train(recipe) for name, recipe in recipes.items()}


def carry_over(jobs, moves, ignore=()):
    """`moves` are, by name, (old recipe, old ranks, new recipe, new ranks). Each new job must go on as the old one."""
    names = {repr(move[:2]): f"old-{index}" for index, move in enumerate(moves.values())}
    saved, resumed = {}, {}
    for ranks in {move[1] for move in moves.values()}:
        olds = {names[repr((old, size))]: old for old, size, *_ in moves.values() if size == ranks}
        saved |= jobs.run(train_each, ranks, {name: old.but(out=name, steps=3) for name, old in olds.items()})[0]
    for ranks in {move[3] for move in moves.values()}:
        news = {}
        for name, (old, size, new, _) in ((name, move) for name, move in moves.items() if move[3] == ranks):
            source, config = jobs.folder / names[repr((old, size))], new.deepspeed_config(ranks)
            shardwright.reshard(source, jobs.folder / name, world_size=ranks, config=config)
            news[name] = new.but(resume=name, steps=3, save_at=())
        resumed |= jobs.run(train_each, ranks, news)[0]
    for name, (old, size, *_) in moves.items():
        embedding = "transformer.wte.weight" if old.model == "gpt2" else "embed.weight"
        before, after = saved[names[repr((old, size))]], resumed[name]
        assert after.start.differences(before.saved[2], ignore=ignore) == [], name
        assert after.rates[3] == before.rates[3], name
        assert after.losses[3] == pytest.approx(before.losses[3], rel=0.01), name
        assert after.end.counters["optimizer_step"] == before.end.counters["optimizer_step"], name
        assert not torch.equal(after.end.masters[embedding], after.start.masters[embedding]), name
    return resumed


@pytest.mark.slow
def test_every_pair_of_stages_growing_and_shrinking(jobs):
    old_ranks = dict(zip(KINDS, (2, 3, 3, 2), strict=True))
    moves = {}
    for index, (old, new) in enumerate(itertools.product(KINDS, KINDS)):
        ranks = (1, 4, 5 - old_ranks[old], 1)[(index + index // 4) % 4]
        moves[f"{old}-to-{new}"] = (KINDS[old], old_ranks[old], KINDS[new], ranks)
    carry_over(jobs, moves)


@pytest.mark.slow
def test_settings_that_move_elements(jobs):
    two, three = KINDS["2"], KINDS["3"]
    sgd = {"optimizer": "SGD", "optimizer_options": {"momentum": 0.9}}
    aligned, small = {"parameter_alignment": True} if RECENT else {}, {"sub_group_size": 300}
    hpz = three.but(features=("tied", "zero_init"), zero={"zero_hpz_partition_size": 2})
    if not RECENT:  # its hpZ cannot split a parameter of one element
        hpz = hpz.but(model="gpt2")
    if DEEPSPEED < (0, 17):  # its own load leaves hpZ's second copy of the weights as it was
        hpz = hpz.but(zero={})
    carry_over(
        jobs,
        {
            "round-robin": (two.but(zero=ROUND_ROBIN), 4, two.but(zero=ROUND_ROBIN), 3),
            "from-round-robin": (two.but(zero=ROUND_ROBIN), 4, three.but(zero=small), 2),
            "aligned": (two.but(zero=ROUND_ROBIN | aligned), 4, two.but(stage=1, zero=aligned), 2),
            "sub-groups": (three.but(zero=small), 1, two.but(zero=ROUND_ROBIN | aligned), 3),
            "sgd": (two.but(**sgd), 1, three.but(**sgd), 2),
            "only-padding": (three.but(groups=3), 1, two.but(groups=3), 3),
            "from-only-padding": (two.but(groups=3), 4, three.but(groups=3), 3),
            "fp16": (two.but(dtype="fp16"), 1, three.but(dtype="fp16"), 2),
            "fp32": (three.but(dtype="fp32"), 1, two.but(dtype="fp32"), 2),
            "hpz": (hpz, 4, hpz, 2),  # last, since zero.Init changes torch for the rest of the process
        },
    )


def test_another_precision(jobs):
    two, three = (KINDS[stage].but(features=("tied",)) for stage in "23")
    moves = {
        "to-fp16": (two, 1, three.but(dtype="fp16"), 2),
        "to-bf16": (three.but(dtype="fp16"), 1, two, 2),
    }
    resumed = carry_over(jobs, moves, ignore=("live", "buffers/positions", "counters/loss_scale"))
    assert resumed["to-fp16"].start.counters["loss_scale"] == 2**8
    for start in (result.start for result in resumed.values()):
        assert all(torch.equal(live, start.masters[name].to(live.dtype)) for name, live in start.live.items())


def test_groups_and_types_that_only_stage_3_allows(jobs):
    def job(kind, folder, load):
        import deepspeed

        from tests.live.stand_in import Node
        from tests.live.truth import read_truth

        torch.manual_seed(load)
        model = Node()
        for index, dtype in enumerate([torch.float32, torch.bfloat16 if kind == "types" else torch.float32] * 2):
            trains = kind == "types" or index > 0
            model.register_parameter(f"p{index}", torch.nn.Parameter(torch.randn(5 + index, dtype=dtype), trains))
        first, *rest = model.parameters()
        optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.3}, {"params": rest}])
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 100}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if load:
            engine.load_checkpoint(folder)
        else:
            engine.backward(engine())
            engine.step()
            engine.save_checkpoint(folder)
        return read_truth(engine)

    kinds = {"empty": "only frozen"} | ({"types": "several types"} if RECENT else {})
    saved = jobs.run(lambda: [job(kind, kind, False) for kind in kinds], 1)[0]
    for kind, refusal in kinds.items():
        shardwright.reshard(jobs.folder / kind, jobs.folder / f"new-{kind}", world_size=2)
        with pytest.raises(shardwright.UnsupportedError, match=refusal):
            shardwright.reshard(jobs.folder / kind, jobs.folder / "no", world_size=2, stage=2)
    resumed = jobs.run(lambda: [job(kind, f"new-{kind}", True) for kind in kinds], 2)[0]
    assert [after.differences(before) for before, after in zip(saved, resumed, strict=True)] == [[]] * len(kinds)


@pytest.mark.parametrize(
    ("ranks", "stages"),
    [
        (
            2,
            {
                "ds0.8.3-z2-fp16-w3": 3,
                "ds0.7.7-z0-bf16-w2": 2,
                "ds0.5.10-z3-fp16-w2": 1,
                "ds0.20-z2-bf16-w3-elastic": 2,
            },
        ),
        (3, {"ds0.20-z2-bf16-w4-autotp": 3, "ds0.20-z3-bf16-w2-nvme": 2, "ds0.20-z3-bf16-w3-frozen-universal": 2}),
    ],
    ids=["old releases", "autotp, nvme and universal"],
)
def test_saved_cases(jobs, ranks, stages):
    def resume_each(runs):
        from tests.live.stand_in import resume

        return {run[0].name: resume(*run) for run in runs}

    runs = []
    for name, stage in stages.items():
        result = shardwright.reshard(case(name).checkpoint, jobs.folder / name, world_size=ranks, stage=stage)
        precision = {} if result.dtype == "fp32" else {result.dtype: {"enabled": True}}
        runs.append((case(name), name, {"zero_optimization": {"stage": stage}, **precision}))
    if ranks == 2:  # saved just after an overflow, and moved to bf16 to be rid of those
        stages, config = stages | {OVERFLOW: 2}, {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
        source = case(OVERFLOW).copy_to(jobs.folder / "overflowed")
        edit(source.glob("*/*optim*"), lambda state: state["optimizer_state_dict"].update(overflow=True))
        shardwright.reshard(source, jobs.folder / OVERFLOW, world_size=ranks, config=config)
        runs.append((case(OVERFLOW), OVERFLOW, config))
    assert jobs.run(resume_each, ranks, runs) == [{name: [] for name in stages}] * ranks


@pytest.mark.parametrize(("framework", "stages"), [("trainer", (3, 2)), ("accelerate", (2, 3)), ("lightning", (2, 3))])
@pytest.mark.sample(1)
def test_a_framework_follows_the_unbroken_run(jobs, framework, stages):
    from tests.live.runs import train

    stop = 4 if framework == "lightning" else 3  # the end of its first epoch; the others stop inside one
    recipe = Recipe(framework, stages[0], steps=7, save_at=(stop,), global_batch=12, micro_batch=2)
    unbroken = jobs.run(train, 2, recipe)[0]
    for ranks, stage in zip((1, 4), stages, strict=True):
        out = jobs.folder / f"on-{ranks}" / recipe.checkpoint(stop)
        advice = shardwright.reshard(jobs.folder / recipe.checkpoint(stop), out, world_size=ranks, stage=stage)
        assert (advice.samples, advice.global_batch) == (12 * stop, 12)
        new = recipe.but(stage=stage, resume=str(out), out=str(out.parent), save_at=(), micro_batch=advice.micro_batch)
        assert new.batches(ranks) == (advice.micro_batch, advice.gradient_accumulation)
        resumed = jobs.run(train, ranks, new)[0]
        assert resumed.start.differences(unbroken.saved[stop]) == []
        assert list(resumed.losses) == list(range(stop + 1, 8))
        for step, loss in resumed.losses.items():
            assert resumed.rates[step] == pytest.approx(unbroken.rates[step], rel=1e-12)
            assert loss == pytest.approx(unbroken.losses[step], rel=1e-5)


@pytest.mark.on_cpu
def test_fsdp2_resumes_from_dcp_with_its_moments(jobs, monkeypatch):
    from tests.live.runs import train

    def resume(recipe):
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.utils.data import default_collate

        from tests.live.models import make_dataset, make_model, make_optimizer, make_scheduler

        ranks, model = dist.get_world_size(), make_model(features=recipe.features)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (ranks,)))
        optimizer = make_optimizer(model, recipe)
        scheduler = make_scheduler(optimizer, recipe.schedule_steps)
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict(), "step": 0}
        dcp.load(state, checkpoint_id="dcp")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        scheduler.load_state_dict(state["lr_scheduler"])

        def whole():
            trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
            moments = {
                name: {key: optimizer.state[param][key].full_tensor().clone() for key in ("exp_avg", "exp_avg_sq")}
                for name, param in trained.items()
            }
            return {name: param.detach().full_tensor().clone() for name, param in trained.items()}, moments

        loaded = whole()
        for step in range(state["step"], recipe.steps):
            batch = make_dataset(recipe)[step * recipe.global_batch :][: recipe.global_batch]
            model(**default_collate(batch[dist.get_rank() :: ranks]))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return loaded, whole()[0]

    from tests.live.truth import differences

    recipe = Recipe(stage=3, features=("tied", "frozen"), steps=4, save_at=(2,), config={"gradient_clipping": 0})
    unbroken = jobs.run(train, 2, recipe)[0]
    monkeypatch.setattr("shardwright.formats.dcp.writer.CHUNK", 500)
    monkeypatch.setattr("shardwright.formats.dcp.writer.FILE", 50_000)
    shardwright.reshard(jobs.folder / "run", jobs.folder / "dcp", to="dcp")
    loaded, end = jobs.run(resume, 3, recipe)[0]
    assert differences(loaded, (unbroken.saved[2].masters, unbroken.saved[2].state)) == []
    torch.testing.assert_close(end, unbroken.end.masters, rtol=1e-4, atol=1e-5)


def test_an_unmodified_job_goes_on_at_another_global_batch(jobs):
    """Trainer's files do not give the size of an epoch, which matters from the second on. Lightning saves by epoch."""
    trainer = Script("trainer", "trainer", size=24, epochs=2, stop=9, attach=False)
    lightning = Script("lightning", "lightning", size=24, epochs=2, stop=6, attach=False, more={"saves": {}})
    inside = lightning.but(out="inside", stop=1, more={})
    scaled = lightning.but(out="scaled", micro=3, stop=4)
    *first, _, unbroken = run(jobs, 2, trainer, lightning, scaled, inside, scaled.but(out="unbroken", stop=None))
    sources = [jobs.folder / name for name in ("trainer/checkpoint-9", "lightning/step=6.ckpt", "scaled/step=4.ckpt")]
    with pytest.raises(shardwright.ShardwrightError, match="do not tell the number of samples"):
        shardwright.reshard(sources[0], jobs.folder / "no", world_size=1, global_batch=2)
    with pytest.raises(shardwright.ShardwrightError, match="Lightning cannot find its place"):
        shardwright.reshard(jobs.folder / "inside", jobs.folder / "no", world_size=3, schedule="epochs")
    flags = [
        {"global_batch": 6},
        {"schedule": "epochs", "global_batch": 6},
        {"config": {"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 1}},
    ]
    results = [
        shardwright.reshard(source, jobs.folder / f"new{n}", world_size=3, **flags[n])
        for n, source in enumerate(sources)
    ]
    assert [(each.step, each.new_step) for each in results] == [(9, 6), (6, 6), (4, 4)]
    assert "a new output folder" in results[0].keep[-1]
    assert shardwright.verify(jobs.folder / "new0").findings == ()
    later = [
        leg.script.resumed(
            resume=f"new{n}",
            out=f"later{n}",
            attach=False,
            micro=result.micro_batch,
            accumulation=result.gradient_accumulation,
        )
        for n, (leg, result) in enumerate(zip(first, results, strict=True))
    ]
    second = run(jobs, 3, *later)
    for legs in zip(first, second, strict=True):
        assert_as_planned(*legs)
    assert second[2].script.accumulation == 2
    assert_same_losses(unbroken, first[2], second[2])
