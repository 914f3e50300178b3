"""Real FSDP saves under every command that reads, with the truth from their live jobs."""

import contextlib
import json
import os
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from shardwright.errors import OutputError, UsageError
from tests.cases import DATA, SHARED, Case, assert_identical, each_case, snapshot
from tests.damage import codes, flip_bit

CASES = [
    Case(each) for _, each in sorted({p.name: p for p in (*SHARED.glob("fsdp/fsdp*"), *DATA.glob("fsdp*"))}.items())
]
BARE, TRAINER, VERL = (Case(DATA / name) for name in ("fsdp2-w2-bare-frozen", "fsdp2-w2-trainer", "fsdp2-w3-perrank"))


def shards(folder):
    names = r".*\.distcp|(model|optim)_world.*|pytorch_model_fsdp\.bin|optimizer\.bin"
    return sorted(path for path in folder.rglob("*") if re.fullmatch(names, path.name))


@each_case(CASES)
def test_it_exports_bit_for_bit(case, tmp_path):
    out = tmp_path / "model.safetensors"
    result = shardwright.export(case.checkpoint, out, optimizer=True, tied="copy", allow_missing=case.lacks_frozen)
    assert_identical(load_file(out), case.weights())
    assert_identical(load_file(tmp_path / "optimizer.safetensors"), case.state())
    assert (result.step, result.world_size, result.unchecked) == (3, case.facts["world_size"], ())
    assert shardwright.diff(case.checkpoint, out, optimizer=True).same


@each_case(CASES)
def test_it_is_whole_and_described(case, cli):
    assert codes(shardwright.verify(case.checkpoint), "error") == []
    found = shardwright.inspect(case.checkpoint, tensors=True)
    assert found.good_for == "resuming"
    assert list(dict.fromkeys(found.learning_rates)) in (
        rates := list(dict.fromkeys(group["lr"] for group in case.facts["param_groups"])),
        rates[::-1],
    )
    assert found.parameters.trained == sum(t.numel() for key, t in case.truth.items() if key.startswith("fp32/"))
    assert case.lacks_frozen or {t.name: t.tied_to for t in found.tensors if t.tied_to} == case.facts["tied"]
    assert shardwright.latest(case.checkpoint).step == 3
    assert not re.search("None|DeepSpeed", cli("inspect", case.checkpoint).output)


@each_case(CASES)
def test_a_flipped_bit_is_found_in_any_file(case, tmp_path):
    folder = case.copy_to(tmp_path / "run")
    rows = [t.reshape(-1)[i : i + 4].numpy().tobytes() for t in case.truth.values() for i in (0, max(t.numel() - 4, 0))]
    flipped = 0
    for file in shards(folder):
        data = file.read_bytes()
        for row in [row for row in rows if len(row) == 16 and all(row[3::4]) and row in data][:1]:
            flip_bit(file, data.index(row))
            found = [each for each in shardwright.verify(folder).findings if each.severity == "error"]
            assert [(each.code, each.file) for each in found] == [("checksum-mismatch", str(file))]
            file.write_bytes(data)
            flipped += 1
    assert flipped > 1


@each_case([BARE, TRAINER, VERL])
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 3000)], ids=["missing", "cut"])
def test_a_missing_or_cut_file_is_named(case, damage, tmp_path):
    for number in (0, -1):
        folder = case.copy_to(tmp_path / str(number))
        damage(file := shards(folder)[number])
        assert [each.file for each in shardwright.verify(folder).findings if each.severity == "error"] == [str(file)]
        with pytest.raises(shardwright.DamagedError, match=file.name):
            shardwright.export(folder, tmp_path / "out.safetensors")
        assert not (tmp_path / "out.safetensors").exists()


def _shift_a_chunk(metadata):
    metadata.state_dict_metadata["model.embed.weight"].chunks.pop()


def _lead_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../__0_0.distcp"


def _transform(metadata):
    next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.rot13/1"]


