"""`reshard` of pipeline and AutoTP saves: the arithmetic for many sizes, and refusals."""

import json
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.holdings import Holding
from shardwright.formats.deepspeed.splits import Slicing, along
from shardwright.formats.deepspeed.writing.tensor_cuts import Cutter
from shardwright.tensors import FP32, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw
from tests.cases import case
from tests.commands.test_reshard import assert_holds, load

PIPE, PIPE_0 = case("ds0.20-z1-bf16-w4-pipe"), case("ds0.20-z0-bf16-w4-pipe")
AUTOTP, AUTOTP_3 = case("ds0.20-z2-bf16-w4-autotp"), case("ds0.20-z3-bf16-w4-autotp")
FLAGS = st.fixed_dictionaries({"round_robin_gradients": st.booleans(), "parameter_alignment": st.booleans()})
LLAMA = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 4}
BOUNDARIES = st.sets(st.integers(1, 4), min_size=1).map(lambda inner: (0, *sorted(inner), 5))


def flat(folder, pattern):
    """What the optimizer files hold of the masters and moments, by file."""
    found = {}
    for file in folder.rglob(pattern):
        saved = load(file)["optimizer_state_dict"]
        states = saved["base_optimizer_state"]["state"].values()
        moments = [state[key].tolist() for state in states for key in ("exp_avg", "exp_avg_sq")]
        found[file.name] = [each.tolist() for each in saved["single_partition_of_fp32_groups"]], moments
    return found


def model_config(folder, **changes):
    (file := Path(folder, "config.json")).write_text(json.dumps(LLAMA | changes))
    return file


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 7), BOUNDARIES, FLAGS), min_size=1, max_size=3))
def test_any_chain_of_pipelines_gives_back_deepspeeds_own_files(chain):
    with tempfile.TemporaryDirectory() as scratch:
        folder = PIPE.checkpoint
        for index, (ranks, parts, zero) in enumerate([*chain, (2, (0, 3, 5), {})]):
            config = {"bf16": {"enabled": True}, "zero_optimization": zero | {"stage": 1}}
            out, size = Path(scratch, str(index)), ranks * (len(parts) - 1)
            shardwright.reshard(folder, out, world_size=size, pipeline_parts=parts, config=config)
            folder = out
        assert flat(folder, "*optim_states.pt") == flat(PIPE.checkpoint, "*optim_states.pt")
        for saved in PIPE.checkpoint.rglob("*model_states.pt"):
            ours, theirs = load(next(folder.rglob(saved.name))), load(saved)
            if saved.name.startswith("layer"):
                assert list(ours) == list(theirs)
                assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
            else:
                assert all(ours[key] == theirs[key] for key in ("param_shapes", "lr_scheduler", "module"))


@pytest.mark.parametrize(("source", "kind"), [(PIPE, "pipeline"), (AUTOTP, "tensor")])
def test_the_old_job_and_the_new_are_both_counted_in_gpus(cli, tmp_path, source, kind):
    printed = cli("reshard", source.checkpoint, tmp_path / "out", "--world-size", 2, f"--{kind}-parallel", 2).stdout
    assert f"4 ranks, step 3, {kind} parallel 2" in printed
    assert f"2 ranks, bf16, {kind} parallel 2" in printed


def test_a_bf16_pipeline_at_stage_0_becomes_one_at_stage_1(tmp_path):
    result = shardwright.reshard(PIPE_0.checkpoint, tmp_path / "out", world_size=4)
    assert (result.stage, result.pipeline_parallel) == (1, 2)
    assert "zero_optimization.stage: 1" in result.keep
    assert shardwright.diff(PIPE_0.checkpoint, tmp_path / "out", optimizer=True).same


@settings(max_examples=8)
@given(
    st.sampled_from([AUTOTP, AUTOTP_3]),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), FLAGS), min_size=1, max_size=3),
)
def test_any_chain_of_autotp_gives_back_the_same_tensors(source, chain):
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = source.checkpoint, model_config(scratch)
        for index, (ranks, degree, stage, zero) in enumerate([*chain, (2, 2, 2, {})]):
            config = {"bf16": {"enabled": True}, "zero_optimization": zero | {"stage": stage}}
            config["tensor_parallel"] = {"autotp_size": degree}
            out = Path(scratch, str(index))
            shardwright.reshard(folder, out, world_size=ranks * degree, config=config, model_config=model)
            folder = out
        assert_holds(folder, source)
        if source is AUTOTP:
            assert flat(folder, "*optim_states.pt") == flat(source.checkpoint, "*optim_states.pt")
            ours, theirs = (load(next(f.rglob("mp_rank_01_model*"))) for f in (folder, source.checkpoint))
            assert ours["universal_checkpoint_info"]["affine_map"] == theirs["universal_checkpoint_info"]["affine_map"]
            assert ours["global_samples"] == theirs["global_samples"]


