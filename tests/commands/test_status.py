"""`shardwright status` on heartbeat files, and the text rules of logs. Real jobs: tests/live/test_{hangs,logs}.py."""

import json
import time
from importlib import import_module
from importlib.util import find_spec

import pytest

import shardwright
from shardwright.runs.heartbeats import Heartbeat, write_heartbeat

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="the training side needs torch")


def write(logs, *ranks, world_size=None):
    """One dict of changes for each rank. `age` is the seconds since its beat."""
    for rank, changes in enumerate(ranks):
        fields = {"job": "j", "host": "n1", "phase": "training", "step": 40, "started": 1000.0} | changes
        when = time.time() - fields.pop("age", 0)
        write_heartbeat(logs, Heartbeat(rank, world_size or len(ranks), when, interval=5, **fields))


@pytest.mark.parametrize(
    ("ranks", "state", "reason"),
    [
        ([{}, {}], "training", ""),
        ([{"phase": "starting", "step": None}] * 2, "starting", ""),
        ([{"phase": "gathering"}, {}], "saving", ""),
        ([{"phase": "loading"}] * 2, "loading", ""),
        ([{"stalled": True}, {}], "training", ""),
        ([{"stalled": True}] * 2, "stuck", "does not advance"),
        ([{"report": "Not all ranks"}, {}], "stuck", "does not advance"),
        ([{}, {"age": 31}], "stuck", "no sign of life from rank 1"),
        ([{"age": 31}] * 2, "dead", "no sign of life from ranks 0-1"),
        (
            [{"state": "failed", "error": "reset"}, {"state": "failed", "error": "OOM", "age": 1}],
            "dead",
            "1 failed: OOM",
        ),
        ([{"state": "finished", "age": 9999}] * 2, "finished", ""),
    ],
)
def test_states(tmp_path, cli, ranks, state, reason):
    write(tmp_path, *ranks)
    result = json.loads(cli("status", tmp_path, "--json", status=int(state in ("stuck", "dead"))).stdout)
    assert result["state"] == state
    assert reason in result["reason"]
    assert f": {state}, 2 ranks" in cli("status", tmp_path, status=int(state in ("stuck", "dead"))).stdout


def test_table_and_time_left(tmp_path, cli):
    write(tmp_path, {"total_steps": 200, "seconds_per_step": 1.5, "place": "train.py:7\x1b[2J"}, {"step": 39})
    head, _, first, second = cli("status", tmp_path / "heartbeats" / "rank-1.json").stdout.splitlines()
    assert head.endswith("training, 2 ranks, step 40/200 (20%), 1.50 s/step, 4 min 0 s left")
    assert first.split()[:5] == ["0", "n1", "running", "40", "training"]
    assert first.endswith(r"train.py:7\x1b[2J")
    assert second.split()[3] == "39"


def test_large_job_shares_rows(tmp_path, cli):
    write(tmp_path, *[{"age": 100 * (rank == 70), "host": f"n{rank // 8}"} for rank in range(128)])
    rows = cli("status", tmp_path, status=1).stdout.splitlines()[3:]
    assert [row.split("  ")[0] for row in rows] == ["0-69, 71-127", "70"]


@pytest.mark.parametrize("job", ["new", ""])
def test_an_earlier_job_in_the_folder_is_ignored(tmp_path, job):
    write(tmp_path, *[{"state": "failed", "age": 60}] * 3)
    write(tmp_path, *[{"job": job, "started": time.time() - 5}] * 2, world_size=3)
    result = shardwright.status(tmp_path)
    assert (result.state, result.unseen) == ("training", (2,))


@pytest.mark.parametrize(
    "change",
    ["", "[", "[" * 100_000, {"rank": "0"}, {"time": float("nan")}, {"world_size": 10**12}, {"format_version": 2}],
    ids=range(7),
)
def test_bad_heartbeat_is_named(tmp_path, cli, change):
    write(tmp_path, {}, {})
    files = sorted((tmp_path / "heartbeats").iterdir())
    files[0].write_text(change if isinstance(change, str) else json.dumps(json.loads(files[0].read_text()) | change))
    assert "rank-0.json" in cli("status", tmp_path).stderr
    files[1].unlink()
    assert "rank-0.json" in cli("status", tmp_path, status=1).stderr


