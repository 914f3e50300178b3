"""Bad input gives one clear error, the source stays as it was, and no partial output is left."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from shardwright.storage import disk
from tests.cases import assert_identical, case, snapshot

ZERO2, ZERO3 = case("ds0.20-z2-bf16-w3-frozen"), case("ds0.20-z3-bf16-w3-frozen")
RANK_1 = "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


def flip_a_master(path):
    state = torch.load(path, weights_only=False)["optimizer_state_dict"]
    master = state.get("fp32_flat_groups", state.get("single_partition_of_fp32_groups"))[0].detach()
    data = bytearray(path.read_bytes())
    data[data.index(master.numpy().tobytes()) + 40] ^= 1
    path.write_bytes(data)


def from_another_step(path):
    state = torch.load(path, weights_only=False)
    wrapper = state["optimizer_state_dict"]
    for each in wrapper.get("optimizer_state_dict", wrapper.get("base_optimizer_state"))["state"].values():
        each["step"] += 1
    torch.save(state, path)


def compress(path):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in members.items():
            new.writestr(name, data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"),
    "altered": flip_a_master,
    "another save": from_another_step,
    "saved as": lambda path: shutil.copy(path.with_name(path.name.replace("rank_1", "rank_0")), path),
    "link to a file that is gone": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
    "compressed": compress,
}


@pytest.mark.parametrize("source", [ZERO2, ZERO3], ids=["zero2", "zero3"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_shard_is_named(cli, tmp_path, source, cause):
    shard = source.copy_to(tmp_path / "run") / RANK_1
    DAMAGE[cause](shard)
    before = snapshot(tmp_path)
    error = json.loads(cli("export", tmp_path / "run", tmp_path / "new/out", "--json", status=1).stdout)["error"]
    assert cause in error["cause"]
    assert shard.name in error["file"] + error["cause"]
    assert error["advice"]
    assert snapshot(tmp_path) == before


def test_a_shard_of_another_model_is_refused(tmp_path):
    root = ZERO3.copy_to(tmp_path / "run")
    shutil.copyfile(case("ds0.20-z3-bf16-w3-frozentied").checkpoint / RANK_1, root / RANK_1)
    with pytest.raises(shardwright.DamagedError, match=r"rank_1.*different runs"):
        shardwright.open_checkpoint(root)


@pytest.mark.parametrize("folder", [True, False], ids=["folder", "file"])
@pytest.mark.parametrize("swap", [True, False], ids=["exchange", "two renames"])
def test_whichever_write_fails_the_output_is_the_old_or_the_new(tmp_path, monkeypatch, folder, swap):
    out = tmp_path / ("out" if folder else "out.safetensors")
    weights = out / "model.safetensors" if folder else out
    if not swap:
        monkeypatch.setattr(disk, "exchange", lambda *paths: False)
    for failing in itertools.count():
        shardwright.export(ZERO2.checkpoint, out, force=True, dtype="bf16")
        calls = itertools.count()

        def faulty(real, calls=calls, failing=failing):
            def call(*args):
                if next(calls) == failing:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return real(*args)

            return call

        with monkeypatch.context() as patch:
            for name in ("make_folder", "create", "reserve", "write", "sync", "sync_folder", "rename", "exchange"):
                patch.setattr(disk, name, faulty(getattr(disk, name)))
            try:
                shardwright.export(ZERO2.checkpoint, out, force=True)
                break
            except shardwright.ShardwrightError as error:
                message = str(error)
        assert "No space left" in message
        found = load_file(weights)
        assert_identical(found, ZERO2.weights(found["gain"].dtype))
        assert list(tmp_path.iterdir()) == [out]
    assert failing >= 6


def test_free_space_is_checked_first(cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.delattr(disk, "create")
    assert "1.0 kB of free space" in cli("export", ZERO2.checkpoint, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_in_the_middle_of_writing(tmp_path, number):
    model = ZERO2.copy_to(tmp_path / "run") / "global_step3/mp_rank_00_model_states.pt"
    state = torch.load(model, weights_only=False)
    state["module"]["positions"] = torch.zeros(1).expand(50_000_000)
    torch.save(state, model)
    script = f"""
import os, shardwright.cli.main, shardwright.storage.disk as disk
write = disk.write
disk.write = lambda file, at, data: (write(file, at, data), at == 4 << 20 and os.kill(os.getpid(), {int(number)}))
shardwright.cli.main.main()
"""
    command = [sys.executable, "-c", script, "export", tmp_path / "run", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.splitlines()[-2]) == (128 + number, "Error: interrupted")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_existing_output_is_kept_unless_forced(cli, tmp_path):
    (tmp_path / "out").mkdir()
    cli("export", ZERO2.checkpoint, tmp_path / "out", "--max-shard-size", "3KB")
    before = snapshot(tmp_path)
    assert "--force" in cli("export", ZERO2.checkpoint, tmp_path / "out", status=1).stderr
    assert snapshot(tmp_path) == before
    cli("export", ZERO2.checkpoint, tmp_path / "out", "--force")
    assert sorted(os.listdir(tmp_path / "out")) == ["model.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize(
    "out",
    [
        ".",
        "run",
        "run/pytorch_model",
        "run/scheduler.bin",
        "other",
        "link",
        "run/pytorch_model/mp_rank_00_model_states.pt",
    ],
)
def test_force_never_replaces_a_checkpoint(cli, tmp_path, out):
    root = case("ds0.20-z2-bf16-w2-accelerate").copy_to(tmp_path / "run")
    ZERO3.copy_to(tmp_path / "other")
    (tmp_path / "link").symlink_to(root)
    before = snapshot(tmp_path)
    cli("export", root, tmp_path / out, "--force", status=1)
    assert snapshot(tmp_path) == before


def test_names_stay_text(cli, tmp_path):
    model = ZERO2.copy_to(tmp_path / "run \x1b[31m") / "global_step3/mp_rank_00_model_states.pt"
    state = torch.load(model, weights_only=False)
    state["module"]["../../escaped"] = torch.ones(2)
    torch.save(state, model)
    result = cli("export", model, tmp_path / "deep/down/out")
    assert "run \\x1b[31m" in result.stdout
    assert "../../escaped" in load_file(tmp_path / "deep/down/out/model.safetensors")
    assert not list(tmp_path.rglob("escaped*"))
