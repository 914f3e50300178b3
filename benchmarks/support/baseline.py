"""Baselines from the repository's history: release 0.1, for what has become faster since, or any other commit."""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE, COMMIT = "release 0.1", "60c22fb"
ROOT = Path(__file__).parents[2]


def command(sources: Path = ROOT / "src", first: str = "pass") -> list[str]:
    """`shardwright`, from the package in `sources`, after the statement `first`."""
    script = f"{first}; from shardwright.cli.main import main; main()"
    return ["env", f"PYTHONPATH={sources}:{ROOT}", sys.executable, "-c", script]


def released(work: Path) -> Path:
    return sources_at(COMMIT, work)


def sources_at(commit: str, work: Path) -> Path:
    """The folder that holds its package."""
    folder = work / commit
    if not folder.exists():
        work.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], stdout=subprocess.PIPE, check=False)
        if archive.returncode:
            raise SystemExit(f"The baseline is commit {commit}. Run this in a clone that has the whole history.")
        with tempfile.TemporaryDirectory(dir=work) as name:
            subprocess.run(["tar", "-x", "-C", name], input=archive.stdout, check=True)
            Path(name, "src").rename(folder)
        compileall.compile_dir(folder, quiet=1)
    return folder
