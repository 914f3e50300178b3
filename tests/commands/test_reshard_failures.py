"""What `reshard` cannot do, it refuses with one clear error. The source stays as it was, and no output is left."""

import errno
import shutil

import pytest
import torch

import shardwright
from shardwright.formats.deepspeed.writing import buffers
from shardwright.storage import disk
from tests.cases import ROOT, case, snapshot
from tests.commands.test_export_failures import DAMAGE, RANK_1, ZERO2, ZERO3
from tests.commands.test_reshard import TRAINER, edit


@pytest.fixture
def refused(cli, tmp_path):
    def run(source, *options, status=1, out=tmp_path / "new" / "out"):
        before = snapshot(tmp_path)
        result = cli("reshard", source, out, *options, status=status)
        assert snapshot(tmp_path) == before
        assert result.stderr.count("Error:") == 1
        return result.stderr

    return run


@pytest.mark.parametrize("options", [("--world-size", 2), ("--to", "dcp")], ids=["native", "dcp"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "altered", "another save"])
def test_a_damaged_shard(refused, damage, options, tmp_path):
    source = ZERO3.copy_to(tmp_path / "source")
    DAMAGE[damage](source / RANK_1)
    error = refused(source, *options)
    assert damage in error
    assert "zero_pp_rank_1" in error


@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt", "rng_state_1.pth"])
def test_a_damaged_framework_file(refused, name, tmp_path):
    source = TRAINER.copy_to(tmp_path / "run") / "checkpoint-3"
    DAMAGE["cut short"](source / name)
    assert name in refused(source, "--world-size", 4)


def test_a_shard_that_only_the_manifest_knows_to_be_foreign(refused, tmp_path):
    shardwright.reshard(ZERO2.checkpoint, tmp_path / "source", world_size=2)
    edit(
        [tmp_path / "source" / RANK_1],
        lambda state: state["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].zero_(),
    )
    assert "manifest" in refused(tmp_path / "source", "--world-size", 3)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("ds0.20-z2-bf16-w4-moe", ("--to", "dcp"), "mixture of experts"),
        ("ds0.20-z1-bf16-w4-pipe", ("--to", "dcp"), "pipeline-parallel"),
        ("ds0.20-z0-bf16-w2", (), "without ZeRO"),
        ("ds0.12.6-z2-fp16-w3-elastic", ("--stage", 3), "elastic save"),
        ("ds0.8.3-z3-fp16-w2-frozen", ("--stage", 2), "no data for blocks.0.up.bias"),
    ],
)
def test_a_source_that_cannot_become_the_target(refused, name, options, words):
    assert words in refused(case(name).checkpoint, "--world-size", 2, *options)


@pytest.mark.parametrize(
    ("state", "settings", "words"),
    [
        (lambda rank: {"absmax1": torch.ones(3)}, {}, "bitsandbytes"),
        (lambda rank: {"RMS": torch.tensor(0.5 + rank)}, {}, "Adafactor"),
        (lambda rank: {}, {"max_coeff": 10.0}, "LAMB"),
    ],
)
def test_an_optimizer_that_cannot_be_cut_by_element(refused, state, settings, words, tmp_path):
    source = ZERO2.copy_to(tmp_path / "source")
    for rank in range(3):

        def change(saved, rank=rank):
            inner = saved["optimizer_state_dict"]["base_optimizer_state"]
            inner["state"][0] |= state(rank)
            inner["param_groups"][0] |= settings

        edit(source.glob(f"*/*rank_{rank}_mp*optim*"), change)
    assert words in refused(source, "--world-size", 2)


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--world-size", 0),
        ("--world-size", "two"),
        ("--world-size", 10**9),
        ("--world-size", 2, "--stage", 0),
        ("--to", "dcp", "--stage", 3),
    ],
)
def test_wrong_usage(refused, options):
    refused(ZERO2.checkpoint, *options, status=2)


