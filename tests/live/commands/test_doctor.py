"""Doctor's lists of flags and keys, and its verdicts, against the installed DeepSpeed, torch and Accelerate."""

import json
import subprocess
import sys

from shardwright import doctor
from shardwright.commands.doctor.checks import known_keys
from shardwright.commands.doctor.reading.flags import LAUNCHERS

ON = {"enabled": True}
OLD_GATHER = "stage3_gather_fp16_weights_on_model_save"
CONFIGS = [
    {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4},
    {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
    {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2},
    {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 3},
    {"train_batch_size": 8, "gradient_accumulation_steps": 3},
    {"train_batch_size": "8"},
    {"train_batch_size": 0},
    *(
        {"train_batch_size": 1, **values}
        for values in (
            {"fp16": ON, "bf16": ON},
            {"fp16": True},
            {"fp16": {"enabled": "true"}},
            {"bf16": {"enabled": True, "loss_scale": 0}},
            {"amp": ON},
            {"experiment": 1},
            {"zero_optimization": {"stage": "2", "reduce_bucket_size": 5e8}},
            {"zero_optimization": {"stage": 4}},
            {"zero_optimization": {"stage": 2, "_comment": ""}},
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "disk"}}},
            {"zero_optimization": {"stage": 2, "cpu_offload": False, "offload_optimizer": {"device": "none"}}},
            {"zero_optimization": {"stage": 3, "cpu_offload_param": False, "offload_param": {"device": "none"}}},
            {"zero_optimization": {"stage": 3, OLD_GATHER: True}},
            {"zero_optimization": {"stage": 3, OLD_GATHER: True, OLD_GATHER.replace("fp16", "16bit"): True}},
        )
    ),
]
HOSTFILES = [
    "a slots=1\r\nb\tslots=1 # x",
    "a",
    "a slots = 1",
    "a:1",
    "a slots=1\na slots=1",
    "# a",
    "a slots=1 max_slots=2",
]
COMMANDS = [
    "deepspeed --num_gpus 1 --module shardwright.run x.py",
    "deepspeed --num-gpus 1 x.py",
    "deepspeed --num_g 1 x.py",
    "deepspeed -m shardwright.run x.py",
    "torchrun --nnode 1 -m shardwright.run x.py",
    "torchrun --num_gpus 1 x.py",
    "accelerate launch --num-processes 1 -m shardwright.run x.py",
    "accelerate launch --num_proc 1 x.py",
]

ASK = """
import argparse, json, sys
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from deepspeed.launcher import runner
from deepspeed.runtime import config, precision_config as precision
from deepspeed.runtime.zero import offload_config as offload
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from torch.distributed.run import get_args_parser

def accepts(function, *arguments):
    try:
        function(*arguments)
    except (Exception, SystemExit):
        return False
    return True

class Watched(dict):
    asked = set()
    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)
    def get(self, key, default=None):
        return self[key] if key in self else default
    keys = __copy__ = lambda self: self

configs, hostfiles, commands = json.load(sys.stdin)
config.DeepSpeedConfig(Watched(train_batch_size=1))
parse, argparse.ArgumentParser.parse_args = argparse.ArgumentParser.parse_args, lambda parser, args: parser
parsers = {"deepspeed": runner.parse_args(), "torchrun": get_args_parser(), "accelerate": launch_command_parser()}
models = {
    "zero_optimization": DeepSpeedZeroConfig,
    "zero_optimization.offload_param": offload.DeepSpeedZeroOffloadParamConfig,
    "zero_optimization.offload_optimizer": offload.DeepSpeedZeroOffloadOptimizerConfig,
    "fp16": precision.DeepSpeedFP16Config,
    "bf16": precision.DeepSpeedBF16Config,
}
print(json.dumps({
    "flags": {n: {o: a.nargs != 0 for a in p._actions for o in a.option_strings} for n, p in parsers.items()},
    "keys": {n: [k for f, i in m.model_fields.items() for k in (f, i.alias) if k] for n, m in models.items()},
    "top": list(Watched.asked),
    "accelerate": list(ClusterConfig.__dataclass_fields__),
    "configs": [accepts(config.DeepSpeedConfig, values) for values in configs],
    "hostfiles": [accepts(runner._parse_hostfile, text.splitlines()) for text in hostfiles],
    "commands": [accepts(parse, parsers[c.split()[0]], c.replace(" launch", "").split()[1:]) for c in commands],
}))
"""


def test_doctor_agrees_with_the_real_programs(tmp_path, monkeypatch):
    question = json.dumps([CONFIGS, HOSTFILES, COMMANDS])
    done = subprocess.run([sys.executable, "-c", ASK], input=question, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    real = json.loads(done.stdout.splitlines()[-1])

    for name, flags in real["flags"].items():
        launcher = LAUNCHERS[name]
        for spelling, valued in flags.items():
            assert launcher.name(spelling), (name, spelling)
            assert (launcher.name(spelling) not in launcher.switches) == valued, (name, spelling)
        assert all(f"--{flag}" in flags for flag in launcher.placing)
    assert {name: set(keys) for name, keys in real["keys"].items()} == {n: known_keys.STRICT[n] for n in real["keys"]}
    assert set(real["top"]) <= known_keys.LENIENT[""] | known_keys.REMOVED[""]
    assert set(real["accelerate"]) <= known_keys.ACCELERATE

    monkeypatch.setenv("HF_HOME", str(tmp_path))
    file = tmp_path / "file"
    for values, accepted in zip(CONFIGS, real["configs"], strict=True):
        file.write_text(json.dumps(values))
        assert doctor("torchrun x.py", config=file, gpu="A100").ok == accepted, values
    for text, accepted in zip(HOSTFILES, real["hostfiles"], strict=True):
        file.write_text(text)
        assert doctor(hostfile=file).ok == accepted, text
    assert [doctor(command).ok for command in COMMANDS] == real["commands"]
