"""The self-test, as users start it, and that it fails when Shardwright does."""

import json
import os
import signal
import sys
import time

import pytest

from shardwright.launch.ds_config import DeepSpeedConfig
from tests.live.harness import HOST, reserve_port
from tests.live.rank import as_main


def selftest(*flags):
    as_main("-m", "shardwright.selftest", "scratch/trial", *flags)


@pytest.mark.on_cpu
@pytest.mark.slow
def test_under_torchrun_with_no_shim(jobs):
    (outcome,) = jobs.torchrun(["-m", "shardwright.selftest", "scratch/trial", "--parameters", "70e9"], 2).wait()
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert outcome.stdout.count("\nok  ") == 9
    for part in (
        "2 ranks on 1 node: cpu, gloo",
        "shared by all ranks, and can rename",
        "stage 3 to 2",
        "saves 980.0 GB",
    ):
        assert part in outcome.stdout
    assert os.listdir(jobs.folder) == []


def under_deepspeed(port):
    return [[sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={port}", "--module"]]


def under_accelerate(port):
    flags = "--use_deepspeed", "--num_processes=2", f"--main_process_port={port}"
    return [[sys.executable, "-m", "accelerate.commands.launch", *flags, "-m"]]


def under_srun(port):
    """Tasks with Slurm's variables and none of torchrun's, and with nothing set for DeepSpeed."""
    bare = "env", "--unset=DS_ACCELERATOR", "--unset=TORCHDYNAMO_DISABLE", f"MASTER_PORT={port}"
    step = "SLURM_JOB_ID=7", "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=2", f"SLURM_STEP_NODELIST={HOST}"
    return [[*bare, *step, f"SLURM_PROCID={task}", f"SLURM_LOCALID={task}", sys.executable, "-m"] for task in (0, 1)]


@pytest.mark.wide
@pytest.mark.on_cpu
@pytest.mark.parametrize("launcher", [under_deepspeed, under_accelerate, under_srun])
def test_under_the_other_launchers_with_a_config(jobs, launcher):
    (jobs.folder / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}))
    port, words = reserve_port(), ["shardwright.selftest", "scratch/trial", "--config", "ds.json"]
    outcomes = jobs.launch([([*each, *words], jobs.folder) for each in launcher(port.getsockname()[1])], port).wait()
    assert not any(each.status for each in outcomes), "\n".join(each.describe() for each in outcomes)
    assert outcomes[0].stdout.count("\nok  ") == 9
    for part in ("2 ranks on 1 node: cpu, gloo", "ZeRO stage 1, bfloat16", "stage 1 to 3", "All checks passed"):
        assert part in outcomes[0].stdout
    assert os.listdir(jobs.folder) == ["ds.json"]


def test_with_the_users_config_on_private_disks(jobs):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto", "overlap_comm": True}
    zero |= {"mics_shard_size": 8}
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, "bf16": {"enabled": "auto"}}
    config |= {"train_batch_size": 512, "wandb": {"enabled": True}, "expert_parallel": {"enabled": True}}
    (file := jobs.folder / "ds.json").write_text(json.dumps(config))
    first, second = jobs.attempt(selftest, 2, "--config", file, nodes=["a", "b"])
    assert (first.status, second.status) == (0, 0), first.stdout + first.stderr
    for part in (
        "Left out of the config: train_batch_size, wandb, expert_parallel, zero_optimization.mics_shard_size\n",
        "the ranks see 2 disks",
        "ZeRO stage 2, bfloat16",
        "not run verification",
        "stage 2 to 3: weights, masters",
    ):
        assert part in first.stdout
    assert os.listdir(jobs.folder / "a") == os.listdir(jobs.folder / "b") == []


@pytest.mark.parametrize(
    ("config", "stage", "types"),
    [
        ({}, 0, {}),
        ({"zero_optimization": True, "fp16": None}, 1, {}),
        ({"zero_optimization": {"stage": "auto", "offload_optimizer": None}, "fp16": {"enabled": "auto"}}, 3, {"fp16"}),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}}, 0, {"bf16"}),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}, 0, {"fp16"}),
    ],
)
def test_what_auto_and_null_mean(config, stage, types):
    pytest.importorskip("deepspeed")
    from shardwright.backends.deepspeed.trial import trial_config

    settled = trial_config(DeepSpeedConfig(config))
    assert settled["zero_optimization"] == {"stage": stage}
    assert {key for key in ("fp16", "bf16") if settled.get(key, {}).get("enabled")} == set(types)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("file/trial", "file/trial: cannot be written: Not a directory"),
        ("s3://bucket/trial", "is an object store"),
        ("", "a path is empty"),
    ],
)
def test_a_bad_folder_gets_one_error(jobs, folder, cause):
    (jobs.folder / "file").touch()
    for outcome in jobs.attempt(as_main, 2, "-m", "shardwright.selftest", folder):
        assert (outcome.status, outcome.error) == (1, "")
        assert cause in outcome.stderr
    assert os.listdir(jobs.folder) == ["file"]


def test_an_error_on_one_rank_ends_it_at_once(jobs):
    def failing():
        from shardwright.backends.deepspeed.trial import Trial

        if os.environ["RANK"] == "1":
            Trial.train = lambda *_: 1 / 0
        selftest()

    first, second = jobs.attempt(failing, 2, timeout=40)
    assert (first.status, second.status, second.error) == (1, 1, "")
    assert "FAILED  training, on rank 1: ZeroDivisionError" in second.stderr
    assert os.listdir(jobs.folder) == []


def test_a_cancelled_one_leaves_nothing(jobs):
    def cancelled():
        from shardwright.selftest import speeds

        speeds.report = lambda *_: signal.raise_signal(signal.SIGTERM)
        selftest()

    (outcome,) = jobs.attempt(cancelled, 1)
    assert outcome.status == 128 + signal.SIGTERM
    assert os.listdir(jobs.folder) == []


def no_copy():
    from shardwright.training.saving import buffers
    from shardwright.training.saving.committing import StagedSave

    commit = StagedSave.commit
    buffers.Buffers.copy = lambda self, tensors: [*map(buffers.TensorBytes, tensors)]
    StagedSave.commit = lambda *args, **kwargs: time.sleep(1) or commit(*args, **kwargs)


def no_moments():
    from shardwright.backends.deepspeed.by_name import ByNamePlanner

    fill = ByNamePlanner._fill_state
    ByNamePlanner._fill_state = lambda self, plan, *args: {
        k: v.new_zeros(v.shape) for k, v in fill(self, plan, *args).items()
    }


@pytest.mark.parametrize(("fault", "check"), [(no_copy, "an export"), (no_moments, "a resume at another stage")])
def test_a_planted_fault_fails_it(jobs, fault, check):
    (outcome,) = jobs.attempt(lambda: (fault(), selftest()), 1)
    assert outcome.status == 1
    assert f"FAILED  {check}: " in outcome.stdout, outcome.stdout + outcome.stderr
    assert os.listdir(jobs.folder) == []
