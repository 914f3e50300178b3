"""`save_model` in a job with experts, and `export` of its saves, against the live model."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from tests.live import experts
from tests.live.experts import FAMILIES, Setup
from tests.live.truth import differences


def loaded(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model.eval()


def writes_the_original(setup, attach=False):
    """Both folders hold the files that the model's own `save_pretrained` writes, with the masters in them."""
    engine, run = experts.start(setup), f"{setup.model}-{setup.stage}"
    if attach:
        shardwright.attach(engine)
    experts.train(engine, 1)
    engine.save_checkpoint(run)
    shardwright.save_model(engine, f"{run}-saved", dtype="fp32")
    truth = experts.whole_truth(engine)
    with torch.no_grad():
        live = experts.logits(engine, experts.tokens(9))
    if dist.get_rank() == 0:
        if not attach:
            engine.module.config.save_pretrained(run)
        shardwright.export(run, f"{run}-exported")
        original = experts.built(setup.model)
        original.load_state_dict(truth.weights, strict=False)
        original.save_pretrained(f"{run}-stock")
        for folder in (f"{run}-saved", f"{run}-exported"):
            assert differences(*(load_file(f"{each}/model.safetensors") for each in (folder, f"{run}-stock"))) == []
        if setup.dtype == "fp32":
            torch.testing.assert_close(experts.logits(loaded(f"{run}-exported"), experts.tokens(9)), live)
        assert shardwright.diff(run, f"{run}-stock").same
    dist.barrier()


@pytest.mark.slow
def test_each_preset_of_autoep_gives_the_original_model(jobs):
    def script():
        for number, model_type in enumerate(FAMILIES):
            writes_the_original(Setup(model_type, 3 - number % 3, 2), attach=number % 2)

    jobs.run(script, 2)


@pytest.mark.wide
@pytest.mark.parametrize("nodes", [None, ["a", "b"]])
def test_the_masters_of_autoep_are_written_where_several_ranks_hold_each_expert(jobs, nodes):
    def script():
        for stage in (1, 2, 3):
            engine = experts.start(Setup("qwen2_moe", stage, 2, "bf16"))
            experts.train(engine, 1)
            truth = experts.whole_truth(engine)
            for dtype, weights in ((None, truth.live), ("fp32", truth.masters)):
                shardwright.save_model(engine, f"{stage}-{dtype}", dtype=dtype)
                assert differences(loaded(f"{stage}-{dtype}").state_dict(), weights) == []

    jobs.run(script, 4, nodes=nodes)


@pytest.mark.parametrize("nodes", [pytest.param(None, marks=pytest.mark.wide), ["a", "b"]])
def test_deepspeeds_own_experts_are_numbered_as_in_the_whole_model(jobs, nodes):
    def script():
        engine = experts.start(Setup("moe", 2, 2, "bf16", frozen=r"layers\.0.*experts.*bias"))
        experts.train(engine, 1)
        truth = experts.whole_truth(engine)
        masters = {name: value.float() for name, value in truth.weights.items()}
        for dtype, weights in ((None, truth.live | truth.frozen), ("fp32", masters)):
            shardwright.save_model(engine, str(dtype), dtype=dtype)
            tied = {"head.weight": weights["embed.weight"]}
            assert differences(load_file(f"{dtype}/model.safetensors"), weights | tied) == []

    jobs.run(script, 4, nodes=nodes)
