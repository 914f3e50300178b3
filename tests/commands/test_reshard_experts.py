"""`reshard` of saves with experts: the arithmetic for many sizes, the groups against DeepSpeed's, and refusals."""

import json
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright.formats.deepspeed.expert_layers import NUMBERED, ExpertLayer, ExpertRanks
from shardwright.formats.deepspeed.writing import expert_groups
from shardwright.huggingface.moe_blocks import MoeBlock, MoeBlocks
from shardwright.tensors import FP32, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw
from tests.cases import case, each_case
from tests.commands.test_reshard import assert_holds, edit, load

MOE, AUTOEP, AUTOEP_3 = map(case, ("ds0.20-z2-bf16-w4-moe", "ds0.20-z2-bf16-w2-autoep", "ds0.20-z3-bf16-w4-autoep"))
FLAGS = st.fixed_dictionaries({"round_robin_gradients": st.booleans(), "parameter_alignment": st.booleans()})
#: The holders of each share, the degree, the stage, ZeRO's other settings, and whether neighbours hold one share.
JOBS = st.tuples(st.integers(1, 7), st.sampled_from([1, 2, 4]), st.integers(1, 3), FLAGS, st.booleans())


def layout(folder):
    """Each flat buffer's parameters, as rank 0 has them."""
    model = min(file for file in folder.rglob("*model_states.pt") if not file.name.startswith("layer"))
    return [[(name, tuple(shape)) for name, shape in each.items()] for each in load(model)["param_shapes"]]


@settings(max_examples=15)
@given(st.sampled_from([MOE, AUTOEP, AUTOEP_3]), st.lists(JOBS, min_size=1, max_size=3), st.booleans())
def test_any_chain_gives_back_the_same_tensors_in_deepspeeds_order(source, chain, through_plain):
    last = (source.facts["world_size"] // 2, 2, source.facts["stage"], {}, False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = source.checkpoint
        for index, (copies, degree, stage, zero, data_first) in enumerate([*chain, last]):
            config = {key: value for key, value in source.facts["ds_config"].items() if "batch" not in key}
            config["zero_optimization"] = zero | {"stage": min(stage, 2) if source is MOE else stage}
            config["use_data_before_expert_parallelism"] = data_first
            if source is not MOE:
                config["expert_parallel"] = {"enabled": degree > 1 or not through_plain, "autoep_size": degree}
            out = Path(scratch, str(index))
            shardwright.reshard(
                folder,
                out,
                world_size=copies * degree,
                expert_parallel=degree,
                config=config,
                schedule="steps",
                model_parameters="generator",
            )
            folder = out
        assert_holds(folder, source)
        assert layout(folder) == layout(source.checkpoint)


@given(st.integers(1, 12), st.integers(1, 6), st.integers(1, 6), st.booleans(), st.booleans())
def test_each_expert_is_in_one_share_and_each_share_has_its_holders(degree, per_share, copies, stacked, data_first):
    ranks = ExpertRanks(degree * copies, degree, data_first)
    assert sorted(rank for share in range(degree) for rank in ranks.holders(share)) == [*range(degree * copies)]
    assert all(ranks.share_of(rank) == share for share in range(degree) for rank in ranks.holders(share))

    layer = ExpertLayer("a.experts." if stacked else f"a.{NUMBERED}", degree * per_share, degree, stacked)
    values = torch.arange(layer.experts * 6.0).view(-1, 2, 3)
    whole = {"a.experts.w1": values} if stacked else {f"{layer.prefix}{e}.w": value for e, value in enumerate(values)}
    for share, expected in enumerate(values.chunk(degree)):
        held = dict(filter(None, (layer.holding(name, share) for name in whole)))
        parts = {name: holding.of(stored(whole[holding.name])) for name, holding in held.items()}
        assert b"".join(read(part.source) for part in parts.values()) == expected.numpy().tobytes()
        for name, part in parts.items():
            found = layer.stretch(name, part.shape, share)
            assert whole[found.name].shape == found.shape
            assert whole[found.name].flatten()[found.start :][: part.numel].numpy().tobytes() == read(part.source)


def stored(value):
    return Tensor(FP32, tuple(value.shape), Raw(value.contiguous().numpy().tobytes()))


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 5))
def test_the_fused_matrix_is_each_experts_gate_above_its_up(experts, rows, columns):
    fused, blocks = (
        torch.arange(experts * 2.0 * rows * columns).view(experts, -1, columns),
        MoeBlocks({"a.": MoeBlock()}),
    )
    halves = blocks.replaced({"a.experts.gate_up_proj": stored(fused)})
    for name, half in zip(("a.experts.w1", "a.experts.w3"), fused.chunk(2, 1), strict=True):
        assert (halves[name].shape, read(halves[name].source)) == (half.shape, read(stored(half).source))
    (again,) = blocks.restored(halves).values()
    assert (again.shape, read(again.source)) == (fused.shape, fused.numpy().tobytes())


