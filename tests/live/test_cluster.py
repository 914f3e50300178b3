"""Nodes with their own disks: each has a working directory, and all use the same relative path."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests.live.mounts import private_mount, require_mounts
from tests.live.recipe import Recipe
from tests.live.resuming import (
    assert_continues,
    attached,
    copy,
    flip_a_bit,
    in_turn,
    shard,
    snapshot,
    stock,
    the_error,
)

AB = ["a", "b"]


@pytest.fixture
def cluster(jobs):
    """`cluster(framework, nodes, turns...)` is each rank's results, with one rank on each node."""

    def run(framework, nodes, *turns):
        if framework != "lightning":
            return jobs.run(in_turn, len(nodes), *turns, nodes=nodes)
        require_mounts(jobs.folder / "mounted")
        ranks = jobs.run(in_turn, len(nodes), private_mount(jobs.folder / "mounted"), *turns, nodes=nodes)
        return [turns[1:] for turns in ranks]

    return run


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("framework", ["engine", "trainer", "accelerate", "lightning"])
def test_nodes_come_back_in_order_swapped_behind_wiped_or_fewer(jobs, cluster, framework, stage):
    features = ("tied", "frozen", *("dropout",) * (framework in ("trainer", "accelerate")))
    recipe = Recipe(framework, stage, "bf16", features=features, micro_batch=6, steps=4, save_at=(2, 3))
    recipe = recipe.but(automatic_names=framework in ("accelerate", "lightning"))
    twice = recipe.but(out="twice", steps=3)
    turns = attached(twice.but(out="run")), attached(twice, replicas=2, background=stage == 2)
    unbroken = cluster(framework, AB, stock(recipe.but(out="all")), stock(twice.but(out="stock")), *turns)[0][0]
    a, b = jobs.folder / "a", jobs.folder / "b"
    assert not list(a.glob("run/**/*zero_pp_rank_1_*"))
    assert not list(b.glob("run/**/*zero_pp_rank_0_*"))

    copy(a / "run", a / "behind"), copy(b / "run", b / "behind")
    shutil.rmtree(b / recipe.but(out="behind").checkpoint(3))
    shutil.rmtree(b / "behind/last.ckpt", ignore_errors=True)
    if framework == "engine":
        (b / "behind/latest").write_text("global_step2")
    again = {out: attached(recipe.but(out=out, resume=True, save_at=())) for out in ("run", "stock", "behind", "twice")}
    for nodes in (AB, ["b", "a"]):
        ours, scattered, behind = cluster(framework, nodes, again["run"], again["stock"], again["behind"])[0]
        assert_continues(ours, unbroken, 3)
        assert_continues(scattered, unbroken, 3)
        assert_continues(behind, unbroken, 2)
        assert "Skipped" in behind.log

    survivor = "ab"[stage % 2]
    ranks = cluster(framework, ["new", survivor], again["twice"], again["run"])
    assert_continues(ranks[0][0], unbroken, 3)
    assert f"no node has the files that rank {1 - stage % 2} saved" in str(the_error(ranks, 1))

    alone = attached(twice.but(resume=True, stage=stage % 3 + 1, steps=4, save_at=()))
    assert cluster(framework, [survivor], alone)[0][0].start.differences(unbroken.saved[3]) == []


def counting(turn):
    """The turn's result, and the bytes that this rank read from others, by file."""

    def run():
        from shardwright.training.cluster.link import Link

        inner, counts = Link.read_into, {}

        def read_into(link, rank, name, offset, out, raw):
            counts[Path(name).name] = counts.get(Path(name).name, 0) + len(out)
            inner(link, rank, name, offset, out, raw)

        Link.read_into = read_into
        try:
            return turn(), counts
        finally:
            Link.read_into = inner

    return run


def test_in_the_unchanged_case_no_shard_crosses_and_newcomers_get_their_ranges(jobs):
    recipes = [Recipe("trainer", stage, out=f"stage{stage}", micro_batch=1, steps=2, save_at=(1,)) for stage in (2, 3)]
    saved = jobs.run(in_turn, 4, *map(attached, recipes), nodes=AB)[0]
    again = [counting(attached(recipe.but(resume=True))) for recipe in recipes]
    for flat, cut in jobs.run(in_turn, 4, *again, nodes=AB):
        assert flat[1].keys() <= {"mp_rank_00_model_states.pt"}  # which only the first node has
        assert cut[1] == {}
        assert_continues(flat[0], saved[0], 1)
    for turns in jobs.run(in_turn, 3, *again, nodes=["new", "b", "a"]):
        for (resumed, counts), before in zip(turns, saved, strict=True):
            assert resumed.start.differences(before.saved[1]) == []
            assert any("optim_states" in name for name in counts)


