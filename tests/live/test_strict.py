"""A sample of jobs under the guards of `tests.live.strict`, and a fault in our code that each guard catches."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live import strict
from tests.live.recipe import Recipe
from tests.live.runs import build

pytestmark = pytest.mark.on_cpu


def round_trip(stage, background, plant=None):
    """Returns what differs after a resume at the other stage, our collective calls, and the copies from the device."""
    recipe = Recipe(stage=stage, dtype="bf16", features=("tied", "frozen"))
    run, resumed = build(recipe), build(recipe.but(stage=5 - stage, seed=1))
    calls = strict.like_nccl(run.engine)
    strict.late_copies()
    if plant:
        plant()
    attachment = shardwright.attach(run.engine, background=background, replicas=2)
    run.train_step()
    saved = run.truth()
    run.save()
    run.train_step()
    attachment.wait()
    shardwright.save_model(run.engine, "model", dtype="fp32")
    shardwright.attach(resumed.engine)
    resumed.load("run")
    return resumed.truth().differences(saved), calls, strict.DeviceTensor.copies


@pytest.mark.parametrize(("stage", "background"), [(2, True), (3, True), (2, False)])
def test_a_job_on_two_nodes_does_nothing_that_a_gpu_would_refuse(jobs, stage, background):
    for differences, calls, copies in jobs.run(round_trip, 2, stage, background, nodes=["a", "b"]):
        assert differences == []
        assert copies > 0
        assert "all_reduce" in calls or stage == 3


def gathering_with(right, wrong):
    """Edits the source of the function that puts a parameter together from its shards."""
    from shardwright.backends.deepspeed import tensors

    source = inspect.getsource(tensors._spread)
    assert right in source
    exec(source.replace(right, wrong), vars(tensors))


def a_barrier_in_the_background():
    from shardwright.training.saving.committing import StagedSave

    commit = StagedSave.commit
    StagedSave.commit = lambda *args, **kwargs: dist.barrier() or commit(*args, **kwargs)


def no_wait_for_the_stream():
    from shardwright.training.saving.buffers import Buffers

    Buffers._side_stream = lambda self, device: torch.cuda.stream(torch.cuda.Stream(device))


@pytest.mark.parametrize(
    ("plant", "sign"),
    [
        (partial(gathering_with, "device=device", "device='cpu'"), "all_reduce was given a tensor in host memory"),
        (partial(gathering_with, "torch.uint8", "torch.int16"), "all_reduce was given a torch.int16 tensor"),
        (partial(gathering_with, "uint8)", "uint8)[::2]"), "tensor with strides (2,)"),
        (partial(gathering_with, "if count:", "if not dist.monitored_barrier():"), "NCCL has no monitored_barrier"),
        (a_barrier_in_the_background, "barrier was called from the thread shardwright"),
    ],
    ids=["host memory", "type", "strides", "monitored_barrier", "second thread"],
)
def test_the_group_catches_a_planted_fault(jobs, plant, sign):
    outcomes = jobs.attempt(round_trip, 2, 2, True, plant, nodes=["a", "b"])
    assert all(outcome.status != 0 and sign in outcome.stderr for outcome in outcomes), outcomes[0].stderr


def test_a_missing_wait_gives_wrong_bytes(jobs):
    """Both in what is copied during the call, and in what is copied after it."""
    ((differences, _, _),) = jobs.run(round_trip, 1, 2, True, no_wait_for_the_stream)
    assert {"buffers/positions", "masters/embed.weight"} <= set(differences)
