"""Jobs that use DeepSpeed's compiled operators: its CPU Adam, and NVMe offload. `make test-compiled` runs them."""

import json
import os

import pytest

from tests.live.rank import as_main
from tests.live.recipe import Recipe
from tests.live.runs import build

pytestmark = pytest.mark.skipif(not os.environ.get("SHARDWRIGHT_TEST_COMPILED"), reason="takes minutes to compile")
LONG = 1800  # the first job compiles


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_the_selftest_with_offload(jobs, device):
    offload = {"device": device} | ({"nvme_path": str(jobs.folder / "swap")} if device == "nvme" else {})
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3, "offload_optimizer": offload}}
    (jobs.folder / "ds.json").write_text(json.dumps(config))
    outcomes = jobs.attempt(as_main, 2, "-m", "shardwright.selftest", "trial", "--config", "ds.json", timeout=LONG)
    assert "All checks passed" in outcomes[0].stdout, outcomes[0].stdout + outcomes[0].stderr


def with_nvme(resume, background):
    """The matrices are swapped out, and the group of the biases is too small for that."""
    from deepspeed.runtime.swap_tensor import optimizer_utils

    import shardwright

    optimizer_utils.MIN_AIO_BYTES = 2048
    zero = {"offload_optimizer": {"device": "nvme", "nvme_path": os.path.abspath(f"swap-{resume}")}}
    config = {"aio": {"block_size": 2048}, "zero_force_ds_cpu_optimizer": False}
    run = build(Recipe(stage=3, dtype="bf16", zero=zero, config=config, resume=resume))
    shardwright.attach(run.engine, background=background)
    if resume:
        run.load("run")
    while run.step < 6:
        run.train_step()
        if run.step == 2 and not resume:
            run.save()
    return run.losses


@pytest.mark.parametrize("background", [False, True])
def test_an_nvme_job_continues_bit_for_bit(jobs, background):
    unbroken = jobs.run(with_nvme, 2, None, background, timeout=LONG)[0]
    assert len(list((jobs.folder / "run").rglob("*.swp"))) == 6
    assert jobs.run(with_nvme, 2, True, background)[0] == {step: loss for step, loss in unbroken.items() if step > 2}
