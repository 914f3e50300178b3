"""Parallel, offloaded and universal saves with files missing, altered or in another form; and the sources for them."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import shardwright
from shardwright.formats.deepspeed.files import TagFolder, role_of
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.serialization.inert import as_dict
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import LocalPath
from shardwright.tensors import FP32, Tensor
from shardwright.transfer import joins, low_rank
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw, Slice
from tests.cases import DATA, assert_identical, case

AUTOTP, MOE, PIPE, NVME = (
    f"ds0.20-{n}" for n in ("z2-bf16-w4-autotp", "z2-bf16-w4-moe", "z1-bf16-w4-pipe", "z3-bf16-w2-nvme")
)
AUTOEP = "ds0.20-z2-bf16-w2-autoep"
UNIVERSAL = "ds0.20-z3-bf16-w3-frozen-universal"


def tag_copy(name, tmp_path):
    source = case(name)
    return source.copy_to(tmp_path / "run") / source.facts["tag"]


def edit_model_files(folder, change):
    for path in folder.glob("mp_rank_*_model_states.pt"):
        state = as_dict(open_torch_file(LocalPath(path)).value)
        change(state)
        path.write_bytes(read(torch_file(state)))


def refusal(cli, folder, *flags):
    output = cli("export", folder, folder.parent.parent / "out.safetensors", *flags, status=1).output
    assert not (folder.parent.parent / "out.safetensors").exists()
    return output


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (MOE, "layer_0_expert_3_mp_rank_00_model_states.pt"),
        (MOE, "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("ds0.20-z0-fp32-w4-moe", "expp_rank_1_mp_rank_00_optim_states.pt"),
        (PIPE, "layer_00-model_states.pt"),
        (PIPE, "layer_03-model_states.pt"),
        (PIPE, "mp_rank_01_model_states.pt"),
        ("ds0.20-z0-bf16-w4-pipe", "layer_02-model_states.pt"),
        ("ds0.20-z0-bf16-w4-pipe", "layer_00-model_states.pt"),
        (AUTOTP, "mp_rank_00_model_states.pt"),
        (AUTOTP, "mp_rank_01_model_states.pt"),
        (AUTOTP, "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        (NVME, "offloaded_tensors/rank01/exp_avg-44_61.tensor.swp"),
        (UNIVERSAL, "zero/embed.weight/fp32.pt"),
        (UNIVERSAL, "zero/gain/exp_avg_sq.pt"),
        (UNIVERSAL, "zero/optimizer_state.pt"),
    ],
)
def test_a_missing_file_is_named(cli, tmp_path, name, file):
    folder = tag_copy(name, tmp_path)
    (folder / file).unlink()
    assert file in refusal(cli, folder)


@pytest.mark.parametrize(
    ("name", "pattern", "named"),
    [
        (MOE, "layer_*", "4 expert files"),
        (PIPE, "layer_*", "layer_01-model_states.pt"),
        (AUTOTP, "*mp_rank_01*", "mp_rank_01_model_states.pt"),
        (AUTOTP, "*mp_rank_01_optim*", "optimizer files"),
        (AUTOTP, "*rank_[01]_mp_rank_0[01]_optim*", "optimizer files"),
        (NVME, "offloaded_tensors", "6 swap files"),
    ],
)
def test_a_whole_kind_of_file_is_missed(cli, tmp_path, name, pattern, named):
    folder = tag_copy(name, tmp_path)
    for path in folder.glob(pattern):
        (shutil.rmtree if path.is_dir() else os.remove)(path)
    assert named in refusal(cli, folder)


def test_what_is_left_of_two_slices_is_not_taken_for_a_sequence_parallel_job(cli, tmp_path):
    folder = tag_copy(AUTOTP, tmp_path)
    for rank in (0, 1):
        (folder / f"bf16_zero_pp_rank_{rank}_mp_rank_0{1 - rank}_optim_states.pt").unlink()
    assert "missing" in refusal(cli, folder)


def test_a_cut_swap_file_is_named(cli, tmp_path):
    folder = tag_copy(NVME, tmp_path)
    os.truncate(folder / "offloaded_tensors/rank00/44_61.tensor.swp", 4096)
    assert "44_61.tensor.swp: is cut short" in refusal(cli, folder)


@pytest.mark.parametrize(("name", "pattern"), [(MOE, "layer_0_expert_[12]*"), (PIPE, "layer_0[12]*"), (AUTOTP, "mp_*")])
def test_files_under_each_others_names_are_refused(cli, tmp_path, name, pattern):
    folder = tag_copy(name, tmp_path)
    one, other = folder.glob(pattern)
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)
    assert "was saved as" in refusal(cli, folder)


@pytest.mark.parametrize("name", [AUTOTP, MOE, PIPE, NVME, UNIVERSAL])
def test_the_listing_has_every_file_of_the_save(name):
    folder = case(name).checkpoint / case(name).facts["tag"]
    tag = TagFolder.scan(LocalPath(folder))
    listed = [*tag.files(), *(file for file in folder.rglob("*.swp") if role_of(str(file.relative_to(folder))))]
    assert sorted(map(str, listed)) == sorted(str(p) for p in folder.rglob("*") if p.is_file())
    assert not tag.plain


@pytest.mark.parametrize("name", [AUTOTP, f"{AUTOTP}-universal", "ds0.20-z3-bf16-w4-autotp", NVME, UNIVERSAL])
def test_groups_have_their_settings_and_whole_shapes(name):
    source = case(name)
    groups = read_contents(LocalPath(source.checkpoint / source.facts["tag"])).optimizer.groups
    assert [{key: group.settings[key] for key in ("lr", "weight_decay")} for group in groups] == source.facts[
        "param_groups"
    ]
    assert {group.step for group in groups} == {source.facts["optimizer_step"]}
    shapes = {f"fp32/{name}": shape for group in groups for name, shape in group.shapes.items()}
    assert shapes == {key: tuple(value.shape) for key, value in source.truth.items() if key.startswith("fp32/")}


def test_the_pattern_lists_of_older_releases_are_enough(tmp_path):
    folder = tag_copy(AUTOTP, tmp_path)
    edit_model_files(folder, lambda state: state["universal_checkpoint_info"].pop("affine_map"))
    shardwright.export(folder, tmp_path / "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), case(AUTOTP).weights())


def without_map(**changes):
    return lambda state: state["universal_checkpoint_info"].update(affine_map=None, **changes)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        (AUTOTP, lambda state: state.pop("universal_checkpoint_info"), "no record of how they were cut"),
        (AUTOTP, without_map(tp_replicated_parameter_patterns=[]), "embed_tokens.weight is not recorded"),
        (AUTOTP, without_map(tp_replicated_parameter_patterns=[".*(embed|norm|q_proj)"]), "the same model.layers.0"),
        (AUTOTP, lambda state: state["universal_checkpoint_info"]["affine_map"].update(version=2), "newer form"),
        (AUTOEP, lambda state: state["ds_autoep_layers"][0].update(checkpoint_format="new"), "in another form"),
        (AUTOEP, lambda state: state["ds_autoep_layers"][0]["expert_placement"]["ranks"][0].update(rank=2), "in order"),
    ],
    ids=["no record", "copies unlisted", "copies differ", "newer record", "newer AutoEP", "experts moved"],
)
def test_nothing_is_guessed(cli, tmp_path, name, change, said):
    folder = tag_copy(name, tmp_path)
    edit_model_files(folder, change)
    assert said in refusal(cli, folder)


def test_a_file_of_an_unknown_layout_is_not_passed_over(cli, tmp_path):
    folder = tag_copy(PIPE, tmp_path)
    shutil.copy(folder / "layer_01-model_states.pt", folder / "layer_01-sequence_01-model_states.pt")
    assert "layer_01-sequence_01-model_states.pt" in refusal(cli, folder)


def tensor(array):
    return Tensor(FP32, array.shape, Raw(array.astype("<f4").tobytes()))


def stretch(source, data):
    start, stop = sorted(data.draw(st.integers(0, source.size // 4)) for _ in range(2))
    return slice(start, stop), np.frombuffer(read(Slice(source, start * 4, (stop - start) * 4)), "<f4")


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3), st.lists(st.integers(0, 9), min_size=1, max_size=4), st.data()
)
def test_any_stretch_of_a_join_equals_numpy(shape, sizes, data):
    axis, random = data.draw(st.integers(0, len(shape) - 1)), np.random.default_rng(0)
    parts = [random.random((*shape[:axis], size, *shape[axis + 1 :]), np.float32) for size in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joins, "_BLOCK", 32)
        copies = joins.Agreed([joins.concatenate([*map(tensor, parts)], axis).source for _ in range(2)], ValueError)
        where, found = stretch(copies, data)
    assert np.array_equal(found, np.concatenate(parts, axis).ravel()[where])


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20), st.data())
def test_any_stretch_of_a_low_rank_sum_equals_torch(rows, rank, columns, data):
    random = torch.Generator().manual_seed(0)
    base, left, right = (
        torch.randn(each, generator=random) for each in ((rows, columns), (rows, rank), (rank, columns))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_rank, "_BLOCK", 16)
        where, found = stretch(
            low_rank.add_product(*(tensor(t.numpy()) for t in (base, left, right)), 0.7).source, data
        )
    assert np.allclose(found, (base + 0.7 * left @ right).flatten()[where], atol=1e-5)


def test_a_universal_pipeline_that_lists_the_groups_of_every_stage(tmp_path):
    """As DeepSpeed 0.20.4 converts one."""
    source = case("ds0.20-z1-bf16-w4-pipe")
    shardwright.export(DATA / "universal-0.20.4", tmp_path / "model.safetensors")
    got, truth = load_file(tmp_path / "model.safetensors"), source.weights()
    for name in (key.removeprefix("fp32/") for key in source.truth if key.startswith("fp32/")):
        assert torch.equal(got[name.replace("tied_modules.embed.", "0.")], truth[name]), name
