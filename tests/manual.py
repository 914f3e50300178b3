"""The manual's code blocks, and running those that show a console."""

import os
import re
import subprocess
import sys
from pathlib import Path


def blocks(page, *languages):
    return [
        body for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if kind in languages
    ]


def run(folder, *command, **variables):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, input="")


def follow(block, folder, **variables):
    """Run each command of a console block. It must print the lines that are shown, where `...` stands for anything."""
    for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
        command, _, shown = step.partition("\n")
        done = run(folder, "bash", "-c", command, **variables)
        printed = _without_times(done.stdout + done.stderr)
        assert "SIGKILL" in shown or (done.returncode == 0 and "Traceback" not in printed), printed
        for line in shown.splitlines():
            assert all(_without_times(part) in printed for part in line.split("...")), (line, printed)


def _without_times(text):
    return re.sub(r"[\d.]+ s\b", "", " ".join(text.split()))
