"""The adapter of a real Trainer run, with its config absent, altered or from elsewhere."""

import json

import pytest
from safetensors.torch import load_file

import shardwright
from tests.cases import all_cases, assert_identical, case, each_case

LORA = "ds0.20-z3-bf16-w2-trainer-lora"


@each_case([each for each in all_cases() if each.has("lora")])
def test_the_adapter_and_its_state_equal_the_truth(case, tmp_path):
    shardwright.export(case.checkpoint, tmp_path / "out", optimizer=True)
    masters = {name.replace(".default", ""): value for name, value in case.weights().items()}
    assert_identical(load_file(tmp_path / "out/adapter_model.safetensors"), masters)
    assert_identical(load_file(tmp_path / "out/optimizer.safetensors"), case.state())


@pytest.fixture
def config(tmp_path):
    return case(LORA).copy_to(tmp_path / "run") / "checkpoint-3/adapter_config.json"


@pytest.mark.parametrize(
    ("change", "flags", "said"),
    [
        (None, (), "no adapter_config.json"),
        ("{", (), "is not valid JSON"),
        ({"r": 4}, (), "tensors have rank 3"),
        ({"rank_pattern": {"(": 3}}, (), "no usable r"),
        ({}, ("--merge-lora",), "Give --base"),
        ({"init_lora_weights": "pissa"}, ("--merge-lora",), "init_lora_weights=pissa"),
        ({"use_something_new": True}, ("--merge-lora",), "use_something_new"),
    ],
)
def test_what_cannot_be_exported_is_named(cli, tmp_path, config, change, flags, said):
    if change is None:
        config.unlink()
    else:
        config.write_text(change if isinstance(change, str) else json.dumps(json.loads(config.read_text()) | change))
    assert said in cli("export", tmp_path / "run", tmp_path / "out", *flags, status=1).output
    assert not (tmp_path / "out").exists()


def test_a_config_saved_on_windows_in_the_run_folder_is_found(tmp_path, config):
    (tmp_path / "run/adapter_config.json").write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    config.unlink()
    (tmp_path / "base").mkdir()
    shardwright.export(tmp_path / "run", tmp_path / "out", base=tmp_path / "base")
    written = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (written["lora_alpha"], written["base_model_name_or_path"]) == (8, str(tmp_path / "base"))


@pytest.mark.parametrize(
    ("name", "out", "flags"),
    [
        (LORA, "out", ("--adapter", "--merge-lora")),
        (LORA, "out.safetensors", ("--adapter",)),
        ("ds0.20-z3-bf16-w2-trainer", "out", ("--adapter",)),
        ("ds0.20-z3-bf16-w2-trainer", "out", ("--merge-lora",)),
    ],
)
def test_flags_that_make_no_sense_are_wrong_usage(cli, tmp_path, name, out, flags):
    cli("export", case(name).checkpoint, tmp_path / out, *flags, status=2)
