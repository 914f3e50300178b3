"""Finding a base model, and choosing the files that go beside the weights."""

import codecs
import json

import pytest

from shardwright.errors import DamagedError, NotFoundError
from shardwright.huggingface.files import companion_files, read_config
from shardwright.huggingface.hub import find_model
from shardwright.storage.paths import LocalPath
from shardwright.tensors import BF16, FP32

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
OLD, NEW = "a" * 40, "b" * 40


def folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content) if isinstance(content, dict) else content
        (path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return LocalPath(path)


def companions(*folders, dtype=FP32):
    found = companion_files(folders, dtype)
    return {name: value if isinstance(value, bytes) else value.read_bytes() for name, value in found.items()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    entry = tmp_path / ".cache/huggingface/hub/models--org--tiny-1.5"
    snapshots = {f"snapshots/{commit}/config.json": CONFIG for commit in (OLD, NEW)}
    folder(entry, {"refs/main": f"{NEW}\r\n", "refs/release/v1": OLD, **snapshots})
    return entry


@pytest.mark.parametrize(("suffix", "commit"), [("", NEW), ("@release/v1", OLD), (f"@{OLD}", OLD), ("@aaaaaaa", OLD)])
def test_an_id_resolves_to_the_revision_asked_for(cache, suffix, commit):
    assert find_model(f"org/tiny-1.5{suffix}") == cache / "snapshots" / commit


@pytest.mark.parametrize(("variable", "up"), [("HF_HUB_CACHE", 0), ("HF_HOME", 1), ("XDG_CACHE_HOME", 2)])
def test_the_environment_moves_the_cache(cache, monkeypatch, variable, up):
    monkeypatch.setenv("HOME", str(cache))
    monkeypatch.setenv(variable, str(cache.parents[up]))
    assert find_model("org/tiny-1.5") == cache / "snapshots" / NEW


def test_a_folder_is_itself_and_a_cache_entry_is_its_main_revision(cache):
    assert find_model(str(cache / "snapshots" / OLD)) == cache / "snapshots" / OLD
    assert find_model(str(cache)) == cache / "snapshots" / NEW


@pytest.mark.parametrize(
    ("base", "words"),
    [("org/other", "hf download org/other"), ("org/tiny-1.5@v2", OLD), ("./no/such", "neither"), ("", "neither")],
)
def test_a_model_that_is_not_here_is_refused(cache, base, words):
    with pytest.raises(NotFoundError, match=words):
        find_model(base)


def test_the_dtype_is_corrected_in_every_part_of_a_config_saved_with_a_bom(tmp_path):
    config = CONFIG | {"text_config": {"torch_dtype": "float16"}, "extra": {"dtype": "int8"}}
    files = {"config.json": codecs.BOM_UTF8 + json.dumps(config).encode(), "generation_config.json": "\ufeff{}"}
    found = companions(folder(tmp_path, files))
    assert found["generation_config.json"] == b"{}"
    expected = config | {"dtype": "float32", "text_config": {"torch_dtype": "float32"}}
    assert json.loads(found["config.json"].decode()) == expected


def test_a_config_with_no_dtype_gets_one(tmp_path):
    run = folder(tmp_path, {"config.json": {"model_type": "gpt2", "transformers_version": "4.5.0"}})
    assert json.loads(companions(run, dtype=BF16)["config.json"])["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize("own", [{"model_type": "gpt2", "lr": 0.1}, "[1]", "// notes\n{}", ""])
def test_a_users_own_config_is_passed_over(tmp_path, own):
    run = folder(tmp_path / "run", {"config.json": own, "vocab.txt": "mine"})
    assert read_config([run]) is None
    assert companions(run) == {}
    assert read_config([run, folder(tmp_path / "base", {"config.json": CONFIG})]) == CONFIG


def test_a_cut_config_is_not_replaced_by_a_later_one(tmp_path):
    run = folder(tmp_path / "run", {"config.json": json.dumps(CONFIG)[:-5]})
    with pytest.raises(DamagedError, match=r"run/config\.json: is not valid JSON"):
        read_config([run, folder(tmp_path / "base", {"config.json": CONFIG})])


def test_two_tokenizers_are_never_mixed(tmp_path):
    mine = {"tokenizer_config.json": '{"chat_template": "mine"}', "tokenizer.model": "mine"}
    rest = {"generation_config.json": "{}", "preprocessor_config.json": "{}"}
    theirs = {"tokenizer_config.json": "{}", "tokenizer.json": "{}", "chat_template.jinja": "theirs"}
    base = folder(tmp_path / "base", theirs | rest | {"additional_chat_templates/tools.jinja": "theirs"})
    found = companions(LocalPath(tmp_path / "absent"), folder(tmp_path / "run", mine), base)
    assert found == {name: text.encode() for name, text in (mine | rest).items()}
    assert companions(base).keys() == {*theirs, *rest, "additional_chat_templates/tools.jinja"}


def test_a_models_own_code_comes_along_and_nothing_else(tmp_path):
    auto_map = {"AutoModel": "modeling_x.X", "AutoConfig": "org/other--train.Config"}
    left = ["train.py", "zero_to_fp32.py", "model.safetensors", "trainer_state.json", "._tokenizer.json"]
    run = folder(tmp_path / "run", {"config.json": CONFIG | {"auto_map": auto_map}} | dict.fromkeys(left, "{}"))
    code = {"modeling_x.py": "from .layers import A\n", "layers.py": "from . import (\n ops,\n)", "ops.py": ""}
    assert companions(run, folder(tmp_path / "base", code)).keys() == {"config.json", *code}