def test_ranks_that_each_pick_their_newest_folder_still_agree(jobs):
    """With stock DeepSpeed and its existence check patched, they would train on from different steps."""
    recipe = Recipe("accelerate", 1, steps=4, save_at=(2, 3))
    unbroken = jobs.run(in_turn, 2, attached(recipe), nodes=AB)[0][0]
    shutil.rmtree(jobs.folder / "b/run/step_3")
    named = attached(recipe.but(resume="run/step_3"))
    ranks = jobs.run(in_turn, 2, named, attached(recipe.but(resume=True, save_at=())), nodes=AB)
    assert "no node has the files that rank 1 saved" in str(the_error(ranks, 0))
    assert_continues(ranks[0][1], unbroken, 2)
    assert "ask for different saves (step_2, step_3)" in ranks[0][1].log


def test_a_bad_copy_gives_way_to_its_replica_and_two_bad_ones_are_one_error(jobs):
    recipe = Recipe(stage=3, steps=3, save_at=(2,), micro_batch=2)
    unbroken = jobs.run(in_turn, 3, attached(recipe, replicas=2), nodes=["a", "b", "c"])[0][0]
    holders = [[node for node in "abc" if list(jobs.folder.glob(f"{node}/run/g*/*rank_{r}_*optim*"))] for r in range(3)]
    assert holders == [["a", "b"], ["b", "c"], ["a", "c"]]
    again = attached(recipe.but(resume="run/global_step2", save_at=()))
    flip_a_bit(shard(jobs.folder / "b/run/global_step2", 1))
    resumed = jobs.run(in_turn, 3, again, nodes=["a", "b", "c"])[0][0]
    assert_continues(resumed, unbroken, 2)

    flip_a_bit(shard(jobs.folder / "c/run/global_step2", 1))
    before = snapshot(jobs.folder)
    assert the_error(jobs.run(in_turn, 3, again, nodes=["a", "b", "c"]), 0).code == "checksum-mismatch"
    assert snapshot(jobs.folder) == before


def test_a_node_lost_before_the_replicas_of_a_replacement_arrive_costs_only_that_save(jobs):
    recipe = Recipe("accelerate", steps=4, save_at=(2,))
    unbroken = jobs.run(in_turn, 2, attached(recipe, replicas=2), nodes=AB)[0][0]
    replace = attached(recipe.but(resume=True, steps=3, save_at=()), after=lambda run: run.save("run/step_2"))
    jobs.run(in_turn, 2, replace, nodes=AB)
    resumed = jobs.run(in_turn, 2, attached(recipe.but(resume="run/step_2")), nodes=["new", "b"])[0][0]
    assert_continues(resumed, unbroken, 2)
    assert "Skipped run/step_2 (step 3)" in resumed.log


