"""An export from a FUSE mount and over ssh, each made as slow as the mock store, beside release 0.1."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.measure import Settings
from benchmarks.support.report import Target
from benchmarks.support.slow_link import slow_link
from benchmarks.support.trial import new_trial
from tests.servers import ssh_command, ssh_server


def run(settings: Settings) -> list[Target]:
    targets = []
    with new_trial(settings) as trial:
        if shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK):
            with _mounted(trial.source, trial.scratch / "mount") as folder:
                targets += trial.compare("From a FUSE mount", trial.exports([], folder))
        else:
            print("The mount is not measured: it needs FUSE 3.\n")
        (keys := trial.scratch / "ssh").mkdir()
        with ssh_server(keys) as port, slow_link(port) as slow:
            variables = ["env", f"SHARDWRIGHT_SSH={ssh_command(keys, keys, {'*': slow})}"]
            return targets + trial.compare("Over ssh", trial.exports(variables, f"far:{trial.source}"))


@contextlib.contextmanager
def _mounted(source: Path, folder: Path) -> Iterator[Path]:
    folder.mkdir()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.support.slow_mount", source, folder]) as server:
        try:
            while not folder.is_mount():
                if server.poll() is not None:
                    raise RuntimeError("FUSE cannot be mounted here")
                time.sleep(0.05)
            yield folder
        finally:
            if subprocess.run(["fusermount3", "-uz", folder], check=False).returncode:
                server.terminate()
