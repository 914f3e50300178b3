"""Reading PyTorch Distributed Checkpoints: what `reshard --to dcp` wrote, and what FSDP did."""

import os
import zipfile

import pytest

import shardwright
from tests.cases import SHARED, assert_identical, case
from tests.damage import STAGES, codes, flip_bit


@pytest.fixture
def folder(tmp_path):
    shardwright.reshard(case(STAGES[3]).checkpoint, tmp_path / "dcp", to="dcp")
    return tmp_path / "dcp"


def tensors(path):
    opened = shardwright.open_checkpoint(path)
    state = {f"{key}/{name}": t.torch() for name, each in opened.optimizer_state.items() for key, t in each.items()}
    return {name: tensor.torch() for name, tensor in opened.weights.items()}, state


def test_the_commands_read_it(folder, cli):
    result = shardwright.verify(folder)
    assert (result.findings, result.step, result.unchecked) == ((), 3, ())
    assert result.bytes == (folder / "__0_0.distcp").stat().st_size
    assert shardwright.diff(case(STAGES[3]).checkpoint, folder, optimizer=True).same
    assert not shardwright.diff(case(STAGES[2]).checkpoint, folder).only_in_b
    shown = cli("inspect", folder).output + cli("export", folder, folder.parent / "out.safetensors").output
    assert "None" not in shown
    assert "DeepSpeed" not in shown


def test_its_tensors_are_the_live_engines(folder):
    expected = case(STAGES[3]).weights()
    weights, state = tensors(folder)
    assert_identical({name: t.float() if t.is_floating_point() else t for name, t in weights.items()}, expected)
    assert_identical(state, case(STAGES[3]).state())


def flip_a_value(file):
    """In the first archive, which `zipfile` reads once it is cut off from the rest."""
    data = file.read_bytes()
    first = file.with_name("first.zip")
    first.write_bytes(data[: data.index(b"PK\x05\x06") + 22])
    with zipfile.ZipFile(first) as archive:
        record = archive.read(next(name for name in archive.namelist() if "/data/" in name))
    first.unlink()
    flip_bit(file, data.index(record))


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (flip_a_value, "checksum-mismatch"),
        (lambda file: os.truncate(file, 5000), "file-cut"),
        (lambda file: file.rename(file.with_name("__1_0.distcp")), "shards-missing"),
        (lambda file: file.with_name(".metadata").unlink(), "file-missing"),
        (lambda file: os.truncate(file.with_name(".metadata"), 500), "file-corrupt"),
    ],
)
def test_damage_is_found(folder, damage, code):
    damage(folder / "__0_0.distcp")
    assert codes(shardwright.verify(folder), "error") == [code]
    with pytest.raises(shardwright.DamagedError) as caught:
        shardwright.export(folder, folder.parent / "out.safetensors")
    assert caught.value.code == code


@pytest.mark.parametrize("name", ["fsdp2-w2-bare-frozen", "fsdp2-w3-bare", "fsdp2-w4-bare-hsdp", "fsdp2-w4-bare-tp"])
def test_what_fsdp_wrote(name):
    source = SHARED / "fsdp" / name
    if not source.is_dir():
        pytest.skip("it is in the larger set of checkpoints, which is not here")
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    truth, (metadata,) = load_file(source / "truth.safetensors"), source.rglob(".metadata")
    weights, state = tensors(metadata.parent)
    assert_identical(state, {key: value for key, value in truth.items() if key.startswith("exp_avg")})
    masters = {key.removeprefix("fp32/"): value for key, value in truth.items() if key.startswith("fp32/")}
    assert_identical({name: weights[name] for name in masters}, masters)


def test_it_remembers_that_frozen_weights_were_left_out(tmp_path):
    shardwright.reshard(case("ds0.20-z2-bf16-w2-exclfrozen").checkpoint, tmp_path / "dcp", to="dcp")
    with pytest.raises(shardwright.ShardwrightError, match="--base"):
        shardwright.export(tmp_path / "dcp", tmp_path / "out.safetensors")
