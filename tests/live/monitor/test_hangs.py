"""Jobs that hang, each in a way that users report. The report must name the rank and the user's own line."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path
from types import CodeType

import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live.recipe import Recipe
from tests.live.runs import build

GATHER = {"stage3_gather_16bit_weights_on_model_save": True}


def line(marker):
    """Where the one line of this file that ends in ``# marker`` stands."""
    (number,) = [n for n, text in enumerate(Path(__file__).read_text().splitlines(), 1) if text.endswith(f"# {marker}")]
    return f"test_hangs.py:{number} "


def in_this_file(script):
    """Run a function that has travelled by cloudpickle, which forgets the name of its file."""

    def renamed(code):
        parts = tuple(renamed(part) if isinstance(part, CodeType) else part for part in code.co_consts)
        return code.replace(co_filename=__file__, co_consts=parts)

    script.__code__ = renamed(script.__code__)
    script()


def rank_line(text, ranks):
    return next(each for each in text.splitlines() if f"  {ranks}: " in each)


def trained(recipe, **options):
    run = build(recipe)
    shardwright.attach(run.target, **{"hang_report": 2} | options)
    run.train()
    return run


def output(job):
    return "".join(job.output(rank) for rank in range(len(job.pids)))


def report_with(job, text):
    job.wait_until(lambda: text in output(job) and "Fix: " in output(job).partition(text)[2])
    return output(job).partition(text)[2]


def test_save_on_rank_0_only_is_reported_early_and_fails_every_rank_late(jobs):
    def script():
        run = trained(Recipe(steps=1), hang_report=1)
        shardwright.attach(run.target, timeout=4)
        if run.rank == 0:
            run.engine.save_checkpoint("run")  # lone save
        dist.barrier()  # others' barrier
        print("the barriers paired up")

    outcomes = jobs.attempt(in_this_file, 3, script)
    assert [(outcome.status, outcome.stopped) for outcome in outcomes] == [(1, False)] * 3
    assert sum("only slow" in outcome.stderr for outcome in outcomes) == 1  # the early report
    assert "ShardwrightError" in outcomes[0].error
    for text in (outcomes[0].error, outcomes[1].stderr, outcomes[2].stderr):
        assert f"rank 0: ARRIVED at {line('lone save')}" in text
        assert line("others' barrier") in rank_line(text, "ranks 1-2")
        assert "MISSING" in rank_line(text, "ranks 1-2")
        assert "Fix: save_checkpoint is collective" in text
    assert not any("paired up" in outcome.stdout for outcome in outcomes)
    assert not (jobs.folder / "run").exists()


@pytest.mark.parametrize("call", ["get_state_dict", "save_state"])
def test_accelerate_call_on_the_main_process_only(jobs, call):
    def script():
        run = trained(Recipe("accelerate", stage=3, steps=1, zero=GATHER, automatic_names=True), hang_report=1)
        if run.target.is_main_process and call == "get_state_dict":
            run.target.get_state_dict(run.engine)  # lone get_state_dict
        elif run.target.is_main_process:
            run.target.save_state()  # lone save_state
        run.target.wait_for_everyone()  # waits for everyone

    report = report_with(jobs.start(in_this_file, 2, script), "Not all ranks have reached")
    assert call in report.splitlines()[0]
    assert f"rank 0: ARRIVED at {line(f'lone {call}')}" in report
    assert line("waits for everyone") in rank_line(report, "rank 1")


def test_trainer_save_override_that_gathers_on_one_rank(jobs):
    def script():
        from transformers import Trainer

        from tests.live.runs.trainer import FrameworkRun

        class Mine(Trainer):
            def _save(self, output_dir=None, state_dict=None):
                if self.args.should_save:
                    state_dict = self.accelerator.get_state_dict(self.deepspeed)  # gather in _save
                super()._save(output_dir, state_dict)

        FrameworkRun.trainer_class = Mine
        trained(Recipe("trainer", stage=3, model="gpt2", steps=1, save_at=(1,), zero=GATHER), hang_report=1)

    report = report_with(jobs.start(in_this_file, 2, script), "Not all ranks have reached")
    assert line("gather in _save") in rank_line(report, "rank 0")
    assert "trainer.py" in rank_line(report, "rank 1")  # tests/live/runs/trainer.py, which is the user's script here
    assert "self.target.train(" in rank_line(report, "rank 1")
    assert "should_save" in report


def test_trainer_callback_that_asks_for_a_checkpoint_on_one_rank(jobs):
    def script():
        run = build(Recipe("trainer", steps=2))
        run.save_is_due = lambda: run.rank == 1  # as a callback does that goes by its own clock
        shardwright.attach(run.target, hang_report=0.5)
        run.train()

    report = report_with(jobs.start(in_this_file, 2, script), "Not all ranks have reached Trainer._save_checkpoint")
    assert "rank 1: ARRIVED" in report
    assert "rank 0: MISSING" in report


