"""Logs, progress lines, heartbeats and the start-up line of real jobs."""

import ctypes
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from logging import getLogger
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import shardwright
from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.servers import need

STAMPED = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d{4} \[rank \d\] \S?.*")
SOURCES = ("transformers", "DeepSpeed", "Lightning", "print", "tqdm", "descriptor 2", "C stdio")


def speak(rank):
    from deepspeed.utils import logger
    from tqdm import tqdm
    from transformers.utils import logging

    logging.get_logger("transformers.trainer").warning(f"transformers says {rank}")
    logger.warning(f"DeepSpeed says {rank}")
    getLogger("lightning.pytorch.trainer").warning(f"Lightning says {rank}")
    for _ in tqdm(range(300), desc=f"tqdm says {rank}", mininterval=0, miniters=1):
        pass
    os.write(2, f"descriptor 2 says {rank}\n".encode())
    ctypes.CDLL(None).puts(f"C stdio says {rank}".encode())
    print(f"print says {rank}")


def text_of(folder, pattern):
    return "".join(file.read_text() for file in sorted(folder.glob(pattern)))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("killed", [False, True])
def test_each_node_logs_every_source(jobs, killed):
    def script():
        sys.stdout.reconfigure(write_through=False, line_buffering=False)  # as without `python -u`
        run = build(Recipe(steps=1))
        shardwright.attach(run.target, log_dir="logs", log_each_rank=True)
        run.train()
        speak(run.rank)
        eventually(Path(f"logs/heartbeats/rank-{run.rank}.json").exists)
        os.write(2, b"last words")
        dist.barrier()
        if killed:
            os.killpg(0, signal.SIGKILL)  # the rank's own process group, as torchrun does it

    outcomes = jobs.attempt(script, 3, nodes=["a", "b"], ranks_per_node=[2, 1])
    assert [outcome.status for outcome in outcomes] == [-signal.SIGKILL if killed else 0] * 3
    for node, ranks in (("a", (0, 1)), ("b", (2,))):
        logs = jobs.folder / node / "logs"
        if killed:
            eventually(lambda logs=logs, ranks=ranks: text_of(logs, "*.log").count("last words") == 2 * len(ranks))
        (file,) = logs.glob("node-*.log")
        lines = file.read_text().splitlines()
        assert all(map(STAMPED.fullmatch, lines))
        for rank in ranks:
            own = [line for line in lines if f"[rank {rank}]" in line]
            assert own == (logs / f"rank-{rank}.log").read_text().splitlines()
            for source in SOURCES:
                assert any(f"{source} says {rank}" in line for line in own), source
                assert killed or f"{source} says {rank}" in outcomes[rank].output
            bars = [line for line in own if "tqdm says" in line]
            assert len(bars) < 5
            assert "300/300" in bars[-1]
            assert any("last words" in line for line in own)
    assert shardwright.status(jobs.folder / "a" / "logs").state == ("dead" if killed else "finished")


def test_crash_in_native_code_and_traceback_are_logged(jobs):
    def script():
        run = build(Recipe(steps=1))
        shardwright.attach(run.target, log_dir="logs", hang_report=2)
        dist.barrier()
        if run.rank == 0:
            raise ValueError("the data ran out")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    jobs.attempt(script, 2)
    eventually(lambda: "[rank 1] Fatal Python error: Segmentation fault" in text_of(jobs.folder / "logs", "*.log"))
    assert re.search(r"\[rank 0\] .*ValueError: the data ran out", text_of(jobs.folder / "logs", "*.log"))
    assert shardwright.status(jobs.folder / "logs").ranks[0].error == "ValueError: the data ran out"


@pytest.mark.parametrize("fault", ["full disk", "a file in the way", "killed writer"])
def test_training_outlives_its_log(jobs, fault):
    logs = jobs.folder / "logs"
    if fault == "full disk":
        (logs / "heartbeats").mkdir(parents=True)
        for name in ("rank-0.log", "heartbeats/.rank-0.json"):
            (logs / name).symlink_to("/dev/full")
    elif fault == "a file in the way":
        logs.touch()

    def before(engine):
        shardwright.attach(engine, log_dir=logs, log_each_rank=True)
        if fault == "killed writer":  # the one that this rank has just started
            (writer,) = [
                p for p in psutil.process_iter(["cmdline"]) if str(logs / "rank-0.log") in (p.info["cmdline"] or ())
            ]
            writer.kill()
            eventually(lambda: Path("/proc/self/fd/2").is_file())
        print("x" * 200_000)

    (outcome,) = jobs.attempt(train, 1, Recipe(steps=2), before=before)
    assert len(outcome.value.losses) == 2
    assert "x" * 200_000 in outcome.stdout
    assert ("No space left on device" if fault == "full disk" else "WARNING") in outcome.stderr
    assert outcome.stderr.count("WARNING") <= 2