def test_rotation_and_the_best_model_work_on_every_node_after_one_was_replaced(jobs):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "score", "greater_is_better": True}
    recipe = Recipe("trainer", 3, options=options, steps=2, save_at=(1, 2, 3, 4), keep=2)

    def score(trainer):
        trainer.eval_dataset = trainer.train_dataset
        trainer.evaluate = lambda **_: {"eval_score": -trainer.state.global_step}

    def with_eval_set(turn):
        def run():
            from transformers import Trainer

            from tests.live.runs.trainer import FrameworkRun

            FrameworkRun.trainer_class = staticmethod(lambda **given: Trainer(eval_dataset=[{}], **given))
            return turn()

        return run

    first = jobs.run(in_turn, 2, with_eval_set(attached(recipe, before=score, replicas=2)), nodes=AB)[0][0]
    again = with_eval_set(attached(recipe.but(resume=True, steps=4), before=score, replicas=2))
    for (resumed,) in jobs.run(in_turn, 2, again, nodes=["b", "new"]):
        assert sorted(resumed.losses) == [3, 4]
        assert resumed.end.differences(first.saved[1]) == []
    for node in ("b", "new"):
        assert sorted(path.name for path in jobs.folder.glob(f"{node}/run/check*")) == ["checkpoint-1", "checkpoint-4"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_that_dies_or_falls_silent_in_mid_transfer_is_one_error_in_bounded_time(jobs, fault):
    recipe = Recipe(stage=3, steps=2, save_at=(1,))
    jobs.run(in_turn, 3, attached(recipe), nodes=["a", "b", "c"])
    before = snapshot(jobs.folder)

    def resume():
        from shardwright.training.cluster.link import Link

        if dist.get_rank() == 2:
            Link._reply = lambda *_: os.kill(os.getpid(), fault)
        ran = attached(recipe.but(resume=True), timeout=5)()
        print("ended:", ran.error, flush=True)
        signal.pause()

    job = jobs.start(resume, 3, nodes=["b", "c", "a"])
    for rank in (0, 1):
        job.wait_for_output(rank, "ended:")
    errors = {job.output(rank).partition("ended:")[2].splitlines()[0] for rank in (0, 1)}
    assert len(errors) == 1
    assert "rank 2" in errors.pop()
    assert snapshot(jobs.folder) == before


def test_the_link_moves_many_windows_notices_changed_bytes_and_leaks_nothing(jobs):
    data = os.urandom(9_000_001)
    (jobs.folder / "file").write_bytes(data)

    def exchange():
        import torch

        from shardwright.errors import ShardwrightError
        from shardwright.storage.places import LocalPlace
        from shardwright.training import job
        from shardwright.training.cluster import link as links
        from shardwright.transfer.executor import read
        from shardwright.transfer.sources import Stored

        channel, used = job.current().channel(), []

        def fetch(name, **options):
            with links.linked(job.current(), channel, {name: LocalPlace(name)}) as link:
                source = Stored.whole(link.place(1 - dist.get_rank(), name, len(data), **options))
                try:
                    return channel.together(lambda: read(source) == data, "reading")
                except ShardwrightError as error:
                    return error.code

        for _ in range(4):
            assert fetch("file") is fetch("file", checksummed=True) is True
            used.append((threading.active_count(), psutil.Process().num_fds()))
        absent = fetch("absent", checksummed=True)
        whole = links._tensor
        links._tensor = lambda x: torch.zeros(len(x), dtype=torch.uint8) if len(x) == 2 << 20 else whole(x)
        return used[-1] <= used[1], absent, fetch("file")

    assert jobs.run(exchange, 2) == [(True, "file-missing", "link-lost")] * 2


SCRIPT = """
import json, sys
from pathlib import Path
from tests.live import cpu
cpu.shim_deepspeed(); cpu.shim_hugging_face(); cpu.join_group()
import torch.distributed as dist
import shardwright
from tests.live.recipe import Recipe
from tests.live.runs import train

recipe = Recipe("accelerate", 1, "bf16", features=("tied", "dropout"), steps=4, automatic_names=True)
losses = {}
for out in sys.argv[2:]:
    saving = sys.argv[1] == "save"
    run = recipe.but(out=out, save_at=(2, 3) if saving else (), resume=not saving)
    losses[out] = train(run, before=lambda x: shardwright.attach(x, replicas=1 + (out == "wiped"))).losses
Path("losses.json").write_text(json.dumps(losses))
"""


def test_accelerate_at_zero_1_in_bf16_under_one_torchrun_for_each_node(jobs):
    (jobs.folder / "train.py").write_text(SCRIPT)
    a, b = jobs.folder / "a", jobs.folder / "b"
    jobs.torchrun([jobs.folder / "train.py", "save", "ordered", "wiped"], 2, nodes=AB).results()
    unbroken = json.loads((a / "losses.json").read_text())["ordered"]
    for node, other in ((a, b), (b, a)):
        copy(node / "ordered", other / "swapped")
        copy(node / "ordered", node / "behind")
    shutil.rmtree(b / "behind/checkpoints/checkpoint_3")
    shutil.rmtree(a / "wiped")
    jobs.torchrun([jobs.folder / "train.py", "resume", "ordered", "swapped", "behind", "wiped"], 2, nodes=AB).results()
    last, both = {"4": unbroken["4"]}, {"3": unbroken["3"], "4": unbroken["4"]}
    resumed = json.loads((a / "losses.json").read_text())
    assert resumed == {"ordered": last, "swapped": last, "behind": both, "wiped": last}