def _swap(metadata):
    by_name = {index.fqn: index for index in metadata.storage_data if index.offset and not any(index.offset)}
    a, b, spans = by_name["model.embed.weight"], by_name["model.blocks.0.up.weight"], metadata.storage_data
    spans[a], spans[b] = spans[b], spans[a]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_shift_a_chunk, "embed.weight leave a gap"),
        (_lead_outside, "beside it"),
        (_transform, "rot13"),
        (_swap, "overwr"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(change, words, tmp_path):
    file = BARE.copy_to(tmp_path / "dcp") / ".metadata"
    change(metadata := pickle.loads(file.read_bytes()))
    file.write_bytes(pickle.dumps(metadata))
    with pytest.raises(shardwright.ShardwrightError, match=words):
        shardwright.export(file.parent, tmp_path / "out.safetensors")
    assert os.listdir(tmp_path) == ["dcp"]


def a_run(case, folder, steps):
    """The one real save again at other steps, written in that order."""
    source = next(path for path in case.checkpoint.iterdir() if path.is_dir())
    saves = [folder / f"{source.name[:-1]}{step}" for step in steps]
    for step, save in zip(steps, saves, strict=True):
        shutil.copytree(source, save, copy_function=shutil.copyfile)
        if (state := save / "trainer_state.json").exists():
            state.write_text(json.dumps(json.loads(state.read_text()) | {"global_step": step}))
    return saves


@each_case([TRAINER, VERL])
def test_latest_and_prune_follow_a_run(case, tmp_path):
    first, second, third, newest, torn = a_run(case, tmp_path, (3, 6, 9, 12, 15))
    shards(torn)[0].unlink()
    note = shards(second)[0].with_name("notes.txt")
    note.write_text("mine")
    assert shardwright.latest(tmp_path).path == str(newest)
    kept = snapshot(third) | snapshot(newest) | snapshot(torn)
    shardwright.prune(tmp_path, keep=2)
    assert not first.exists()
    assert [path for path in second.rglob("*") if path.is_file()] == [note]
    assert snapshot(third) | snapshot(newest) | snapshot(torn) == kept
    with pytest.raises(UsageError, match="one checkpoint"):
        shardwright.prune(newest, keep=1)


@each_case([TRAINER, VERL])
def test_thinning_leaves_the_weights(case, tmp_path):
    old, new = a_run(case, tmp_path / "run", (3, 6))
    assert [each.action for each in shardwright.prune(old.parent, keep=1, thin=True).checkpoints] == ["thin", "keep"]
    assert not list(old.rglob("optim*"))
    assert codes(shardwright.verify(old), "error") == []
    assert shardwright.diff(old, new).same
    assert not shardwright.prune(old.parent, keep=1).changes


def test_prune_keeps_what_may_be_another_runs(tmp_path):
    a_run(TRAINER, tmp_path, (9, 12))
    a_run(VERL, tmp_path, (3,))
    BARE.copy_to(tmp_path / "step-3")
    assert [os.path.basename(each.path) for each in shardwright.prune(tmp_path, keep=1).changes] == ["checkpoint-9"]


def test_verls_tracker_is_heeded(tmp_path):
    _, named, ahead = a_run(VERL, tmp_path, (3, 6, 9))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("6")
    assert shardwright.inspect(tmp_path).path == str(named)
    assert [each.action for each in shardwright.prune(tmp_path, keep=1).checkpoints] == ["delete", "keep", "keep"]
    shutil.copytree(named / "actor", named / "critic")
    assert [each.path for each in shardwright.latest(tmp_path).skipped] == [str(ahead)]


@each_case([BARE, TRAINER, VERL])
def test_gather_and_also_join_the_nodes(case, tmp_path):
    first, second = case.copy_to(tmp_path / "a"), case.copy_to(tmp_path / "b")
    for path in [path for path in first.rglob("*") if path.is_file()]:
        theirs = re.search(r"__1_0|rank_1|state_1", path.name)
        (path if theirs else second / path.relative_to(first)).unlink()
    with pytest.raises(shardwright.DamagedError):
        shardwright.gather([first], tmp_path / "out")
    assert codes(shardwright.verify(first, also=[second]), "error") == []
    shardwright.gather([first, second], out := tmp_path / "out")
    source = next((path for path in case.checkpoint.iterdir() if path.is_dir()), case.checkpoint)
    assert {p.relative_to(out): data for p, data in snapshot(out).items()} == {
        p.relative_to(source): data for p, data in snapshot(source).items()
    }


@each_case([BARE, TRAINER, VERL])
def test_force_never_replaces_one(case, tmp_path):
    folder = case.copy_to(tmp_path / "run")
    before = snapshot(folder)
    for write in (
        shardwright.export,
        shardwright.gather,
        lambda *paths, **k: shardwright.reshard(*paths, to="dcp", **k),
    ):
        with pytest.raises(OutputError):
            write(TRAINER.checkpoint if case is BARE else BARE.checkpoint, folder, force=True)
    assert snapshot(folder) == before


def stack(*, seed=0):
    torch.manual_seed(seed)
    layers = {name: torch.nn.Linear(3, 3, bias=False) for name in ("a", "b", "c")}
    return torch.nn.ModuleDict({"first": torch.nn.Linear(5, 3), **layers, "last": torch.nn.Linear(3, 2)})


def stepped(parameters):
    optimizer = torch.optim.AdamW(parameters)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("trained", [("first", "a", "b", "c", "last"), ("first", "b", "last"), ("c", "b", "a")])
def test_numbered_state_is_named_only_where_it_can_be_no_others(trained, tmp_path):
    model = stack()
    optimizer = stepped([each for name in trained for each in model[name].parameters()])
    saved = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()], "global_step": 1}
    torch.save(saved, tmp_path / "a.ckpt")
    shardwright.export(tmp_path / "a.ckpt", tmp_path / "out.safetensors", optimizer=True, allow_missing=True)
    found = {
        key[8:]: t for key, t in load_file(tmp_path / "optimizer.safetensors").items() if key.startswith("exp_avg/")
    }
    assert_identical(found, {name: optimizer.state[model.get_parameter(name)]["exp_avg"] for name in found})
    assert len(found) == {5: 7, 3: 4 if "first" in trained else 1}[len(trained)]


