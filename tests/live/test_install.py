"""Installed as users install it, away from the checkout and with no torch, it exports. pip needs its index here."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.live.recipe import Recipe
from tests.live.runs import train
from tests.live.truth import differences

ROOT = Path(__file__).resolve().parents[2]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The sources as they stand, committed or not, in a repository of their own with the project's ignore rules."""
    for name in ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "repository"
    shutil.copytree(ROOT / "src", folder / "src")
    for file in [ROOT / ".gitignore", ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")]:
        shutil.copy(file, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Sources"]):
        call(*git, *step, cwd=folder)
    return folder


def built_wheel(repository):
    wheels = repository.parent / "wheels"
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, ".", cwd=repository)
    (wheel,) = wheels.iterdir()
    return wheel


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
@pytest.mark.sample(1)
def test_an_install_with_no_torch_exports(jobs, repository, tmp_path, source):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source(repository), cwd=tmp_path)
    shutil.rmtree(repository)
    (packages,) = environment.glob("lib/*/site-packages")
    assert (packages / "shardwright" / "py.typed").exists()
    assert [name for name in ("torch", "deepspeed") if (packages / name).exists()] == []

    truth = jobs.run(train, 2, Recipe(stage=3, steps=1, save_at=(1,)))[0].end
    call(environment / "bin" / "shardwright", "export", "run", "command.safetensors", cwd=tmp_path)
    call(python, "-m", "shardwright", "export", "run", "module.safetensors", cwd=tmp_path)
    for name in ("command", "module"):
        assert differences(load_file(tmp_path / f"{name}.safetensors"), truth.weights) == []
