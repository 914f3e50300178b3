"""Mistakes that people make at a command line: each gives the right result or one clear error, and nothing is lost."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import shardwright
from shardwright.errors import NotFoundError
from tests import damage
from tests.cases import case, snapshot

TRAINER = "ds0.20-z3-bf16-w2-trainer"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDWRIGHT_SSH", "false")
    return case(TRAINER).copy_to(tmp_path / "run")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("prune", "", "--keep", 1, "--yes"), "is empty"),
        (("export", "run", "-"), "stdout"),
        (("export", "run", "me@node:model"), "over ssh"),
        (("export", "run", "model.gguf"), "cannot be a .gguf"),
        (("export", "run", "x" * 300), "too long"),
        (("export", "run", "run/checkpoint-3/config.json/x"), "config.json is a file"),
        (("export", "run"), "Missing argument"),
        (("verify", "dead"), "is a link to nowhere"),
    ],
)
def test_one_error_as_json(cli, run, tmp_path, arguments, cause):
    (tmp_path / "dead").symlink_to("nowhere")
    before = snapshot(tmp_path)
    usage = not any(word in cause for word in ("long", "is a"))
    assert cause in json.loads(cli(*arguments, "--json", status=1 + usage).stdout)["error"]["cause"]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("command", ["export", "gather"])
@pytest.mark.parametrize("mine", ["notes.txt", ".git/HEAD", "other/model.safetensors"])
def test_force_replaces_an_earlier_result_and_nothing_else(cli, run, tmp_path, command, mine):
    cli(command, run, "out")
    cli(command, run, "out", "--force")
    (tmp_path / "out" / mine).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / mine).write_text("mine")
    before = snapshot(tmp_path)
    assert f"holds {mine.partition('/')[0]}" in cli(command, run, "out", "--force", status=1).stderr
    assert snapshot(tmp_path) == before


def test_gather_never_replaces_a_run(cli, run, tmp_path):
    damage.make_run(tmp_path / "other", damage.STAGES[2], [1, 2])
    assert "holds the checkpoint" in cli("gather", run, "other", "--force", status=1).stderr


def test_a_trainer_checkpoint_under_another_name(run, tmp_path):
    (tmp_path / "shards").symlink_to("run/checkpoint-3/global_step3")
    assert "model/config.json" in shardwright.export("shards", "model").files
    shardwright.gather(run, "whole")
    assert shardwright.latest("whole").path == "whole"


def test_copies_and_links_inside_a_run(tmp_path):
    made = damage.make_run(tmp_path, TRAINER, [1, 2, 4, 5])
    (tmp_path / "best").symlink_to(made[1].name)
    shutil.copytree(made[2], tmp_path / "for-the-paper", copy_function=os.symlink)
    assert shardwright.open_checkpoint(tmp_path).step == shardwright.latest(tmp_path).step == 5
    assert [each.step for each in shardwright.prune(tmp_path, keep=1).changes] == [4]
    made[5].rename(tmp_path / "final")
    with pytest.raises(NotFoundError, match=r"move .*final"):
        shardwright.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("line", "status", "printed"),
    [
        ("$S export $RUN out <&- 2>&-", 0, "Wrote out"),
        ("$S latest $RUN >&-", 0, ""),
        ("$S latest $RUN >/dev/full", 1, "Error: No space left"),
        ("PYTHONIOENCODING=latin-1 $S verify $RUN", 0, "Checked \\u8dd1"),
    ],
)
def test_streams_that_are_closed_full_or_not_utf8(run, line, status, printed):
    variables = {"S": f"{sys.executable} -m shardwright", "RUN": run.rename("\u8dd1").name}
    done = subprocess.run(["sh", "-c", line], env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert printed in done.stdout + done.stderr
