"""Faults around the shards: in `latest`, in a framework's files, and in the search for saves."""

import json
import random
import shutil
import zlib

import pytest

import shardwright
from shardwright.runs import saves
from tests.cases import DATA
from tests.damage import codes, flip_bit, make_run, only, optimizer_file

TRAINER = DATA / "released-1/trainer/checkpoint-3"


@pytest.fixture
def save(tmp_path):
    return shutil.copytree(TRAINER, tmp_path / "a/checkpoint-3")


@pytest.mark.parametrize("text", ["\ufeffglobal_step3", '"global_step3"', "# the good one\nglobal_step3\n"])
@pytest.mark.parametrize("source", [TRAINER, DATA / "released-1/engine/ckpt"], ids=["trainer", "engine"])
def test_a_latest_that_deepspeed_cannot_use_is_an_error(tmp_path, source, text):
    root = shutil.copytree(source, tmp_path / source.name)
    (root / "latest").write_text(text)
    result = shardwright.verify(root)
    assert not result.ok
    assert only(result, "latest-dangling").command.startswith("printf %s global_step3 > ")
    assert shardwright.open_checkpoint(root).step == 3


def test_a_latest_with_a_line_ending_is_fine_and_one_in_utf_16_is_named(save):
    (save / "latest").write_bytes(b"global_step3\r\n")
    assert shardwright.verify(save).findings == ()
    (save / "latest").write_text("global_step3", "utf-16")
    assert "not UTF-8" in only(shardwright.verify(save), "latest-dangling").cause


def test_every_chunk_of_a_frameworks_file_is_checked(save, tmp_path):
    data, file = random.Random(0).randbytes(300_000), save / "global_step3/shardwright.json"
    (save / "custom_checkpoint_0.pkl").write_bytes(data)
    manifest = json.loads(file.read_text())
    entry = {"size": len(data), "rank": 0, "crcs": f"{zlib.crc32(data):08x}", "tail": zlib.crc32(data[-65536:])}
    file.write_text(json.dumps(manifest | {"beside": manifest["beside"] | {"custom_checkpoint_0.pkl": entry}}))
    assert shardwright.verify(save).findings == ()

    flip_bit(save / "custom_checkpoint_0.pkl", 1000)
    result = shardwright.verify(save)
    assert (codes(result), result.good_for) == (["checksum-mismatch"], "weights")
    for copy in (shardwright.gather, lambda *paths: shardwright.reshard(*paths, world_size=1)):
        with pytest.raises(shardwright.DamagedError, match="custom_checkpoint_0"):
            copy(save, tmp_path / "out")


@pytest.mark.parametrize("manifest", [True, False])
def test_gather_takes_the_whole_copy_of_a_frameworks_file(save, tmp_path, manifest):
    if not manifest:
        (save / "global_step3/shardwright.json").unlink()
    other, state = shutil.copytree(save, tmp_path / "b/checkpoint-3"), save / "trainer_state.json"
    whole = state.read_bytes()
    state.write_bytes(whole[:100])
    result = shardwright.gather([save, other], tmp_path / "out")
    assert (tmp_path / "out/trainer_state.json").read_bytes() == whole
    assert any(str(state) in note for note in result.notes)
    with pytest.raises(shardwright.DamagedError, match=r"trainer_state\.json"):
        shardwright.gather(save, tmp_path / "alone")


def test_a_search_that_reaches_its_limit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(saves, "MAX_FOLDERS", 50)
    made = make_run(tmp_path, "ds0.20-z2-bf16-w2-trainer", (4, 9))
    for number in range(60):
        (made[4] / f"samples/{number}").mkdir(parents=True)
        (tmp_path / f"checkpoint-4-eval/{number}").mkdir(parents=True)
    assert shardwright.latest(tmp_path).step == 9
    (tmp_path / "checkpoint-4-eval").rename(tmp_path / "a-dataset")
    for command in (shardwright.latest, shardwright.open_checkpoint, shardwright.verify):
        with pytest.raises(shardwright.UnsupportedError, match="more than 50 folders"):
            command(tmp_path)


def test_gather_does_not_excuse_a_shard_that_is_a_dead_link(save, tmp_path):
    (save / "global_step3/shardwright.json").unlink()
    shard = optimizer_file(save, 1)
    shard.unlink()
    shard.symlink_to("gone")
    with pytest.raises(shardwright.DamagedError):
        shardwright.gather(save, tmp_path / "out")


def test_a_manifest_that_is_cut_is_noted_and_one_of_a_later_version_refused(save, tmp_path):
    (save / "global_step3/shardwright.json").write_text("{")
    assert "not a manifest" in shardwright.export(save, tmp_path / "x.pt").notes[0]
    (save / "global_step3/shardwright.json").write_text('{"version": 99}')
    with pytest.raises(shardwright.UnsupportedError, match="version 99"):
        shardwright.export(save, tmp_path / "y.pt")


def test_a_flipped_bit_near_the_end_of_a_shard_is_not_taken_for_another_save(save, tmp_path):
    flip_bit(optimizer_file(save, 1))
    with pytest.raises(shardwright.DamagedError) as caught:
        shardwright.export(save, tmp_path / "x.pt")
    assert [caught.value.code] == codes(shardwright.verify(save)) == ["checksum-mismatch"]


def test_a_stray_file_of_another_format_hides_no_save(save):
    (save / "__0_0.distcp").write_text("x")
    assert shardwright.verify(save).consistency == "proven"