@pytest.mark.parametrize(
    ("text", "options", "status", "words"),
    [
        ('{"zero_optimization": {"stage": 2}}', ("--stage", 3), 2, "sets ZeRO stage 2"),
        ('{"bf16": {"enabled": true}}', (), 1, "does not use ZeRO"),
        ('{"zero_optimization": {"stage": 3, "sub_group_size": 0}}', (), 1, "sub_group_size"),
        ('{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}', (), 1, "NVMe"),
        ('{"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}', (), 2, "--model-config"),
        ('{"zero_optimization": {"stage": 2}, "checkpoint": {"load_universal": true}}', (), 1, "load_universal"),
        ('{"zero_optimization": {"stage": 2, "zenflow": {}}}', (), 1, "zenflow"),
        ('{"zero_optimization": {"stage": ', (), 1, "ds.json"),
    ],
)
def test_an_impossible_config(refused, text, options, status, words, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    config = ("--config", tmp_path / "ds.json")
    assert words in refused(ZERO2.checkpoint, "--world-size", 2, *config, *options, status=status)


def test_a_zenflow_save(refused, tmp_path):
    source = ZERO2.copy_to(tmp_path / "source")
    edit(source.glob("*/mp_rank*"), lambda state: state["ds_config"]["zero_optimization"].update(zenflow={}))
    assert "ZenFlow" in refused(source, "--world-size", 2)


def test_a_config_under_which_trainer_makes_other_groups(refused, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}')
    assert "one parameter group" in refused(TRAINER.checkpoint, "--world-size", 1, "--config", tmp_path / "ds.json")


def test_sub_groups_whose_size_was_not_saved(refused, tmp_path):
    source = case("ds0.16.9-z3-bf16-w3-subgroup").copy_to(tmp_path / "source")
    edit(source.glob("*/*model*"), lambda state: state.update(ds_config="ds.json"))
    assert "--config" in refused(source, "--world-size", 2, status=2)


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_too_little_space(refused, options, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**6, 10**6, 1000))
    assert "1.0 kB of free space" in refused(ZERO2.checkpoint, "--world-size", 2, *options)


def test_a_disk_that_fills_on_the_way(refused, monkeypatch):
    calls, write = iter(range(2)), disk.write

    def failing(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(disk, "write", failing)
    assert "No space left" in refused(ZERO2.checkpoint, "--world-size", 4)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_wrong_result_is_caught_before_it_appears(refused, stage, monkeypatch):
    part = buffers.Buffer.part
    monkeypatch.setattr(buffers.Buffer, "part", lambda self, key, rank: part(self, key, rank // 2 * 2 or 1 - rank))
    assert "did not read back" in refused(ZERO2.checkpoint, "--world-size", 3, "--stage", stage)


def test_force_replaces_an_earlier_result_and_no_source_or_run(cli, refused, tmp_path):
    source, out = ZERO2.copy_to(tmp_path / "runs" / "source"), tmp_path / "out"
    cli("reshard", source, out, "--world-size", 4)
    assert "already exists" in refused(source, "--world-size", 2, out=out)
    cli("reshard", source, out, "--world-size", 2, "--force")
    assert len(list(out.glob("*/*optim*"))) == 2
    shutil.copytree(out / "global_step3", out / "global_step9")
    for target in (source, source.parent, source / "global_step3", source / "global_step3" / "inside", out):
        refused(source, "--world-size", 2, "--force", out=target)


@pytest.mark.parametrize("flags", [("--world-size", 2), ("--to", "dcp")])
def test_force_keeps_files_of_the_users_own(cli, tmp_path, flags):
    source, out = ROOT / "examples/tiny-run", tmp_path / "out"
    cli("reshard", source, out, *flags)
    cli("reshard", source, out, *flags, "--force")
    (out / "thesis.tex").write_text("mine")
    assert "thesis.tex" in cli("reshard", source, out, *flags, "--force", status=1).output
    assert (out / "thesis.tex").read_text() == "mine"
