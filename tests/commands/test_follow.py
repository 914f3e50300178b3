import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from shardwright import follow
from tests import damage
from tests.cases import case
from tests.damage import STAGES

TRAINER = "ds0.20-z3-bf16-w2-trainer"


class IdleError(Exception):
    pass


def followed(run, monkeypatch, *events):
    """The steps that come up at the start, and after each event."""
    seen, events = [[]], list(events)

    def between_looks(_seconds):
        if not events:
            raise IdleError
        events.pop(0)()
        seen.append([])

    monkeypatch.setattr(time, "sleep", between_looks)
    with pytest.raises(IdleError):  # noqa: PT012
        for each in follow(run):
            seen[-1].append(each.step)
    return seen


def test_each_save_comes_once_and_only_when_it_is_whole(tmp_path, monkeypatch):
    run = tmp_path / "run"
    damage.make_run(run, TRAINER, [1, 2])
    new = damage.make_run(tmp_path / "new", TRAINER, [4, 9, 10, 11, 12])
    damage.poke(
        new[11].rglob("*optim_states.pt"), max(case(TRAINER).state().values(), key=lambda t: t.numel()), math.nan
    )

    def arrive(*steps, without=()):
        ignore = shutil.ignore_patterns(*without)
        return lambda: [shutil.copytree(new[n], run / new[n].name, ignore=ignore, dirs_exist_ok=True) for n in steps]

    events = [
        arrive(4, without=["*rank_1*", "trainer_state.json"]),
        arrive(4, without=["trainer_state.json"]),
        arrive(4),
        lambda: shutil.rmtree(run / "checkpoint-1"),
        arrive(10, 9, 11),
        arrive(12),
        arrive(12),
    ]
    assert followed(run, monkeypatch, *events) == [[2], [], [], [4], [], [9, 10], [12], []]


def test_a_name_that_is_written_again_comes_again(tmp_path, monkeypatch):
    made = damage.make_run(tmp_path / "new", STAGES[2], [1, 2])

    def save(step):
        return lambda: shutil.copytree(made[step], tmp_path / "run/last", dirs_exist_ok=True)

    assert followed(tmp_path / "run", monkeypatch, save(1), save(1), save(2)) == [[], [1], [], [2]]


def test_a_pipe_gets_a_line_for_each(tmp_path):
    made = damage.make_run(tmp_path / "new", TRAINER, [1, 2])
    (tmp_path / "run").mkdir()
    made[1].rename(tmp_path / "run/checkpoint-1")
    command = ["timeout", "120", sys.executable, "-m", "shardwright", "latest", tmp_path / "run", "--follow", "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        first = json.loads(process.stdout.readline())
        made[2].rename(tmp_path / "run/checkpoint-2")
        second = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.stdout.readline())["error"]["code"] == "interrupted"
    assert [(each["version"], each["path"]) for each in (first, second)] == [
        (1, str(tmp_path / f"run/checkpoint-{step}")) for step in (1, 2)
    ]
