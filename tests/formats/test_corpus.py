"""Every real checkpoint, against the live engine's values."""

import re

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.cases import all_cases, assert_identical, case, each_case

UNDECIDABLE = "ds0.3.16-z3-fp16-w3"
READABLE = [c for c in all_cases() if not c.has("lora", UNDECIDABLE)]


def as_named(tensors):
    """A pipeline's truth has the optimizer's name for the tied module, which is layers 0 and 4."""
    return {key.replace("tied_modules.embed", layer): value for key, value in tensors.items() for layer in "04"}


def as_built(tensors):
    """The truth of AutoEP has the names of its own layer, and an export has Mixtral's."""
    built = {}
    for key, value in tensors.items():
        if key.endswith("experts.w1"):
            built[f"{key[:-2]}gate_up_proj"] = torch.cat([value, tensors[f"{key[:-2]}w3"]], 1)
        elif not key.endswith("experts.w3"):
            built[re.sub(r"(router|gate)\.gate\.", "gate.", key.replace("experts.w2", "experts.down_proj"))] = value
    return built


@each_case(READABLE)
def test_export_equals_the_truth(case, tmp_path):
    by_number = case.has("z0-fp32")
    out = tmp_path / "model.safetensors"
    result = shardwright.export(case.checkpoint, out, optimizer=not by_number, allow_missing=case.lacks_frozen)
    assert_identical(load_file(out), as_built(as_named(case.weights())))
    if not by_number:
        assert_identical(load_file(tmp_path / "optimizer.safetensors"), as_built(as_named(case.state())))
    assert bool(result.unchecked) == case.has("legacy", "nvme")


@each_case(READABLE)
def test_handle_gives_the_facts_and_the_values(case):
    checkpoint = shardwright.open_checkpoint(case.checkpoint)
    for fact in ("stage", "step", "tag", "tied"):
        assert getattr(checkpoint, fact) == case.facts[fact]
    model_parallel = case.facts.get("tensor_parallel_size", 1) * case.facts.get("pipeline_parallel_size", 1)
    assert checkpoint.world_size == case.facts["world_size"] // model_parallel
    for name, value in as_named(case.weights()).items():
        assert (checkpoint.weights[name].numpy() == value.numpy()).all()
        assert checkpoint.weights[name].torch().to(value.dtype).equal(value)
    for name, state in checkpoint.optimizer_state.items():
        for key, tensor in state.items():
            assert tensor.torch().float().equal(as_named(case.truth)[f"{key}/{name}"])


def test_files_that_do_not_say_enough_are_refused():
    with pytest.raises(shardwright.UnsupportedError, match=r"DeepSpeed 0\.3"):
        shardwright.open_checkpoint(case(UNDECIDABLE).checkpoint)


def test_stage_0_state_is_named_only_where_the_files_prove_it(tmp_path):
    source = case("ds0.20-z0-fp32-w1")
    checkpoint = shardwright.open_checkpoint(source.checkpoint)
    assert set(checkpoint.optimizer_state) == {"embed.weight", "gain", "mix"}  # each has a shape of its own
    with pytest.raises(KeyError, match="do not prove"):
        checkpoint.optimizer_state["blocks.0.up.weight"]
    with pytest.raises(shardwright.UnsupportedError, match="do not prove"):
        shardwright.export(source.checkpoint, tmp_path / "out", optimizer=True)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_deepspeed_wrote_corrupt_is_refused():
    with pytest.raises(shardwright.DamagedError, match="mp_rank_00_model_states"):
        shardwright.open_checkpoint(case("ds0.20-z2-bf16-w2-pywriter").checkpoint)
