"""DeepSpeed and Accelerate configs, and the GPU that they will meet."""

import json
from pathlib import Path

import pytest

from shardwright import doctor
from shardwright.errors import UsageError
from tests.cases import SHARED
from tests.commands.doctor.conftest import check_script, found

OUTSIDE = sorted((SHARED / "outside").glob("*"))
MICRO, STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
GATHER = "stage3_gather_16bit_weights_on_model_save"
ON = {"enabled": True}
TRAINER = "torchrun --nproc_per_node 8 train.py --deepspeed ds.json"


def check(values, command=None, **options):
    Path("ds.json").write_text(json.dumps({MICRO: 2, **values}, indent=2))
    return doctor(command, config="ds.json", **options)


@pytest.mark.parametrize("path", OUTSIDE, ids=lambda path: path.name)
def test_configs_that_other_projects_ship(path):
    assert doctor(config=path).ok
    flags = ["accelerate", "launch", "--config_file", path, "x.py"]
    assert doctor(flags if path.suffix == ".yaml" else ["deepspeed", "--num_gpus=8", "x.py", "--deepspeed", path]).ok


@pytest.mark.parametrize(
    ("values", "command", "code", "fix"),
    [
        ({"train_batch_size": 32, STEPS: 4}, TRAINER, "batch", '"train_batch_size": 64'),
        ({"train_batch_size": 24}, TRAINER, "batch", '"train_batch_size": 16'),
        ({"train_batch_size": 30, STEPS: 4}, None, "batch", '"train_batch_size": 24'),
        ({"train_batch_size": 32, STEPS: "auto"}, f"{TRAINER} --{STEPS} 4", "batch", '"train_batch_size": 64'),
        ({}, f"{TRAINER} --per_device_train_batch_size 4", "batch", f'"{MICRO}": "auto"'),
        ({STEPS: "4"}, None, "batch", f'"{STEPS}": 4'),
        ({"fp16": ON, "bf16": ON}, None, "precision", '"fp16": {"enabled": false}'),
        ({"fp16": ON}, f"{TRAINER} --bf16", "precision", f"{TRAINER} --fp16"),
        ({"zero_optimization": {GATHER: True, GATHER.removeprefix("stage3_"): True}}, None, "config-clash", None),
        ({"zero_optimization": {"max_reuse_distance": 1, "stage3_max_reuse_distance": 1}}, None, "config-clash", None),
        (
            {},
            f"{TRAINER} --save_only_model --load_best_model_at_end 1",
            "flag-clash",
            f"{TRAINER} --load_best_model_at_end 1",
        ),
        ({"bf16": True}, None, "config-value", '"bf16": {"enabled": true}'),
        ({"zero_optimization": {"stage": 5}}, None, "config-value", None),
        ({"zero_optimisation": {"stage": 2}}, None, "unknown-key", '"zero_optimization": {"stage": 2}'),
        ({"gradient_acumulation_steps": 2}, None, "unknown-key", f'"{STEPS}": 2'),
        ({"zero_optimization": {"overlap_com": True}}, None, "unknown-key", '"overlap_comm": true'),
        ({"bf16": {"enable": True}}, None, "unknown-key", '"enabled": true'),
        ({GATHER: True}, None, "unknown-key", f'"zero_optimization": {{"{GATHER}": true}}'),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}},
            None,
            "offload",
            '"nvme_path": "/local_nvme"',
        ),
    ],
)
def test_mistakes(values, command, code, fix):
    assert [(each.severity, each.code, each.fix) for each in check(values, command).findings] == [("error", code, fix)]


def test_a_finding_points_at_its_line():
    (finding,) = check({"fp16": {"enabled": False}, "bf16": {"enabled": "maybe"}}).findings
    assert Path(finding.file).read_text().split("\n")[finding.line - 1].strip() == '"enabled": "maybe"'


def test_the_batch_is_counted_over_the_ranks_that_are_known():
    values = {"train_batch_size": 32, STEPS: 4}
    assert check(values).findings == ()
    assert found(check(values, hostfile="hosts")) == [("error", "batch")]
    assert check(values, "deepspeed --num_gpus 4 x.py").findings == ()
    assert check(values | {"tensor_parallel": {"autotp_size": 2}}, TRAINER).findings == ()
    assert check(values, f"{TRAINER} --pipeline-model-parallel-size 2").findings == ()


@pytest.mark.parametrize(
    ("gather", "finding"),
    [
        ({}, "empty-model"),
        ({GATHER: False}, "empty-model"),
        ({GATHER: "auto"}, "empty-model"),
        ({GATHER: True}, "slow-gather"),
    ],
)
def test_saving_under_zero3(gather, finding):
    result = check({"zero_optimization": {"stage": 3, **gather}})
    assert result.ok
    assert [(each.code, "shardwright export" in each.advice) for each in result.findings] == [(finding, True)]


