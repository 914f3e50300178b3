"""Rotation clears away what a crash has left, and not what another job is writing."""

import os
import time

import pytest

from shardwright.checkpoint.conventions import ACCELERATE
from shardwright.runs import commit, owners, rotation


def staged_whole(run):
    folder = commit.staged_whole(run / "checkpoint_7")
    folder.mkdir()
    (folder / "scheduler.bin").write_bytes(b"half")
    return folder


def written_in_place(run):
    folder = run / "checkpoint_7"
    (folder / commit.staging_name("a" * 32) / commit.IN_PLACE).mkdir(parents=True)
    (folder / "scheduler.bin").write_bytes(b"half")
    return folder


@pytest.mark.parametrize("begin", [staged_whole, written_in_place])
@pytest.mark.parametrize(
    ("job_age", "save_age", "stays"),
    [(600, 5, True), (600, 700, False), (7200, 3600, False)],
    ids=["under way", "from before this job", "long quiet"],
)
def test_an_unfinished_save(tmp_path, monkeypatch, begin, job_age, save_age, stays):
    folder, now = begin(tmp_path), time.time()
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (now - save_age,) * 2)
    monkeypatch.setattr(owners, "_started", now - job_age)
    rotation.rotate(tmp_path, ACCELERATE, 1, [tmp_path / "checkpoint_3"])
    assert folder.exists() == stays
