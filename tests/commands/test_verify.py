"""Each kind of damage to the shards, on real checkpoints of stages 1, 2 and 3."""

import json
import math
import os
import shlex
import shutil
import struct
import subprocess
import zlib

import pytest
import torch

from shardwright import export, verify
from shardwright.checkpoint import manifest
from shardwright.runs.commit import staging_name
from shardwright.storage.paths import LocalPath
from tests import damage
from tests.cases import all_cases, case, each_case, snapshot
from tests.damage import STAGES, codes, model_file, only, optimizer_file

WEIGHT = "blocks.1.down.weight"


@pytest.fixture(params=STAGES)
def real(request):
    return case(STAGES[request.param])


@pytest.fixture
def root(real, tmp_path):
    return real.copy_to(tmp_path / "run")


@each_case(all_cases())
def test_a_whole_checkpoint_raises_no_alarm(case):
    result = verify(case.checkpoint)
    lacks = case.lacks_frozen and not case.has("z1")  # stage 1 files cannot tell
    expected = ["frozen-not-saved"] if lacks else ["unsupported"] if case.has("0.3.16-z3") else []
    assert (result.ok, result.good_for, codes(result, "warning")) == (True, "resuming", expected)
    assert bool(result.unchecked) == case.has("legacy", "nvme")


def test_the_checkpoint_that_deepspeed_wrote_corrupt_is_caught(cli):
    output = cli("verify", case("ds0.20-z2-bf16-w2-pywriter").checkpoint, status=1).stdout
    assert "[file-corrupt]" in output
    assert "mp_rank_00_model_states.pt" in output


def test_without_a_manifest_the_shards_are_consistent_but_unproven(cli, root):
    before = snapshot(root)
    assert "consistent, unproven" in cli("verify", root).stdout
    assert snapshot(root) == before


def test_each_byte_is_read_about_once_and_none_with_quick(root, monkeypatch):
    """Pickles and zip directories are read twice more, so count the middle of each file's largest tensor."""
    middles = {str(f): sum(damage.largest_record(f)) - 400 for f in root.rglob("*optim_states.pt")}
    reads, read_into = [], LocalPath.read_into

    def counting(place, offset, out):
        if offset <= middles.get(str(place), -1) < offset + len(out):
            reads.append(str(place))
        read_into(place, offset, out)

    monkeypatch.setattr(LocalPath, "read_into", counting)
    monkeypatch.setattr("shardwright.transfer.reader._GAP", 0)
    verify(root, quick=True)
    quick = len(reads)  # in a tiny file, a buffered read of the directory takes in tensors too
    result = verify(root)
    assert len(reads) - 2 * quick == len(middles)
    assert result.bytes == sum(file.stat().st_size for file in root.rglob("*_states.pt"))


