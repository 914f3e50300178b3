"""A pipeline goes on at another size and with other stages: by `reshard` and DeepSpeed's own loader, and attached."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from shardwright.errors import UnsupportedError
from tests.live.split import Pipeline, resumed, unbroken
from tests.live.truth import differences

TWO = Pipeline(frozen=r"^4\.|^1\.up\.bias")
ONE, FOUR = TWO.but(parts=(0, 7)), TWO.but(parts=(0, 1, 3, 6, 7))


def cut(setup):
    return {"pipeline_parts": setup.parts}


def test_a_pipeline_goes_on_at_fewer_ranks_more_ranks_and_another_degree(jobs):
    runs = jobs.run(unbroken, 2, {"two": TWO})[0]
    jobs.run(resumed, 4, [("two", TWO, {}), ("two", FOUR, cut(FOUR))], runs)
    jobs.run(resumed, 1, [("two", ONE, {"pipeline_parallel": 1})], runs)


@pytest.mark.wide
def test_other_precisions_and_settings(jobs):
    setups = {
        "bf16": TWO.but(dtype="bf16", forward_fn=False, zero={"round_robin_gradients": True}),
        "fp16": TWO.but(dtype="fp16", optimizer="config", frozen=None),
        "wide": TWO.but(dtype="bf16", settings={"data_types": {"grad_accum_dtype": "fp32"}}),
        "four": FOUR,
    }
    runs = jobs.run(unbroken, 4, setups)[0]
    jobs.run(resumed, 2, [(name, setups[name], {}) for name in ("bf16", "fp16", "wide")], runs)
    for ranks, parts in ((3, (0, 2, 5, 7)), (4, (0, 2, 7)), (2, (0, 7))):
        moves = [(name, setup.but(parts=parts), {"pipeline_parts": parts}) for name, setup in setups.items()]
        jobs.run(resumed, ranks, moves, runs)


@pytest.mark.wide
def test_a_bf16_pipeline_saved_at_stage_0_goes_on_at_stage_1(jobs):
    runs = jobs.run(unbroken, 2, {"run": TWO.but(dtype="bf16", stage=0)})[0]
    new = ONE.but(dtype="bf16", settings={"data_types": {"grad_accum_dtype": "fp32"}})
    jobs.run(resumed, 2, [("run", new, cut(new))], runs)


@pytest.mark.wide
def test_what_the_files_leave_open_only_an_attached_job_can_do(jobs):
    function, three = TWO.but(middle=torch.tanh), (0, 2, 5, 7)
    runs = jobs.run(unbroken, 2, {"function": function, "one": ONE, "filed": ONE.but(forward_fn=False)})[0]
    for name, layer in (("function", 3), ("one", 6)):
        with pytest.raises(UnsupportedError, match=f"layer {layer} has no file, and may be a function or the tied"):
            shardwright.reshard(jobs.folder / name, jobs.folder / "out", world_size=3, pipeline_parts=three)
    moves = [("function", function.but(parts=three), None), ("one", TWO.but(parts=three), None)]
    jobs.run(resumed, 3, [*moves, ("filed", TWO.but(parts=three, forward_fn=False), {"pipeline_parts": three})], runs)


@pytest.mark.wide
def test_copies_that_each_stage_trained_for_itself_stay_apart(jobs):
    biased = TWO.but(biased=True, forward_fn=False)  # DeepSpeed takes a layer's weights from its file alone
    runs = jobs.run(unbroken, 2, {"run": biased})[0]
    jobs.run(resumed, 4, [("run", biased.but(parts=FOUR.parts), cut(FOUR))], runs)
    with pytest.raises(UnsupportedError, match=r"each trained tied_modules\.embed\.bias for themselves"):
        shardwright.reshard(jobs.folder / "run", jobs.folder / "out", world_size=1, pipeline_parallel=1)
    (outcome,) = jobs.attempt(resumed, 1, [("run", biased.but(parts=ONE.parts), None)], runs)
    assert "each trained tied_modules.embed.bias for themselves" in outcome.error


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.wide)])
def test_at_its_own_layout_an_attached_job_restores_a_tied_head_that_has_no_file(jobs, ranks):
    biased = TWO.but(biased=True)
    jobs.run(lambda: resumed([("run", biased, None)], unbroken({"run": biased})), ranks)


@pytest.mark.wide
def test_without_zero_the_ranks_may_change_and_the_stages_only_for_the_weights(jobs):
    plain = TWO.but(stage=0, frozen=None)

    def save():
        engine = plain.start()
        plain.step(engine)
        engine.save_checkpoint("run")
        return [plain.step(engine) for _ in range(2)]

    def load(setup, **options):
        engine = setup.start(seed=1)
        shardwright.attach(engine)
        engine.load_checkpoint("run", **options)
        return [setup.step(engine) for _ in range(2)]

    losses, four = jobs.run(save, 2)[0], plain.but(parts=FOUR.parts)
    assert jobs.run(load, 4, plain)[0] == pytest.approx(losses, rel=1e-5)
    weights_only = {"load_optimizer_states": False, "load_lr_scheduler_states": False}
    assert jobs.run(load, 4, four, **weights_only)[0][0] == pytest.approx(losses[0], rel=1e-5)
    assert "it has 2 model-parallel ranks" in jobs.attempt(load, 1, plain.but(parts=ONE.parts))[0].error
    with pytest.raises(UnsupportedError, match="was saved without ZeRO"):
        shardwright.reshard(jobs.folder / "run", jobs.folder / "out", world_size=4)


@pytest.mark.parametrize(("ranks", "nodes"), [(2, None), pytest.param(4, ["a", "b"], marks=pytest.mark.wide)])
def test_save_model_writes_every_stages_layers(jobs, ranks, nodes):
    def script(setup):
        engine = setup.start()
        setup.step(engine)
        truth = setup.truth(engine)
        masters = {name: value.float() for name, value in truth.weights.items()}
        for dtype, weights in ((None, truth.live | truth.frozen | truth.buffers), ("fp32", masters)):
            shardwright.save_model(engine, str(dtype), dtype=dtype)
            found = load_file(f"{dtype}/model.safetensors")
            head = {name: found.pop(name) for name in ("6.weight", "6.shift", "6.scale")}
            assert differences(found, {n.replace("tied_modules.embed", "0"): v for n, v in weights.items()}) == []
            assert differences(head["6.weight"], found["0.weight"]) == []
            dist.barrier()

    jobs.run(script, ranks, TWO.but(dtype="bf16"), nodes=nodes)
    if nodes:
        jobs.run(script, ranks, TWO.but(dtype="bf16", settings={"data_types": {"grad_accum_dtype": "fp32"}}))
