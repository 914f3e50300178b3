import json
import os
from pathlib import Path

import pytest

from shardwright import doctor

FILES = {
    "train.py": "from transformers import Trainer\nTrainer().train()\n",
    "lit.py": "import lightning as L\nL.Trainer(devices=6, num_nodes=2, strategy='deepspeed').fit()\n",
    "cli.py": "from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n",
    "prepare.py": "print('tokenising')\n",
    "hosts": "a slots=4\nb slots=4\n",
    "ds.json": json.dumps({"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}),
    "acc.yaml": "distributed_type: DEEPSPEED\nnum_processes: 8\nnum_machines: 2\n"
    "deepspeed_config:\n  zero_stage: 2\n  deepspeed_multinode_launcher: standard\n",
}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """A folder with a job's files, on a machine with no GPU, no allocation and no saved Accelerate config."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name, text in FILES.items():
        Path(name).write_text(text)


def batch(sbatch, body):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {flag}" for flag in sbatch.split()), body, ""])


def check_script(sbatch, body, **options):
    Path("job.sh").write_text(batch(sbatch, body))
    return doctor(script="job.sh", **options)


def found(result, *severities):
    return [
        (each.severity, each.code) for each in result.findings if each.severity in (severities or ("error", "warning"))
    ]
