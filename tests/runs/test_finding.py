"""What a user points at, as people really leave it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.cases import assert_identical, case

STAGES = ["ds0.20-z1-bf16-w3-frozen", "ds0.20-z2-bf16-w3-frozen", "ds0.20-z3-bf16-w3-frozen"]


def symlink_shards(root):
    blobs = root.parent / "blobs"
    blobs.mkdir()
    for number, shard in enumerate(sorted((root / "global_step3").iterdir())):
        shard.symlink_to(shard.rename(blobs / str(number)))


def strew(root):
    for shard in list((root / "global_step3").iterdir()):
        shard.with_name(f"._{shard.name}").write_bytes(b"\0\5\26\7")
        shard.with_name(f"{shard.name}.bak").write_text("old")
        shard.with_name(shard.name.replace(".pt", " (1).pt")).write_text("copy")
    for name in (".DS_Store", "._latest", "global_step3/notes.txt", "global_step3/zero_to_fp32.py"):
        (root / name).write_text("x")
    (root / "runs").mkdir()


def rename_and_forget(root):
    (root / "global_step3").rename(root / "best")
    (root / "latest").unlink()


CHANGES = {
    "bom and crlf": lambda root: (root / "latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n"),
    "typed": lambda root: (root / "latest").write_text(' "./global_step3/"  \n\n'),
    "blank latest": lambda root: (root / "latest").write_text(""),
    "no latest": lambda root: (root / "latest").unlink(),
    "renamed tag": lambda root: (root / "global_step3").rename(root / "best"),
    "renamed tag, no latest": rename_and_forget,
    "symlinks": symlink_shards,
    "stray files": strew,
}


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("change", CHANGES)
def test_same_result_as_the_clean_checkpoint(name, change, tmp_path):
    root = case(name).copy_to(tmp_path / "run [a] lr=1e-4 *")
    CHANGES[change](root)
    shardwright.export(root, tmp_path / "out [b].safetensors")
    assert_identical(load_file(tmp_path / "out [b].safetensors"), case(name).weights())


def trainer_run(run, *steps):
    """The same weights at several steps."""
    source = case("ds0.20-z2-bf16-w2-trainer").copy_to(run) / "checkpoint-3"
    for step in steps:
        root = shutil.copytree(source, run / f"checkpoint-{step}")
        tag = (root / "global_step3").rename(root / f"global_step{step}")
        (root / "latest").write_text(tag.name)
        model = tag / "mp_rank_00_model_states.pt"
        torch.save(torch.load(model, weights_only=False) | {"global_steps": step}, model)
    return run


def test_any_level_of_a_run_can_be_named(tmp_path, monkeypatch):
    run = trainer_run(tmp_path / "run", 20, 100)
    tag = run / "checkpoint-20/global_step20"
    assert shardwright.open_checkpoint(run).step == 100
    assert shardwright.open_checkpoint(run, tag="global_step20").step == 20
    for path in (tag.parent, tag, tag.parent / "latest", *tag.iterdir()):
        assert shardwright.open_checkpoint(path).step == 20
    monkeypatch.chdir(tag)
    assert shardwright.open_checkpoint(".").tag == "global_step20"


def test_latest_rolls_back_and_a_tag_overrides_it(tmp_path):
    root = trainer_run(tmp_path / "run", 20) / "checkpoint-3"
    (root.parent / "checkpoint-20/global_step20").rename(root / "a")
    assert shardwright.open_checkpoint(root).step == 3
    assert shardwright.open_checkpoint(root, tag="a").step == 20
    (root / "latest").unlink()
    assert shardwright.open_checkpoint(root).step == 20


@pytest.mark.parametrize("left", ["bf16_*1_mp*", "*.pt", "global_step*"])
def test_a_damaged_newest_save_fails_and_names_the_whole_one(tmp_path, left):
    run = trainer_run(tmp_path / "run", 20, 100)
    for path in list((run / "checkpoint-100").rglob(left)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(shardwright.DamagedError, match=r"(?s)checkpoint-100.*whole is .*checkpoint-20/global_step20"):
        shardwright.open_checkpoint(run)


@pytest.mark.parametrize("tag", ["global_step9", "best", "../other/global_step3", "/", "a\0b\x1b[2J"])
def test_a_save_that_was_named_is_never_swapped(tmp_path, tag):
    case(STAGES[0]).copy_to(tmp_path / "other")
    root = case(STAGES[0]).copy_to(tmp_path / "run")
    with pytest.raises(shardwright.ShardwrightError, match="no save with the tag"):
        shardwright.open_checkpoint(root, tag=tag)
    (root / "latest").write_text(tag + "x")
    with pytest.raises(shardwright.DamagedError, match=r"(?s)latest: names.*--tag: global_step3"):
        shardwright.open_checkpoint(root)


def test_several_runs_are_not_compared(tmp_path):
    trainer_run(tmp_path / "a")
    trainer_run(tmp_path / "b", 5)
    with pytest.raises(shardwright.ShardwrightError, match="several runs"):
        shardwright.open_checkpoint(tmp_path)


def test_shards_left_by_a_larger_job_are_ignored(tmp_path):
    source = case("ds0.20-z3-bf16-w3-frozen")
    root = source.copy_to(tmp_path / "run")
    for stale in case("ds0.20-z3-bf16-w4-tinygroup").checkpoint.glob("*/*rank_3_*"):
        shutil.copy(stale, root / "global_step3")
    shardwright.export(root, tmp_path / "a.safetensors")
    assert_identical(load_file(tmp_path / "a.safetensors"), source.weights())
