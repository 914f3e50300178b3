"""What a command leaves unimported, so that it starts sooner."""

import subprocess
import sys

import pytest

from tests.cases import case

SCRIPT = """
import sys
from shardwright.cli.main import cli
cli(sys.argv[1:], standalone_mode=False)
print(*sys.modules)
"""
SPLIT_MODELS = {f"shardwright.formats.deepspeed.{name}" for name in ("experts", "pipeline", "tensor_parallel")}
FOR_OTHER_JOBS = {"shardwright.checkpoint.write_plan", "shardwright.commands.export.peft", *SPLIT_MODELS}


@pytest.mark.parametrize("words", [["inspect"], ["export", "out.safetensors", "--allow-nonfinite"]])
def test_a_command_imports_only_what_it_uses(tmp_path, words):
    command = [sys.executable, "-c", SCRIPT, words[0], case("ds0.20-z3-bf16-w2-trainer").checkpoint, *words[1:]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert "shardwright.formats.deepspeed" in imported
    assert not imported & {"numpy", *FOR_OTHER_JOBS}