def test_lightnings_single_files_are_a_run(tmp_path):
    model = stack()
    state = {"state_dict": model.state_dict(), "optimizer_states": [stepped(model.parameters()).state_dict()]}
    files = [tmp_path / f"epoch=0-step={step}.ckpt" for step in (5, 10, 20)]
    for step, file in zip((5, 10, 20), files, strict=True):
        torch.save(state | {"global_step": step, "pytorch-lightning_version": "2.6.6", "loops": {}}, file)
    os.truncate(files[2], 900)
    assert shardwright.latest(tmp_path).path == str(files[1])
    assert shardwright.inspect(files[1]).framework == "Lightning"
    with pytest.raises(OutputError):
        shardwright.export(files[0], files[1], force=True)
    shardwright.prune(tmp_path, keep=1)
    assert set(tmp_path.iterdir()) == set(files[1:])


def test_thinning_does_not_follow_a_link(tmp_path):
    old, _ = a_run(TRAINER, tmp_path / "run", (3, 6))
    (old / "optimizer_0").symlink_to((old / "optimizer_0").rename(tmp_path / "elsewhere"))
    assert not shardwright.prune(old.parent, keep=1, thin=True).changes


@each_case([BARE, VERL])
def test_it_loads_into_a_model(case):
    from tests.live.models import Block, TinyLM

    model = TinyLM()
    model.blocks.append(Block(0))
    shardwright.load_into(model, case.checkpoint)
    assert_identical(model.state_dict(), case.weights())


def test_torchtitans_names_go_to_one_file_only(tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = {"tok_embeddings.weight": torch.randn(5, 3), "norm.weight": torch.randn(3)}
    dcp.save(weights | {"train_state": {"step": 4}}, checkpoint_id=tmp_path / "step-4", no_dist=True)
    assert shardwright.export(tmp_path, tmp_path / "out.safetensors").step == 4
    assert_identical(load_file(tmp_path / "out.safetensors"), weights)
    with pytest.raises(shardwright.UnsupportedError, match="torchtitan"):
        shardwright.export(tmp_path, tmp_path / "folder")


def test_megatrons_tracker_names_its_own_folders(tmp_path):
    named, _ = (BARE.copy_to(tmp_path / f"iter_{step:07}") for step in (7, 9))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7")
    assert (shardwright.inspect(tmp_path).path, shardwright.inspect(tmp_path).step) == (str(named), 7)


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_lora_beside_its_base_keeps_its_names(prefix, tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = {prefix + name: torch.randn(3, 3) for name in ("q.weight", "q.lora_A.weight", "q.lora_B")}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "save", no_dist=True)
    shardwright.export(tmp_path / "save", tmp_path / "out.safetensors")
    assert_identical(load_file(tmp_path / "out.safetensors"), weights)


@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_a_parameter_that_fell_behind_goes_to_zero_only_with_blank_state(gradient, tmp_path):
    model = stack()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        model.first.weight.grad = None if step else torch.full_like(model.first.weight, gradient)
        optimizer.step()
    torch.save({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, tmp_path / "a.ckpt")
    assert shardwright.inspect(tmp_path / "a.ckpt").step == 3
    refused = pytest.raises(shardwright.UnsupportedError, match=r"step count for first\.weight than")
    with refused if gradient else contextlib.nullcontext():
        shardwright.reshard(tmp_path / "a.ckpt", tmp_path / "out", to="native", world_size=2)
