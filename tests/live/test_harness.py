"""The harness itself: other tests are only as good as what it reports."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from tests.live import devices
from tests.live.job import JobFailed
from tests.live.rank import Launch, as_main

SCRIPT = """
import os, sys
from tests.live import devices
devices.start(frameworks=False)
import torch, torch.distributed as dist
total = torch.tensor(dist.get_rank() + 1, device=devices.own())
dist.all_reduce(total)
print("sum", int(total), sys.argv[1], os.path.basename(os.getcwd()))
dist.destroy_process_group()
"""


def rank():
    return int(os.environ["RANK"])


def test_ranks_know_their_place_on_uneven_nodes(jobs):
    def place(name):
        variables = [os.environ[key] for key in ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", name)]
        return [Path.cwd().name, *variables, "shardwright" in sys.modules]

    places = jobs.run(place, 3, name="EXTRA", nodes=["a", "b"], ranks_per_node=[2, 1], env={"EXTRA": 7})
    assert places == [
        ["a", "0", "0", "2", "7", False],
        ["a", "0", "1", "2", "7", False],
        ["b", "1", "0", "1", "7", False],
    ]


def test_a_failure_shows_the_traceback_and_where_the_others_stood(jobs):
    def fail_or_dawdle():
        if rank() == 1:
            raise KeyError("no such tensor")
        time.sleep(600)

    with pytest.raises(JobFailed, match=r"(?s)rank 0: still running.*fail_or_dawdle.*rank 1: .*no such tensor"):
        jobs.run(fail_or_dawdle, 2)


def test_a_hang_times_out(jobs):
    with pytest.raises(JobFailed, match="timed out"):
        jobs.run(time.sleep, 1, 600, timeout=0.3)


def test_a_rank_exits_as_python_does(jobs):
    def leave():
        atexit.register(os.write, 1, b"atexit\n")
        threading.Timer(0.1, print, ["thread"]).start()
        sys.exit(3)

    (outcome,) = jobs.attempt(leave, 1, join_group=False)
    assert (outcome.status, outcome.stdout, outcome.stopped) == (3, "thread\natexit\n", False)


def test_a_signal_reaches_one_rank_and_nothing_is_left_behind(jobs):
    def linger():
        print("child", subprocess.Popen(["sleep", "600"]).pid, "ready")
        time.sleep(600)

    job = jobs.start(linger, 2, join_group=False)
    job.wait_until(lambda: all("ready" in job.output(index) for index in (0, 1)))
    children = [psutil.Process(int(job.output(index).split()[1])) for index in (0, 1)]
    job.signal(1, signal.SIGTERM)
    job.wait_until(lambda: job.status(1) is not None)
    assert [(outcome.status, outcome.stopped) for outcome in job.stop()] == [(-9, True), (-15, False)]
    _, alive = psutil.wait_procs(children, timeout=1)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.wide
def test_a_rank_can_be_a_new_interpreter(jobs):
    """As where importing DeepSpeed starts CUDA."""

    def restarted():
        from tests.live.server import start_afresh

        call = cloudpickle.dumps((lambda: "marked" in sys.modules, (), {}))
        sys.modules["marked"] = sys
        start_afresh(Launch(call, Path(os.readlink("/proc/self/fd/1")).parent, Path.cwd(), {}, sys.path, True, 60))

    assert jobs.run(restarted, 1, join_group=False) == [False]


def test_asking_for_a_gpu_that_is_not_there_is_an_error():
    variables = os.environ | {devices.SWITCH: "cuda", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "pytest", __file__], env=variables, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "finds no GPU" in done.stderr


@pytest.mark.slow
def test_a_script_runs_forked_and_under_torchrun(jobs):
    script = jobs.folder / "train.py"
    script.write_text(SCRIPT)
    forked = jobs.attempt(as_main, 2, script, "word", nodes=["a", "b"], join_group=False)
    launched = jobs.torchrun([script, "word"], 2, nodes=["a", "b"]).wait()
    for outcome, node in zip([*forked, *launched], "abab", strict=True):
        assert outcome.status == 0, outcome.describe()
        assert f"sum 3 word {node}" in outcome.stdout
