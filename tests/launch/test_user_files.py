"""Configs, hostfiles and SLURM node lists, as people write them."""

import json

import pytest

from shardwright.errors import DamagedError, ShardwrightError
from shardwright.launch.ds_config import AUTO, DeepSpeedConfig, read_config
from shardwright.launch.hostfile import Host, expand_hosts, read_hostfile, slurm_hosts

CONFIG = """{
  // written by hand
  "train_batch_size": "auto",
  train_micro_batch_size_per_gpu: 4,  # per GPU
  "bf16": {"enabled": true},
  "data_types": {"grad_accum_dtype": "float32"},
  "zero_optimization": {"stage": 3, "sub_group_size": 1e12, "round_robin_gradients": false,},
}
"""
ENCODINGS = ["utf-8", "utf-8-sig"]


def saved(tmp_path, text, name="file", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, ending):
    config = read_config(saved(tmp_path, CONFIG.replace("hand", "René").replace("\n", ending), encoding=encoding))
    assert (config.stage, config.precision, config.grad_accum_dtype) == (3, "bf16", "fp32")
    assert (config.sub_group_size, config.round_robin_gradients, config.parameter_alignment) == (10**12, False, None)
    assert (config.train_batch_size, config.micro_batch_size, config.gradient_accumulation_steps) == (AUTO, 4, None)
    hosts = f"a slots=8{ending}# René's{ending}{ending}b slots=4"
    assert read_hostfile(saved(tmp_path, hosts, encoding=encoding)) == [Host("a", 8), Host("b", 4)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("read", [read_config, read_hostfile])
def test_another_encoding_is_named_as_the_cause(tmp_path, read, encoding):
    with pytest.raises(DamagedError, match="UTF-8") as caught:
        read(saved(tmp_path, "# René\na slots=8\n", encoding=encoding))
    assert (caught.value.code, caught.value.file) == ("encoding", str(tmp_path / "file"))


@pytest.mark.parametrize(
    ("values", "precision"),
    [
        ({}, None),
        ({"fp16": {"enabled": False}}, "fp32"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": False}}, AUTO),
        ({"fp16": {"enabled": "auto"}, "bfloat16": {"enabled": True}}, "bf16"),
        ({"fp16": {"enabled": "true"}}, "fp16"),
    ],
)
def test_precision(values, precision):
    assert DeepSpeedConfig(values).precision == precision


def test_accelerate_config_that_holds_the_settings(tmp_path):
    text = "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n  gradient_accumulation_steps: 4\n"
    config = read_config(saved(tmp_path, text))
    assert (config.stage, config.precision, config.gradient_accumulation_steps) == (2, "bf16", 4)
    assert config.micro_batch_size == AUTO


def test_accelerate_config_that_points_to_a_file(tmp_path):
    path = saved(
        tmp_path, "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n", "a.yaml"
    )
    with pytest.raises(ShardwrightError, match=r"points to ds\.json"):
        read_config(path)
    saved(tmp_path, json.dumps({"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}}), "ds.json")
    assert (read_config(path).stage, read_config(path).precision) == (1, AUTO)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.json", "", "no settings"),
        ("c.json", "[1]", "no settings"),
        ("c.json", '{"a": 1,\n "a": 2}', "'a' twice"),
        ("c.json", '{"a": 1, // once\n "a": 2}', "'a' twice"),
        ("c.json", '{"a": {\n"b": 1}', "not valid JSON at line 2"),
        ("c.json", '{"a": 1 /* never closed', "not valid JSON"),
        ("c.json", "{\n\u201cstage\u201d: 3\n}", "line 2 has curly quotes"),
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.json", "PK\x03\x04\0\0", "not text"),
        ("c.json", " " * 2**21, "over 1 MiB"),
        ("c.json", '{"zero_optimization": {"stage": 4}}', "stage is 4, not 0, 1, 2 or 3"),
        ("c.json", '{"zero_optimization": {"stage": "three"}}', "not a whole number"),
        ("c.yaml", "a: [\n", "not valid YAML at line 2"),
        ("c.yaml", "a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("c.json", "```json\n{}\n```", "Markdown fence"),
        ("c.yaml", "a:\n\tb: 1", "line 2 has a tab"),
        ("c.yaml", "a:\xa01\nb: 1", "line 1 has a no-break space"),
        ("c.yaml", "deepspeed_config:\n\xa0\xa0zero_stage: 3\ndistributed_type: DEEPSPEED", "line 2 has a no-break"),
        ("c.json", '{\n\xa0 "bf16": {"enabled": true}\n}', "line 2 has a no-break space"),
        ("c.json", '{\n\xa0\xa0"bf16": {"enabled": true}\n}', "line 2 has a no-break space"),
        ("c.yaml", "distributed_type: DEEPSPEED\nmixed_precision: bfloat16", "mixed_precision is 'bfloat16'"),
        ("c.yaml", BOMB, "too large"),
        ("c.yaml", "distributed_type: FSDP", "does not use DeepSpeed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(ShardwrightError, match=cause) as raised:
        _ = read_config(saved(tmp_path, text, name)).stage
    assert raised.value.file == str(tmp_path / name)


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("  a\tslots=8  # fast", [("a", 8)]),
        ("10.0.0.1 slots=2 max_slots=4", [("10.0.0.1", 2)]),
        ("fd00::1 slots=2", [("fd00::1", 2)]),
        ("fd00::1", [("fd00::1", None)]),
        ("me@a slots = 8", [("me@a", 8)]),
        ("a:8", [("a", 8)]),
        ("a, Slots=8", [("a", 8)]),
        ("a\na\nb", [("a", None), ("b", None)]),
        ("n[08-09] slots=2", [("n08", 2), ("n09", 2)]),
    ],
)
def test_hostfile_lines(tmp_path, line, hosts):
    assert read_hostfile(saved(tmp_path, line)) == [Host(*host) for host in hosts]


@pytest.mark.parametrize(
    "line", ["", "a slots=eight", "a b", "-oProxyCommand=x slots=1", "$(a) slots=1", "n[1-99999999]"]
)
def test_a_bad_hostfile_is_refused(tmp_path, line):
    with pytest.raises(ShardwrightError) as raised:
        read_hostfile(saved(tmp_path, line))
    assert raised.value.file == str(tmp_path / "file")


def test_slurm_node_lists():
    assert slurm_hosts({}) == []
    parts = {"SLURM_JOB_NODELIST": "a", "SLURM_JOB_NODELIST_HET_GROUP_0": "a", "SLURM_JOB_NODELIST_HET_GROUP_1": "b"}
    assert slurm_hosts(parts) == ["a", "b"]
    assert slurm_hosts({"SLURM_JOB_NODELIST": "node[01-03,7],gpu-a"}) == [
        "node01",
        "node02",
        "node03",
        "node7",
        "gpu-a",
    ]
    assert slurm_hosts({"SLURM_NODELIST": "r[1-2]n[9-10]-ib"}) == ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]
    for nodes in ("n[3-1]", "n[1-", "n[a]", "n[1-999][1-999]"):
        with pytest.raises(ShardwrightError):
            expand_hosts(nodes)