def test_lightning_save_on_one_rank(jobs):
    def script():
        run = trained(Recipe("lightning", steps=1), hang_report=1)
        if run.rank == 1:
            run.target.save_checkpoint("last.ckpt")  # lone Lightning save
        dist.barrier()

    report = report_with(jobs.start(in_this_file, 2, script), "Not all ranks have reached")
    assert f"rank 1: ARRIVED at {line('lone Lightning save')}" in report
    assert "rank 0: MISSING" in report


@pytest.mark.parametrize("saver", [0, 1])
def test_save_fails_at_once_when_the_other_rank_has_exited(jobs, saver):
    def script():
        run = trained(Recipe(steps=1), hang_report=5)
        if run.rank == saver:
            run.engine.save_checkpoint("run")  # last save

    outcomes = jobs.attempt(in_this_file, 2, script)
    assert outcomes[1 - saver].status == 0
    assert f"rank {saver}: ARRIVED at {line('last save')}" in outcomes[saver].error
    assert f"rank {1 - saver}: MISSING, has e" in outcomes[saver].error


def test_slow_rank_finishes_its_save(jobs):
    def script():
        run = trained(Recipe(steps=1), hang_report=1)
        while run.rank == 1 and not Path("go").exists():
            time.sleep(0.05)  # slow
        run.engine.save_checkpoint("run")

    job = jobs.start(in_this_file, 2, script)
    assert "MISSING" in rank_line(report_with(job, "Not all ranks have reached"), "rank 1")
    (jobs.folder / "go").touch()
    job.results()
    assert shardwright.open_checkpoint(jobs.folder / "run").step == 1


def test_stalled_steps_are_grouped_by_stack(jobs, cli):
    def script():
        run = trained(Recipe(steps=1), hang_report=2, log_dir="logs")  # a rank must be still to have counters
        if run.rank == 1:
            time.sleep(100)  # the odd one
        dist.barrier()  # the rest

    job = jobs.start(in_this_file, 3, script)
    job.wait_until(lambda: "ranks 0, 2: at" in output(job) and "has not been stopped" in output(job))
    report = output(job).rpartition("No step for")[2]
    assert line("the odd one") in rank_line(report, "rank 1")
    assert "look here" in rank_line(report, "rank 1")
    assert line("the rest") in rank_line(report, "ranks 0, 2")
    assert "look here" not in rank_line(report, "ranks 0, 2")
    if hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
        # gloo may be late to count a collective as finished, and then ranks 0 and 2 get a line each
        assert re.search(r"Flight recorder, (rank 0|ranks 0, 2): group 0: entered", report), report
    job.wait_until(lambda: shardwright.status(jobs.folder / "logs").report)
    assert line("the odd one") in cli("status", jobs.folder / "logs", status=1).stdout


def test_rank_stuck_in_native_code_with_the_gil(jobs):
    def script():
        run = trained(Recipe(steps=1), hang_report=1)
        if run.rank == 1:
            time.sleep(0.3)
            ctypes.PyDLL(None).sleep(100)  # keeps the GIL
        dist.barrier()

    report = report_with(jobs.start(in_this_file, 2, script), "No step for")
    assert f"rank 1: stuck in native code at {line('keeps the GIL')}" in report


@pytest.mark.parametrize(("victim", "elsewhere"), [(0, False), (1, False), (2, True)])
def test_killed_rank_is_named(jobs, victim, elsewhere):
    def script():
        if elsewhere:  # as on a cluster, no rank can look at another's process
            import socket

            socket.gethostname = lambda: f"host{os.environ['RANK']}"
        run = trained(Recipe(steps=1), hang_report=2, log_dir="logs")
        time.sleep(0.6)
        if run.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        run.train_step()

    text = "".join(outcome.stderr for outcome in jobs.attempt(in_this_file, 3, script))
    report = text.partition("The job has lost a rank:")[2]
    assert f"rank {victim}: {'no answer (on host2)' if elsewhere else 'DEAD'}" in report
    assert shardwright.status(jobs.folder / "logs").state == "dead"


def test_frozen_store_host_is_named(jobs):
    def script():
        run = trained(Recipe(steps=1), hang_report=1)
        if run.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()

    jobs.start(in_this_file, 2, script).wait_for_output(1, "rank 0, or the launcher on its node, is frozen")


def test_work_after_the_other_ranks_have_finished_is_no_hang(jobs):
    def script():
        run = trained(Recipe(steps=1), hang_report=0.5)
        time.sleep(2.5 * (run.rank == 0))

    outcomes = jobs.attempt(in_this_file, 2, script)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert "has exited" not in outcomes[0].stderr


def test_healthy_job_ends_quietly_whoever_leaves_first(jobs):
    def script():
        run = trained(Recipe(steps=2, save_at=(1, 2)), hang_report=5)
        run.engine.global_steps = -1  # scripts do set it
        if (child := os.fork()) == 0:
            raise SystemExit  # a forked child's exit is not the rank's
        os.waitpid(child, 0)
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(1.5 * run.rank)

    outcomes = jobs.attempt(in_this_file, 2, script)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert "shardwright" not in outcomes[1].stderr
    assert "c10d]" not in outcomes[1].stderr  # torch's warning of a lost store
    assert "Fix: " not in outcomes[0].stderr