def split_by_deepspeed(sizes, **limit):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    parameters = [torch.nn.Parameter(torch.empty(size, device="meta")) for size in sizes.values()]
    for name, parameter in zip(sizes, parameters, strict=True):
        parameter.allreduce, parameter.group_name, parameter.label = False, "ep_size_2", name
    groups = split({"name": "all", "params": parameters}, **limit)
    return [[each.label for each in group["params"]] for group in groups if group["params"]]  # as the engine does


@given(st.lists(st.integers(0, 9) | st.sampled_from([178_956_971, 178_956_970, 89_478_486, 3 * 10**8]), max_size=9))
def test_groups_are_cut_where_deepspeed_cuts_them(sizes):
    named = {str(index): size for index, size in enumerate(sizes)}
    assert expert_groups.cut_by_size(named, expert_groups.MAX_GROUP_SIZE) == split_by_deepspeed(named)


@each_case([MOE, AUTOEP])
def test_the_size_limit_makes_more_groups_at_a_lower_degree_and_the_schedule_follows(case, tmp_path, monkeypatch):
    """The limit is made so small that the saved job's largest group of experts just keeps to it."""
    source, before = case, layout(case.checkpoint)
    limit = max(sum(math.prod(shape) for name, shape in group if "experts" in name) for group in before)
    monkeypatch.setattr(expert_groups, "MAX_GROUP_SIZE", limit)
    config = source.facts["ds_config"] | ({"expert_parallel": {"enabled": True}} if source is AUTOEP else {})
    ranks = source.facts["world_size"]
    shardwright.reshard(source.checkpoint, tmp_path / "low", world_size=ranks, expert_parallel=1, config=config)
    low = layout(tmp_path / "low")
    matrices = [{name: math.prod(shape) for name, shape in group if len(shape) > 1} for group in low]
    experts = [group for group in matrices if any("experts" in name for name in group)]
    joined = {name: size for group in experts for name, size in group.items()}
    assert [*map(list, experts)] == split_by_deepspeed(joined, max_group_size=limit)
    schedule = load(next(tmp_path.glob("low/*/mp_rank*")))["lr_scheduler"]
    assert len(before) < len(low) == len(schedule["base_lrs"]) == len(schedule["lr_lambdas"])

    shardwright.reshard(tmp_path / "low", tmp_path / "back", world_size=ranks, expert_parallel=2)
    assert layout(tmp_path / "back") == before
    assert_holds(tmp_path / "back", source)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (MOE, {"world_size": 3}, "multiple of 2"),
        (MOE, {"world_size": 3, "expert_parallel": 3}, "divides 4"),
        (MOE, {"stage": 3}, "cannot checkpoint at stage 3"),
        (MOE, {"config": AUTOEP.facts["ds_config"]}, "not AutoEP's"),
        (AUTOEP, {"config": {"zero_optimization": {"stage": 1}}, "expert_parallel": 2}, "no expert_parallel section"),
        (case("ds0.20-z0-fp32-w4-moe"), {}, "at the same degree"),
        (case("ds0.20-z2-bf16-w2-trainer"), {"expert_parallel": 2}, "no MoE block"),
    ],
)
def test_a_job_that_cannot_be_is_refused(source, options, words, tmp_path):
    with pytest.raises(shardwright.ShardwrightError, match=words):
        shardwright.reshard(source.checkpoint, tmp_path / "out", **{"world_size": 2} | options)
    assert not list(tmp_path.iterdir())


def test_autoep_is_undone_only_for_a_model_whose_blocks_are_known(tmp_path):
    source = AUTOEP.copy_to(tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"model_type": "llama4_text"}))
    with pytest.raises(shardwright.UnsupportedError, match="no preset for llama4_text"):
        shardwright.reshard(source, tmp_path / "out", world_size=2, expert_parallel=1)
    with pytest.raises(shardwright.UnsupportedError, match="no preset for llama4_text"):
        shardwright.export(source, tmp_path / "out")

    (source / "config.json").write_text(json.dumps(config | {"model_type": "olmoe"}))
    shardwright.export(source, tmp_path / "olmoe")

    edit(source.glob("*/mp_rank*"), lambda state: state["ds_config"]["expert_parallel"].update(expert_w3="up_proj"))
    with pytest.raises(shardwright.UnsupportedError, match="nothing shows how that block held its experts"):
        shardwright.export(source, tmp_path / "out")
    with pytest.raises(shardwright.UnsupportedError, match="holds its experts without AutoEP"):
        shardwright.reshard(source, tmp_path / "out", world_size=2, expert_parallel=1)
    shardwright.reshard(source, tmp_path / "out", world_size=4, expert_parallel=4)
    assert_holds(tmp_path / "out", AUTOEP)


def test_a_plain_run_gains_autoep_only_once_the_order_of_its_parameters_is_known(cli, tmp_path):
    shardwright.reshard(AUTOEP.checkpoint, tmp_path / "plain", world_size=2, expert_parallel=1)
    gain = "reshard", tmp_path / "plain", tmp_path / "out", "--world-size", 2, "--expert-parallel", 2
    assert "--model-parameters list" in cli(*gain, status=2).output
    assert not (tmp_path / "out").exists()
    cli(*gain, "--model-parameters", "generator")
    assert layout(tmp_path / "out") == layout(AUTOEP.checkpoint)