def _zero_the_middle(file):
    start, size = damage.largest_record(file)
    damage.overwrite(file, start + 64, bytes(size // 2))


FILE_DAMAGE = {
    "empty": ("file-empty", lambda file: file.write_bytes(b"")),
    "cut": ("file-cut", lambda file: os.truncate(file, file.stat().st_size // 2)),
    "one byte short": ("file-cut", lambda file: os.truncate(file, file.stat().st_size - 1)),
    "all zeros": ("file-zeroed", lambda file: file.write_bytes(bytes(file.stat().st_size))),
    "zeros at the end": ("file-zeroed", lambda file: damage.overwrite(file, file.stat().st_size - 4096, bytes(4096))),
    "zeros in the middle": ("checksum-mismatch", _zero_the_middle),
    "LFS": ("lfs-pointer", lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")),
    "one bit": ("checksum-mismatch", damage.flip_bit),
    "a dead link": ("file-missing", lambda file: (file.unlink(), file.symlink_to("gone"))),
    "a folder": ("not-a-file", lambda file: (file.unlink(), file.mkdir())),
}


@pytest.mark.parametrize("kind", FILE_DAMAGE)
@pytest.mark.parametrize("which", ["optimizer", "model"])
def test_a_damaged_file_is_named(root, kind, which):
    code, apply = FILE_DAMAGE[kind]
    file = optimizer_file(root, 1) if which == "optimizer" else max(root.rglob("*model_states.pt"))
    apply(file)
    result = verify(root)
    found = only(result, code)
    assert (found.file, found.severity, result.ok) == (str(file), "error", False)
    assert found.advice
    assert found.command
    assert result.good_for != "resuming"
    assert verify(root, quick=True).ok == (code == "checksum-mismatch")


def test_every_fault_is_reported_not_only_the_first(cli, root):
    files = [optimizer_file(root, rank) for rank in range(3)]
    files[0].write_bytes(b"")
    files[1].unlink()
    damage.flip_bit(files[2])
    (root / "latest").write_text("global_step9")
    report = json.loads(cli("verify", root, "--json", status=1).stdout)
    found = sorted(each["code"] for each in report["findings"])
    assert found == ["checksum-mismatch", "file-empty", "latest-dangling", "shards-missing"]


def test_missing_ranks_are_ranges_and_a_gap_like_other_nodes_says_so(root):
    for rank in (1, 2):
        optimizer_file(root, rank).unlink()
    found = only(verify(root), "shards-missing")
    assert "ranks 1-2" in found.cause
    assert "other nodes' disks" in found.advice
    assert found.command.startswith("shardwright gather")


def test_one_lost_shard_is_not_blamed_on_other_nodes(root):
    optimizer_file(root, 1).unlink()
    assert "node" not in only(verify(root), "shards-missing").advice


def test_the_second_nodes_piece_alone_tells_what_is_missing(root):
    for file in list(root.rglob("*_states.pt")):
        if "pp_rank_2_" not in file.name:
            file.unlink()
    causes = [each.cause for each in verify(root).findings]
    assert any("optimizer files of ranks 0-1" in cause for cause in causes)
    assert any("model file" in cause for cause in causes)


@pytest.mark.parametrize("elsewhere", ["run/tmp-checkpoint-3", "run-node1/checkpoint-3"])
@pytest.mark.parametrize("stage", [2, 3])
def test_shards_in_a_folder_nearby_are_pointed_out(cli, tmp_path, stage, elsewhere):
    run = case(f"ds0.20-z{stage}-bf16-w2-trainer").copy_to(tmp_path / "run")
    other = tmp_path / elsewhere / "global_step3"
    other.mkdir(parents=True)
    shutil.move(optimizer_file(run, 1), other)
    found = only(verify(run), "shards-missing")
    assert str(other) in found.advice
    assert verify(run / "checkpoint-3", also=[other.parent]).ok
    cli(*shlex.split(found.command)[1:-1], tmp_path / "joined")
    assert verify(tmp_path / "joined").ok


@pytest.mark.parametrize("rank", [0, 2])
def test_the_shard_of_another_step_is_the_one_blamed(root, rank):
    damage.set_step(optimizer_file(root, rank), 2)
    result = verify(root, quick=True)
    assert only(result, "shards-mixed").file == str(optimizer_file(root, rank))
    assert result.consistency == "mixed"


def test_a_model_file_of_another_step_is_noticed(root, real):
    damage.set_step(model_file(root), 7)
    assert ("shards-mixed" if real.has("z3") else "step-mismatch") in codes(verify(root, quick=True))


def test_a_shard_of_another_run_is_caught(root):
    shutil.copyfile(optimizer_file(case("ds0.20-z2-bf16-w2-accelerate").checkpoint, 1), optimizer_file(root, 1))
    assert only(verify(root), "shards-mixed").file == str(optimizer_file(root, 1))


def test_stale_extras_are_a_warning_and_the_command_clears_them(root, tmp_path):
    last = optimizer_file(root, 2)
    last.with_name(last.name.replace("rank_2", "rank_3")).write_bytes(b"not even whole")
    result = verify(root)
    assert (result.ok, codes(result)) == (True, ["shards-stale"])
    subprocess.run(result.findings[0].command, shell=True, check=True, cwd=tmp_path)
    assert codes(verify(root)) == []


def test_a_dangling_latest_fails_and_the_command_mends_it(root):
    (root / "latest").write_text("global_step40\n")
    result = verify(root)
    assert (result.ok, codes(result), result.step) == (False, ["latest-dangling"], 3)
    subprocess.run(result.findings[0].command, shell=True, check=True)
    assert codes(verify(root)) == []


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("kind", "left"), [("fp32", "nothing"), ("exp_avg_sq", "weights"), ("frozen", "nothing")])
def test_nan_and_infinity_are_reported_by_tensor(root, real, kind, left, value):
    key = next(key for key in real.truth if key.startswith("frozen/")) if kind == "frozen" else f"{kind}/{WEIGHT}"
    damage.poke(root.rglob("*_states.pt"), real.truth[key], value)
    result = verify(root)
    name = key if kind == "exp_avg_sq" else key.partition("/")[2]
    assert only(result, "non-finite").cause.startswith(f"{name} has 1 value ")
    assert (result.ok, result.good_for, codes(result)) == (False, left, ["non-finite"])


def test_nan_in_unnamed_stage_0_state_is_found(tmp_path):
    real = case("ds0.20-z0-fp32-w1")
    root = real.copy_to(tmp_path / "run")
    damage.poke([model_file(root)], real.truth[f"exp_avg/{WEIGHT}"], math.nan)
    assert "exp_avg/" in only(verify(root), "non-finite").cause


def test_nan_in_padding_is_not_data(tmp_path):
    root = case("ds0.20-z3-bf16-w4-tinygroup").copy_to(tmp_path / "run")
    # The last rank's part of the one-element group is all padding.
    assert damage.resave(optimizer_file(root, 3), lambda _, d: struct.pack("<f", math.nan) if d == bytes(4) else d)
    assert codes(verify(root)) == []


@pytest.mark.parametrize("name", [STAGES[1], STAGES[2], "ds0.9.5-z2-fp16-w3-frozen"])
def test_a_working_weight_one_unit_from_its_master_is_caught(name, tmp_path):
    real = case(name)
    root = real.copy_to(tmp_path / "run")
    weight = real.truth[f"fp32/{WEIGHT}"].to(torch.bfloat16 if real.has("bf16") else torch.float16)
    damage.poke([model_file(root)], weight, (weight.view(torch.int16) + 1).view(weight.dtype).flatten()[0].item())
    assert f"1 value of {WEIGHT}" in only(verify(root), "masters-mismatch").cause


def test_a_large_save_is_checked_across_windows_and_threads(root, real, monkeypatch):
    monkeypatch.setattr("shardwright.transfer.executor.WINDOW", 64)
    monkeypatch.setattr("shardwright.runs.validation.values._BLOCK", 6)
    assert codes(verify(root)) == []
    damage.poke(root.rglob("*_states.pt"), real.truth[f"exp_avg/{WEIGHT}"], math.nan)
    damage.flip_bit(optimizer_file(root, 2))
    assert codes(verify(root)) == ["checksum-mismatch", "non-finite"]


@pytest.mark.parametrize(
    "layout", ["z1-bf16-w4-pipe", "z2-bf16-w4-moe", "z2-bf16-w4-autotp-universal", "z3-bf16-w2-nvme"]
)
def test_no_file_of_the_other_layouts_can_be_lost_or_cut_unnoticed(layout, tmp_path):
    root = case(f"ds0.20-{layout}").copy_to(tmp_path / "run")
    files = sorted(file for file in root.rglob("*") if file.suffix in (".pt", ".swp"))
    for file in files[:: 1 + len(files) // 12]:
        data = file.read_bytes()
        file.write_bytes(data[:100])
        assert not verify(root, quick=True).ok, file
        file.unlink()
        assert not verify(root, quick=True).ok, file
        file.write_bytes(data)


def test_weights_only_means_that_the_weights_can_be_had(root, real, tmp_path):
    optimizer_file(root, 1).unlink()
    assert verify(root).good_for == ("nothing" if real.has("z3") else "weights")
    if not real.has("z3"):
        (tmp_path / "alone").mkdir()
        shutil.copy(model_file(root), tmp_path / "alone")
        result = export(tmp_path / "alone", tmp_path / "weights.safetensors", allow_missing=True)
        assert result.tensors == len(real.weights())


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_names_cannot_steer_the_terminal(cli, command, tmp_path):
    real = case(STAGES[2])
    root = real.copy_to(tmp_path / "\x1b]0;x\x07[red]run")
    evil = "\x1b[2J[b]\n".ljust(len(WEIGHT), "w").encode()
    damage.resave(model_file(root), lambda _, data: data.replace(WEIGHT.encode(), evil))
    damage.poke(root.rglob("*optim_states.pt"), real.truth[f"fp32/{WEIGHT}"], math.nan)
    output = cli(command, root, *["--tensors"] * (command == "inspect"), status=int(command == "verify")).output
    assert "\\x1b[2J[b]\\n" in output
    assert "\\x07[red]run" in output


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A save in the legacy container, which has no checksums of its own, with a manifest."""
    monkeypatch.setattr(manifest, "TAIL", 64)
    folder = case("ds0.20-z3-bf16-w2-fastwriter-legacy").copy_to(tmp_path / "run") / "global_step3"
    (folder.parent / "custom_checkpoint_0.pkl").write_text("state")

    def entry(file):
        data = file.read_bytes()
        crcs = "".join(f"{zlib.crc32(data[start : start + 1000]):08x}" for start in range(0, len(data), 1000))
        return manifest.FileEntry(len(data), 0, crcs, zlib.crc32(data[-64:]))

    files, beside = (
        {file.name: entry(file) for file in each} for each in (folder.iterdir(), folder.parent.glob("*.pkl"))
    )
    (folder / manifest.NAME).write_bytes(manifest.Manifest("0" * 32, 3, 2, 0, files, beside, chunk=1000).encode())
    return folder


def test_a_manifests_chunks_cover_files_that_have_no_checksums(listed):
    assert (verify(listed).consistency, codes(verify(listed))) == ("proven", [])
    file = next(listed.glob("*rank_1_*optim_states.pt*"))
    damage.flip_bit(file, file.stat().st_size - 2000)
    assert only(verify(listed), "checksum-mismatch").file == str(file)


def test_a_manifest_knows_the_files_beside_the_shards(listed):
    (listed.parent / "custom_checkpoint_0.pkl").write_text("other")
    assert (verify(listed).ok, codes(verify(listed))) == (True, ["beside-changed"])
    (listed.parent / "custom_checkpoint_0.pkl").unlink()
    assert only(verify(listed), "file-missing").leaves == "weights"
    (listed / manifest.NAME).write_text("{")
    assert codes(verify(listed)) == ["manifest-damaged", "unchecked"]


def test_a_save_that_is_being_written_is_called_that(tmp_path):
    (tmp_path / "checkpoint-5" / staging_name("0" * 32)).mkdir(parents=True)
    assert codes(verify(tmp_path)) == ["save-unfinished"]