def test_terminal_stays_a_terminal_and_gets_no_progress_lines(jobs):
    def script():
        screen, terminal = os.openpty()
        run = build(Recipe(steps=4))
        os.dup2(terminal, 2)
        shardwright.attach(run.target, log_dir="logs", hang_report=0.5)
        run.on_step = lambda run: time.sleep(0.2)
        run.train()
        os.write(2, b"the end\n")
        shown = b""
        while b"the end" not in shown:
            shown += os.read(screen, 65536)
        return os.isatty(2), shown.decode()

    ((is_terminal, shown),) = jobs.run(script, 1)
    assert is_terminal
    assert "World size 1" in shown
    assert "steps/s" not in shown
    assert "the end" in text_of(jobs.folder / "logs", "*.log")


@pytest.mark.skipif(find_spec("wandb") is None, reason="wandb is not installed")
def test_wandb_still_captures_the_console(jobs):
    def script():
        import wandb

        session = wandb.init(mode="offline", settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
        shardwright.attach(build(Recipe()).target, log_dir="logs")
        print("seen by both")
        session.finish()

    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), jobs.folder)
    jobs.run(script, 1, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders})
    (record,) = jobs.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"seen by both" in record.read_bytes()
    assert "[rank 0] seen by both" in text_of(jobs.folder / "logs", "*.log")


def test_progress_arrives_live_through_pdsh(jobs):
    """Each rank writes into a pipe that `cat` copies unchanged to pdsh, which passes on whole lines only."""
    need("pdsh")

    def script():
        with open("console", "wb") as console:
            os.dup2(console.fileno(), 2)
        run = build(Recipe("trainer", steps=9999, schedule_steps=9999, options={"disable_tqdm": False}))
        shardwright.attach(run.target, log_dir="../logs", hang_report=0.5)
        run.train()

    for node in ("a", "b"):
        (jobs.folder / node).mkdir()
        os.mkfifo(jobs.folder / node / "console")
    relay = ["pdsh", "-R", "exec", "-u", "100", "-w", "a,b", "cat", "%h/console"]
    with subprocess.Popen(relay, cwd=jobs.folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as pdsh:
        job = jobs.start(script, 2, nodes=["a", "b"])
        steps = []
        pattern = r"a: \[shardwright\] step (\d+)/9999 \(\d+%\), [\d.]+ (steps/s|s/step), .* left"
        for line in pdsh.stdout:
            steps += [int(found[1]) for found in [re.match(pattern, line.decode())] if found]
            if len(set(steps)) == 2:
                break
        state = shardwright.status(jobs.folder / "logs")
        assert [job.status(0), job.status(1)] == [None, None]
        job.stop()
    assert len(set(steps)) == 2
    assert state.total_steps == 9999
    assert [rank.phase for rank in state.ranks] == ["training"] * 2


def test_progress_and_status_show_a_save(jobs, cli):
    def script():
        run = build(Recipe(steps=1, save_at=(1,)))
        shardwright.attach(run.target, log_dir="logs", hang_report=1)
        state_dict = run.model.state_dict

        def slow(*args, **kwargs):
            eventually(Path("go").exists)
            return state_dict(*args, **kwargs)

        run.model.state_dict = slow
        run.truth = lambda: None
        run.train()

    job = jobs.start(script, 1)
    job.wait_for_output(0, "step 1; saving (")
    job.wait_until(lambda: shardwright.status(jobs.folder / "logs").state == "saving")
    (jobs.folder / "go").touch()
    job.results()
    result = json.loads(cli("status", jobs.folder / "logs", "--json").stdout)
    assert (result["state"], result["step"]) == ("finished", 1)


@pytest.mark.parametrize(("out", "words"), [("run", "is NOT shared"), ("../run", "is shared by all nodes")])
def test_start_up_line(jobs, out, words):
    recipe = Recipe("trainer", steps=1, micro_batch=2, out=out)
    outcomes = jobs.attempt(train, 2, recipe, before=shardwright.attach, nodes=["a", "b"])
    expected = "World size 2 on 2 nodes, ZeRO stage 2, global batch 12 (2 per rank x 2 x 3 accumulated); output folder"
    assert f"{expected} {out} {words}" in outcomes[0].stderr
    assert "World size" not in outcomes[1].output
    assert "WARNING: " not in outcomes[0].stderr


def test_warnings_of_too_few_ranks_and_too_little_disk(jobs):
    def script():
        sys.argv = shlex.split("train.py --local_rank=0 --num_gpus 6")
        shutil.disk_usage = lambda path: shutil._ntuple_diskusage(10**9, 10**9 - 50_000, 50_000)
        train(Recipe("trainer", steps=1, keep=3, options={"save_steps": 2}), before=shardwright.attach)

    (outcome,) = jobs.attempt(script, 1)
    assert "WARNING: only 1 rank on 1 node started, but the script was given --num_gpus=6" in outcome.stderr
    assert "WARNING: the disk of run has 50.0 kB free, which cannot hold 4 more saves" in outcome.stderr


def test_warning_that_lightning_runs_fewer_ranks_than_it_was_given(jobs):
    def script():
        run = build(Recipe("lightning", steps=1))
        run.target.strategy.num_nodes = 2  # under SLURM it takes the number of tasks, and does not compare
        shardwright.attach(run.target)
        run.train()

    (outcome,) = jobs.attempt(script, 1)
    assert "only 1 rank on 1 node started, but the Trainer has devices=1 and num_nodes=2" in outcome.stderr