def test_no_heartbeats(tmp_path, cli):
    assert "log_dir" in cli("status", tmp_path, status=1).stderr
    assert "does not exist" in cli("status", tmp_path / "absent", status=1).stderr
    cli("status", tmp_path, "--watch", "--json", status=2)


def test_watch_follows_a_job_to_its_end(tmp_path, cli, monkeypatch):
    write(tmp_path, {})
    later = iter([{"stalled": True}, {"state": "finished"}])
    monkeypatch.setattr(time, "sleep", lambda seconds: write(tmp_path, next(later)))
    assert [
        line.split()[1] for line in cli("status", tmp_path, "--watch").stdout.splitlines()[::1] if "1 rank" in line
    ] == [
        "training,",
        "stuck,",
        "finished,",
    ]


@needs_torch
@pytest.mark.parametrize(
    ("chunks", "lines"),
    [
        (["one\r\ntw", "o\n\n"], ["one", "two"]),
        (["\x1b[31mred\x1b[0m \x07\n"], ["red"]),
        (["\r 1%", "\r 2%", "\r 3%", "\n"], [" 1%", " 3%"]),
        (["1%\r", "2%\r", "3%\r", "done\n"], ["1%", "done"]),
        (["\r 1%", "\r 2%", "\r   \r", "loss 3\n", "\r 2%"], [" 1%", "loss 3", " 2%"]),
        (["\router", *["\n", "\rinner 1", "\x1b[A"] * 9, "\n"], ["outer"]),
        (["\router", *["\n\rinner 1\x1b[A"] * 9, "\n"], ["outer"]),
        (["no end"], ["no end"]),
    ],
)
def test_bars_are_thinned_and_lines_kept(chunks, lines):
    cutter = import_module("shardwright.monitor.tee").Lines()
    found = [line for chunk in chunks for line in cutter.feed(chunk.encode(), 0)] + cutter.flush()
    assert [line.decode() for line in found] == lines


@needs_torch
@pytest.mark.parametrize(("nccl", "hosts"), [(True, 2), (True, 1), (False, 2)])
def test_nccl_settings_are_suggested_where_they_apply(nccl, hosts):
    report = import_module("shardwright.monitor.report")
    beats = [Heartbeat(rank, 1024, 0, 0, 5, host=f"n{rank % hosts}", place="train.py:9") for rank in range(1024)]
    signs = {beat.rank: report.RankState(beat, 1, 0, 7, False, "", "", "") for beat in beats}
    text = report.stall_report(report.RankStates(1024, signs, frozenset(), {}, nccl), 40, 21)
    assert "  ranks 0-1023: at train.py:9\n" in text
    assert ("NCCL_P2P_DISABLE" in text, "NCCL_IB_DISABLE" in text) == (nccl, nccl and hosts > 1)


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "environ", "gpus", "reason"),
    [
        ("--nproc-per-node=4", {}, 0, "--nproc-per-node=4"),
        ("--lr 3 --num_nodes 2", {}, 0, "--num_nodes=2"),
        ("", {"SLURM_JOB_NUM_NODES": "2"}, 0, "2 nodes"),
        ("", {"SLURM_GPUS": "a100:6"}, 0, "6 GPUs"),
        ("", {"SLURM_GPUS_ON_NODE": "4"}, 0, "4 GPUs"),
        ("", {"SLURM_NTASKS": "6"}, 0, "6 tasks"),
        ("", {}, 6, "shows 6 GPUs"),
        ("--num_gpus 2 --num_nodes=1 --nnodes", {"SLURM_NTASKS": "1", "SLURM_GPUS_ON_NODE": "2"}, 2, None),
    ],
)
def test_signs_that_more_ranks_were_meant(arguments, environ, gpus, reason):
    shortfalls = import_module("shardwright.monitor.startup").shortfalls
    found = list(shortfalls([(0, 1)], arguments.split(), environ, gpus))
    assert [reason in each for each in found] == [True] * bool(reason)
