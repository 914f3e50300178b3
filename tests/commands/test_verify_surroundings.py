"""What lies around whole shards: the framework's files, model files, and signs of another world size."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright import verify
from shardwright.checkpoint.findings import CODES
from shardwright.commands.latest import first_blocking_finding
from shardwright.runs.saves import list_saves
from shardwright.storage.addresses import locate
from tests import damage
from tests.cases import ROOT, case
from tests.damage import STAGES, codes, only


@pytest.fixture(params=[2, 3])
def trainer(request, tmp_path):
    return case(f"ds0.20-z{request.param}-bf16-w2-trainer").copy_to(tmp_path / "run") / "checkpoint-3"


def blocking_finding(root):
    problem = first_blocking_finding(list_saves(locate(root))[-1:], quick=True, progress=None)
    return problem and problem.code


@pytest.mark.parametrize(
    ("name", "code", "ok", "resumes"),
    [
        ("trainer_state.json", "trainer-state-missing", False, False),
        ("scheduler.pt", "scheduler-missing", False, False),
        ("latest", "latest-missing", True, False),
        ("rng_state_1.pth", "rng-missing", True, True),
    ],
)
def test_what_trainer_needs(trainer, name, code, ok, resumes):
    assert blocking_finding(trainer) is None
    (trainer / name).unlink()
    result = verify(trainer)
    assert only(result, code).file == str(trainer / name)
    assert (result.ok, result.good_for) == (ok, "resuming" if resumes else "weights")
    assert blocking_finding(trainer) == (None if resumes else code)


@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt", "rng_state_0.pth"])
def test_a_half_written_trainer_file_leaves_the_weights(trainer, name):
    os.truncate(trainer / name, 300)
    result = verify(trainer)
    assert [each.file for each in result.findings if each.severity == "error"] == [str(trainer / name)]
    assert result.good_for == "weights"


def test_a_flipped_bit_in_the_rng_state_is_found(trainer):
    damage.flip_bit(trainer / "rng_state_0.pth")
    assert only(verify(trainer), "checksum-mismatch").leaves == "weights"


def test_what_accelerate_needs(tmp_path):
    root = case("ds0.20-z2-bf16-w2-accelerate").copy_to(tmp_path / "state")
    (root / "scheduler.bin").unlink()
    assert (codes(verify(root)), blocking_finding(root)) == (["scheduler-missing"], None)
    for file in root.glob("random_states_*"):
        file.unlink()
    assert "ranks 0-1" in only(verify(root), "rng-missing").cause
    assert blocking_finding(root) == "scheduler-missing"


def test_what_lightning_needs(tmp_path):
    root = case("ds0.20-z2-bf16-w2-lightning").copy_to(tmp_path / "last.ckpt")
    (root / "latest").unlink()
    subprocess.run(only(verify(root), "latest-missing").command, shell=True, check=True)
    assert codes(verify(root)) == []
    damage.resave(damage.model_file(root), lambda _, data: data.replace(b"\x05\0\0\0loops", b"\x05\0\0\0other"))
    assert blocking_finding(root) == "lightning-state-missing"


@pytest.mark.parametrize("name", ["checkpoint-3", "renamed"])
def test_a_save_only_model_folder_is_no_damage(tmp_path, name):
    root = case("ds0.20-z2-bf16-w2-trainer").copy_to(tmp_path / "run") / "checkpoint-3"
    shutil.rmtree(root / "global_step3")
    for file in (root / "latest", root / "scheduler.pt", *root.glob("rng_*")):
        file.unlink()
    root = root.rename(root.with_name(name))
    result = verify(root)
    assert (result.ok, result.good_for, codes(result)) == (True, "weights", ["save-only-model"])
    save_file({}, root / "model.safetensors")
    assert (verify(root).ok, verify(root).good_for) == (False, "nothing")


HOLLOW = {"wte.weight": torch.empty(0, dtype=torch.bfloat16), "ln.bias": torch.ones(3)}


@pytest.mark.parametrize(
    ("name", "write", "code"),
    [
        ("model.safetensors", lambda file: file.write_bytes(b""), "model-file-empty"),
        ("model.safetensors", lambda file: save_file({}, file), "model-file-empty"),
        ("model.safetensors", lambda file: save_file(HOLLOW, file), "model-file-placeholders"),
        ("model.safetensors", lambda file: file.write_text("version https://git-lfs"), "model-file-damaged"),
        ("pytorch_model.bin", lambda file: torch.save(HOLLOW, file), "model-file-placeholders"),
        ("pytorch_model.bin", lambda file: torch.save({}, file), "model-file-empty"),
        ("pytorch_model.bin", Path.mkdir, "model-file-is-folder"),
        ("../model.safetensors", lambda file: save_file(HOLLOW, file), "model-file-placeholders"),
    ],
)
def test_a_useless_model_file_is_a_warning_with_the_export_that_rebuilds_it(cli, trainer, name, write, code):
    write(trainer / name)
    result = verify(trainer.parent)
    assert (result.ok, result.good_for) == (True, "resuming")
    words = shlex.split(only(result, code).command)
    cli(*words[1:])
    assert load_file(Path(words[3], "model.safetensors"))["transformer.wte.weight"].shape == (37, 10)


def test_an_adapter_of_placeholders_is_rebuilt(cli, tmp_path):
    root = case("ds0.20-z3-bf16-w2-trainer-lora").copy_to(tmp_path / "run") / "checkpoint-3"
    good = load_file(root / "adapter_model.safetensors")
    save_file({name: torch.empty(0) for name in good}, tmp_path / "hollow")
    (tmp_path / "hollow").replace(root / "adapter_model.safetensors")
    words = shlex.split(only(verify(root), "model-file-placeholders").command)
    cli(*words[1:])
    assert load_file(Path(words[3], "adapter_model.safetensors")).keys() == good.keys()


def test_the_file_that_older_trainers_demand(cli, trainer):
    (trainer / "model.safetensors").unlink(missing_ok=True)
    cli(*shlex.split(only(verify(trainer), "pytorch-model-bin-missing").command)[1:])
    assert codes(verify(trainer)) == []


@pytest.mark.parametrize("stage", STAGES)
def test_an_unexpected_world_size_fails_with_the_likely_mistake(cli, stage):
    root = case(STAGES[stage]).checkpoint
    cli("verify", root, "--expect-world-size", 3)
    assert "1 node of 2 took part" in cli("verify", root, "--expect-world-size", 6, status=1).stdout
    cli("verify", root, "--expect-world-size", 0, status=2)


def test_one_rank_of_six():
    found = only(verify(case("ds0.20-z0-fp32-w1").checkpoint, expect_world_size=6), "world-size-mismatch")
    assert "--num_gpus" in found.advice


def test_the_runs_other_files_can_imply_another_world_size(trainer):
    shutil.copyfile(trainer / "rng_state_1.pth", trainer / "rng_state_7.pth")
    result = verify(trainer)
    assert only(result, "world-size-mismatch").cause.endswith("are of 8")
    assert result.ok


@pytest.mark.slow
def test_an_earlier_save_with_more_ranks_is_a_sign_too(tmp_path):
    damage.make_run(tmp_path, STAGES[2], [1])
    damage.make_run(tmp_path, "ds0.20-z3-bf16-w2-wrapped", [2])
    assert "global_step1" in only(verify(tmp_path), "world-size-mismatch").cause


def test_the_reference_has_every_finding_with_its_severity():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    rows = re.findall(r"^\| (`[a-z`, -]+`) \| (error|warning|note)\b", page, re.MULTILINE)
    assert {code.strip("`"): severity for codes, severity in rows for code in codes.split(", ")} == CODES