def test_samples_that_the_ranks_of_autotp_shared_count_once(tmp_path):
    result = shardwright.reshard(AUTOTP.checkpoint, tmp_path / "out", world_size=2)
    assert (result.tensor_parallel, result.global_batch, result.samples) == (1, 4, 12)
    assert load(next(tmp_path.rglob("mp_rank_00_model*")))["global_samples"] == 12


@given(
    st.integers(1, 300),
    st.integers(2, 9),
    st.integers(1, 12),
    st.sampled_from([1, 3, 8, 64]),
    st.sampled_from(["model.layers.0.self_attn.q_proj", "model.layers.0.mlp.fc1", "lm_head", "blocks.0.w2"]),
)
def test_the_widths_are_deepspeeds(size, ranks, heads, grain, module):
    shard = pytest.importorskip("deepspeed.module_inject.tp_shard")
    cutter = Cutter({"num_key_value_heads": heads}, {"tp": {"tp_grain_size": grain}}, ranks, True)
    meta = shard.AutoTPMeta(num_kv_heads=heads, tp_grain_size=grain)
    assert cutter.cut([f"{module}.weight"], 0, [size]).widths == [shard.get_shard_size_list(size, ranks, meta, module)]


@given(st.data(), st.integers(0, 1), st.integers(1, 5), st.integers(1, 6))
def test_each_rank_gets_its_share_of_each_part(data, axis, ranks, other):
    part = st.tuples(st.integers(1, 4), *[st.integers(0, 4)] * (ranks - 1)).map(list)
    slicing = Slicing(axis, data.draw(st.lists(part, min_size=1, max_size=3)))
    shape = (sum(map(sum, slicing.widths)), other)[:: -1 if axis else 1]
    whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    pieces, shapes = whole.split([width for each in slicing.widths for width in each], axis), []
    for rank in range(ranks):
        own = Holding("", [slicing.cut(rank)]).of(Tensor(FP32, shape, Raw(whole.numpy().tobytes())))
        expected = torch.cat(pieces[rank::ranks], axis)
        assert (own.shape, bytes(read(own.source))) == (expected.shape, expected.numpy().tobytes())
        shapes.append(own.shape)
    split = along(axis, shapes, slicing.widths)
    assert [split.cut(rank) for rank in range(ranks)] == [slicing.cut(rank) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (PIPE, {"pipeline_parallel": 3}, "Add --pipeline-parts"),
        (PIPE, {"pipeline_parts": (0, 2, 4)}, "has at least 5 layers"),
        (PIPE, {"pipeline_parts": (0, 2, 5, 6)}, "layer 4 has no file, and may be a function or the tied module"),
        (PIPE, {"stage": 2}, "cannot run one at ZeRO stage 2"),
        (PIPE, {"tensor_parallel": 3}, "pipeline and tensor parallelism together"),
        (case("ds0.20-z2-bf16-w3-frozen"), {"pipeline_parts": (0, 1, 2)}, "is not a pipeline's"),
        (case("ds0.20-z2-bf16-w3-frozen"), {"tensor_parallel": 2, "model": {}}, "not a plain causal language model"),
        (AUTOTP, {"tensor_parallel": 3}, "Give it with --model-config"),
        (AUTOTP, {"tensor_parallel": 3, "model": {"num_key_value_heads": 1}}, "q_proj.weight was not cut where"),
        (AUTOTP, {"tensor_parallel": 3, "model": {"model_type": "other"}}, "does not divide evenly"),
        (AUTOTP, {"tensor_parallel": 3, "model": {"num_key_value_heads": 2}}, "some of 3 ranks with nothing of"),
    ],
)
def test_what_the_files_do_not_prove_is_refused(tmp_path, source, options, words):
    given = {key: value for key, value in options.items() if key != "model"}
    if "model" in options:
        given["model_config"] = model_config(tmp_path, **options["model"])
    with pytest.raises(ShardwrightError) as raised:
        shardwright.reshard(source.checkpoint, tmp_path / "out", world_size=6, **given)
    assert words in f"{raised.value.cause} {raised.value.advice}"
    assert not (tmp_path / "out").exists()
