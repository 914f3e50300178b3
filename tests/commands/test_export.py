"""`export` and its flags."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from tests.cases import assert_identical, case, snapshot

FROZEN = case("ds0.20-z3-bf16-w3-frozen")
TRAINER = case("ds0.20-z3-bf16-w2-trainer")


def load_folder(folder):
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in files.items()}


def edit_model_files(root, edit):
    for path in root.rglob("*model_states.pt"):
        state = torch.load(path, weights_only=False)
        edit(state)
        torch.save(state, path)


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_a_folder_of_shards_in_each_precision(cli, tmp_path, name, dtype):
    cli("export", FROZEN.checkpoint, tmp_path / "out", "--dtype", name, "--max-shard-size", "3KB", "--optimizer")
    assert_identical(load_folder(tmp_path / "out"), FROZEN.weights(dtype))
    assert_identical(load_file(tmp_path / "out/optimizer.safetensors"), FROZEN.state())
    sizes = [sum(t.nbytes for t in load_file(file).values()) for file in (tmp_path / "out").glob("model-*-of-*")]
    assert len(sizes) > 1
    assert max(sizes) <= 3000


@pytest.mark.parametrize("name", ["pytorch_model.bin", "a.pt", "a.PTH"])
@pytest.mark.parametrize("source", [FROZEN, case("ds0.20-z3-bf16-w3-frozentied")], ids=["trained tie", "frozen tie"])
def test_a_torch_file_holds_tied_weights_once_under_every_name(cli, tmp_path, name, source):
    cli("export", source.checkpoint, tmp_path / name)
    found = torch.load(tmp_path / name, weights_only=True)
    assert_identical(found, source.weights())
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()


@pytest.mark.parametrize(
    ("out", "flags", "has_head"),
    [
        ("out", [], False),
        ("out", ["--tied", "copy"], True),
        ("a.safetensors", [], True),
        ("a.safetensors", ["--tied", "drop"], False),
    ],
)
def test_tied(cli, tmp_path, out, flags, has_head):
    cli("export", TRAINER.checkpoint, tmp_path / out, *flags)
    expected = {name: value for name, value in TRAINER.weights().items() if has_head or name != "lm_head.weight"}
    assert_identical(load_folder(tmp_path / out) if out == "out" else load_file(tmp_path / out), expected)


def test_an_alias_stays_when_its_owner_is_left_out(cli, tmp_path):
    cli("export", FROZEN.checkpoint, tmp_path / "out", "--tied", "drop", "--exclude", "embed.*")
    assert load_folder(tmp_path / "out")["head.weight"].equal(FROZEN.weights()["embed.weight"])


def test_patterns(cli, tmp_path):
    flags = ["--include", "blocks.*", "--include", "gain", "--exclude", "*.bias"]
    cli("export", FROZEN.checkpoint, tmp_path / "a.safetensors", *flags)
    wanted = {n: v for n, v in FROZEN.weights().items() if n == "gain" or (n[:7] == "blocks." and n[-5:] != ".bias")}
    assert_identical(load_file(tmp_path / "a.safetensors"), wanted)
    assert (
        "matches no tensor" in cli("export", FROZEN.checkpoint, tmp_path / "b", "--include", "block", status=2).stderr
    )


def test_a_wrapper_is_pointed_out_and_stripped(cli, tmp_path):
    source = case("ds0.20-z3-bf16-w2-wrapped")
    assert "--strip-prefix lm." in cli("export", source.checkpoint, tmp_path / "a").stderr
    cli("export", source.checkpoint, tmp_path / "b", "--strip-prefix", "lm.", "--optimizer")
    assert_identical(load_folder(tmp_path / "b"), {name[3:]: value for name, value in source.weights().items()})
    state = {key.replace("/lm.", "/"): value for key, value in source.state().items()}
    assert_identical(load_file(tmp_path / "b/optimizer.safetensors"), state)
    assert "start with lm." in cli("export", source.checkpoint, tmp_path / "c", "--strip-prefix", "x.", status=2).stderr


@pytest.mark.parametrize(
    ("prefix", "version", "stays"),
    [
        ("_forward_module.", "1.9.5", ""),
        ("module.", "1.6.5", ""),
        ("module.", "2.6.6", "module."),
        ("_orig_mod.", "2.6.6", ""),
    ],
)
def test_only_the_tools_own_prefixes_go(tmp_path, prefix, version, stays):
    def wrap(state):
        state["module"] = {prefix + name: value for name, value in state["module"].items()}
        state["param_shapes"] = [{prefix + name: s for name, s in group.items()} for group in state["param_shapes"]]
        state.update({"pytorch-lightning_version": version, "shared_params": {}})

    source = case("ds0.20-z2-bf16-w2-lightning")
    edit_model_files(source.copy_to(tmp_path / "run"), wrap)
    shardwright.export(tmp_path / "run", tmp_path / "a.ckpt")
    found = torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert_identical(found["state_dict"], {stays + name: value for name, value in source.weights().items()})
    assert found["hyper_parameters"] == {"width": 13}


@pytest.mark.parametrize("name", ["ds0.20-z2-bf16-w2-exclfrozen", "ds0.8.3-z3-fp16-w2-frozen"])
def test_weights_that_were_never_saved(cli, tmp_path, name):
    source = case(name)
    assert "--allow-missing" in cli("export", source.checkpoint, tmp_path / "a", status=1).stderr
    assert not (tmp_path / "a").exists()
    assert "incomplete" in cli("export", source.checkpoint, tmp_path / "a", "--allow-missing").stderr

    frozen = {key[7:]: value.float() for key, value in source.truth.items() if key.startswith("frozen/")}
    (tmp_path / "base").mkdir()
    save_file(
        {n: torch.zeros_like(v) for n, v in source.weights().items()} | frozen, tmp_path / "base/model.safetensors"
    )
    cli("export", source.checkpoint, tmp_path / "b", "--base", tmp_path / "base")
    assert_identical(load_folder(tmp_path / "b"), source.weights() | frozen)


def test_with_every_optimizer_file_gone_the_16_bit_weights_need_asking_for(cli, tmp_path):
    source = case("ds0.20-z2-bf16-w3-frozen")
    for path in source.copy_to(tmp_path / "run").rglob("*optim_states.pt"):
        path.unlink()
    assert "ranks 0-2" in cli("export", tmp_path / "run", tmp_path / "a", status=1).stderr
    cli("export", tmp_path / "run", tmp_path / "a", "--allow-missing", "--dtype", "bf16")
    assert_identical(load_folder(tmp_path / "a"), source.weights(torch.bfloat16))


def test_overflow_in_fp16_is_pointed_out(tmp_path):
    root = FROZEN.copy_to(tmp_path / "run")
    edit_model_files(root, lambda state: state["module"]["positions"].fill_(1e6))
    assert any("infinite in positions" in note for note in shardwright.export(root, tmp_path / "a", dtype="fp16").notes)


def test_the_output_may_lie_in_the_checkpoint_and_has_the_usual_mode(cli, tmp_path):
    root = FROZEN.copy_to(tmp_path / "run")
    before, mask = snapshot(root), os.umask(0o027)
    try:
        cli("export", root, root / "pytorch_model.bin")
        cli("export", root, root / "new/folder")
    finally:
        os.umask(mask)
    assert before.items() <= snapshot(root).items()
    modes = [(root / name).stat().st_mode & 0o777 for name in ("pytorch_model.bin", "new/folder")]
    assert modes == [0o640, 0o750]


def test_json_and_no_framework_imported(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "shardwright",
        "export",
        TRAINER.checkpoint,
        tmp_path / "a",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert (result["version"], result["stage"], result["step"]) == (1, 3, 3)
    assert sorted(result["files"]) == sorted(map(str, (tmp_path / "a").iterdir()))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "deepspeed", "transformers"}
