"""Expert, pipeline and tensor-parallel jobs write more files, by other routes. All of them must be in the commit."""

import copy
import os

import pytest

from tests.live.releases import DEEPSPEED
from tests.live.saving import check_manifest, scratch

pytest.importorskip("deepspeed")

from tests.live.training.test_resume_parallel import experts, pipeline, tensors


@pytest.mark.parametrize("make", [experts, pipeline, tensors])
def test_a_background_save_has_stocks_files_and_stock_resumes_from_it(jobs, make):
    if make is tensors and DEEPSPEED < (0, 17):
        pytest.skip("this release cannot train with tensor parallelism on a CPU")

    def run():
        import deepspeed
        import torch

        import shardwright

        def start(seed):
            torch.manual_seed(seed)
            arguments, step = make()
            arguments["config"] = copy.deepcopy(arguments["config"])  # DeepSpeed 0.16 takes keys out of it
            return deepspeed.initialize(**arguments)[0], step

        engine, step = start(0)
        step(engine)
        engine.save_checkpoint("stock")
        shardwright.attach(engine, background=True)
        engine.save_checkpoint("ours")
        unbroken = [step(engine) for _ in range(2)]
        shardwright.wait()
        engine, step = start(1)
        engine.load_checkpoint("ours")
        assert [step(engine) for _ in range(2)] == unbroken

    jobs.run(run, 2)
    manifest = check_manifest(jobs.folder / "ours/global_step1")
    assert sorted(manifest["files"]) == sorted(os.listdir(jobs.folder / "stock/global_step1"))
    assert sorted(os.listdir(jobs.folder / "ours")) == sorted(os.listdir(jobs.folder / "stock"))
    assert scratch(jobs.folder) == []


def test_files_that_several_ranks_or_deepspeed_itself_write(jobs):
    """Node-local storage on a disk that is in fact shared, and swap files copied in as NVMe offload does."""

    def run():
        from pathlib import Path

        import shardwright
        from tests.live.recipe import Recipe
        from tests.live.runs import build

        run = build(Recipe(config={"checkpoint": {"use_node_local_storage": True}}))
        write = run.engine._save_zero_checkpoint

        def with_swap_files(folder, tag):
            write(folder, tag)
            swap = Path(folder, tag, "offloaded_tensors", f"rank{run.rank:02d}")
            swap.mkdir(parents=True)
            (swap / "0.tensor.swp").write_bytes(bytes([run.rank]) * 100)

        run.engine._save_zero_checkpoint = with_swap_files
        shardwright.attach(run.engine, background=True)
        run.engine.save_checkpoint("run", client_state={"rank": run.rank})

    jobs.run(run, 2, nodes=[".", "."])
    ranks = {name: entry["rank"] for name, entry in check_manifest(jobs.folder / "run/global_step0")["files"].items()}
    assert ranks["mp_rank_00_model_states.pt"] == 0
    assert [ranks[f"offloaded_tensors/rank0{rank}/0.tensor.swp"] for rank in (0, 1)] == [0, 1]
    assert scratch(jobs.folder) == []