def test_keys_that_may_be_the_users_own():
    assert found(check({"_comment": "mine", "experiment": 7})) == [("warning", "unknown-key")]


def test_comments_are_an_error_only_for_a_reader_of_strict_json():
    Path("ds.json").write_text('{\n"train_batch_size": 8, // small\n}')
    assert found(doctor(config="ds.json"), "error", "warning", "note") == [("note", "not-json")]
    assert doctor("deepspeed x.py --deepspeed --deepspeed_config ds.json").findings == ()
    assert [(each.severity, each.line) for each in doctor(TRAINER).findings] == [("error", 2)]


def test_a_config_that_is_missing_or_broken():
    assert found(doctor(config="gone.json")) == [("error", "config")]
    assert found(doctor("deepspeed x.py --deepspeed elsewhere/ds.json")) == [("warning", "config-missing")]
    Path("ds.json").write_text('{"a": 1, "a": 2}')
    assert found(doctor(TRAINER, config="ds.json")) == [("error", "config")]


@pytest.mark.parametrize(
    ("text", "severity", "code", "fix"),
    [
        ("  zero_stage: 2\nnum_proceses: 2", "error", "unknown-key", "num_processes: 2"),
        ("  zero_stage: 2\ndistributed_type: DeepSpeed", "error", "config-value", "distributed_type: DEEPSPEED"),
        ("  zero_stage: 2\nmixed_precision: float16", "error", "config-value", None),
        ("  zero_stge: 3", "error", "unknown-key", "zero_stage: 3"),
        ("  zero_stage: 3", "warning", "empty-model", "zero3_save_16bit_model: true"),
        ("  deepspeed_config_file: ds.json\nmixed_precision: fp16", "error", "config-clash", None),
        ("  zero_stage: 2\nmixed_precision: bf16", "error", "bf16", "mixed_precision: fp16"),
    ],
)
def test_accelerate_configs(text, severity, code, fix):
    Path("acc.yaml").write_text(f"distributed_type: DEEPSPEED\ndeepspeed_config:\n{text}\n")
    for result in (
        doctor(config="acc.yaml", gpu="T4"),
        doctor("accelerate launch --config_file acc.yaml x.py", gpu="T4"),
    ):
        assert [(each.severity, each.code, each.fix) for each in result.findings] == [(severity, code, fix)]


@pytest.mark.parametrize(
    "gpu", ["V100", "t4", "Tesla V100-SXM2-32GB", "RTX 2080 Ti", "Quadro RTX 6000", "7.5", "sm_70"]
)
def test_bf16_on_an_old_gpu_comes_with_fp16_settings(gpu):
    (finding,) = check({"bf16": ON}, gpu=gpu).findings
    assert (finding.severity, finding.code) == ("error", "bf16")
    corrected = json.loads(f"{{{finding.fix}}}")
    assert corrected["fp16"]["enabled"]
    assert check(corrected, gpu=gpu).findings == ()


@pytest.mark.parametrize("gpu", [None, "A100", "h100_80gb", "L4", "RTX 6000 Ada", "RTX A6000", "MI250X", "8.6"])
def test_bf16_elsewhere(gpu):
    assert check({"bf16": ON}, gpu=gpu).findings == ()


def test_bf16_that_the_command_turns_on():
    assert found(doctor(config="ds.json", gpu="V100")) == [("warning", "bf16")]
    assert [each.fix for each in doctor(f"{TRAINER} --bf16 True", gpu="V100").findings] == [f"{TRAINER} --fp16"]
    assert doctor(f"{TRAINER} --fp16", gpu="V100").findings == ()
    assert found(doctor("python cli.py --trainer.precision bf16-mixed", gpu="V100")) == [("error", "bf16")]
    with pytest.raises(UsageError, match="compute capability"):
        doctor(gpu="Voodoo2")


def test_the_target_is_this_machine_unless_slurm_or_the_user_names_another():
    Path("bin").mkdir()
    Path("bin/nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 15360 MiB, 550.54, 7.5'\n")
    Path("bin/nvidia-smi").chmod(0o755)
    assert found(check({"bf16": ON})) == [("error", "bf16")]
    assert check({"bf16": ON}, gpu="A100").findings == ()
    assert check_script("--gres=gpu:8", TRAINER).findings == ()
    assert found(check_script("--gres=gpu:v100:8", TRAINER)) == [("error", "bf16")]
