"""Nodes with their own disks: each has a working directory, and all use the same relative path."""

import json
import os
import re
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests.live.mounts import require_mounts
from tests.live.rank import as_main
from tests.live.recipe import Recipe
from tests.live.resuming import (
    assert_continues,
    attached,
    copy,
    flip_a_bit,
    in_turn,
    on,
    on_rank_0,
    shard,
    snapshot,
    stock,
    the_error,
)

AB = ["a", "b"]


CASES = [*((name, stage) for name in ("engine", "trainer", "lightning") for stage in (1, 2, 3)), ("accelerate", 3)]


@pytest.mark.parametrize(("framework", "stage"), CASES)  # Accelerate at stage 1 is under torchrun, below
@pytest.mark.sample(3)
def test_nodes_come_back_in_order_swapped_behind_wiped_or_fewer(jobs, framework, stage):
    features = ("tied", "frozen", *("dropout",) * (framework in ("trainer", "accelerate")))
    recipe = Recipe(framework, stage, "bf16", features=features, micro_batch=6, steps=4, save_at=(2, 3))
    recipe = recipe.but(automatic_names=framework in ("accelerate", "lightning"))
    a, b, mounted = jobs.folder / "a", jobs.folder / "b", jobs.folder / "mounted" if framework == "lightning" else None
    edit = (framework, stage) == ("trainer", 1)
    if mounted:
        require_mounts(mounted)

    def fall_behind():
        assert not list(a.glob("run/**/*zero_pp_rank_1_*"))
        assert not list(b.glob("run/**/*zero_pp_rank_0_*"))
        copy(a / "run", a / "behind"), copy(b / "run", b / "behind")
        shutil.rmtree(b / recipe.but(out="behind").checkpoint(3))
        shutil.rmtree(b / "behind/last.ckpt", ignore_errors=True)
        if edit:
            (a / "run/checkpoint-3/trainer_state.json").write_text('{"global_step": 1}')

    def again(nodes, out, **changes):
        def save_nothing(target):
            if framework == "lightning":
                target.checkpoint_callback.on_train_end = lambda *_: None

        return on(
            nodes, attached(recipe.but(out=out, resume=True, save_at=(), **changes), before=save_nothing), mounted
        )

    survivor = "ab"[stage % 2]
    saves = [(attached if stage != 2 else stock)(recipe)]
    saves += [attached(recipe.but(out="twice", steps=3), replicas=2, background=stage == 2)]
    turns = [again(AB, "run"), again(AB[::-1], "run"), again(["new", survivor], "twice"), again(AB, "behind")]
    turns = [*(on(AB, turn, mounted) for turn in saves), on_rank_0(fall_behind), *turns]
    unbroken, _, _, *whole, behind = jobs.run(in_turn, 2, *turns, nodes=AB)[0]
    for resumed in whole:
        assert_continues(resumed, unbroken, 3)
    assert_continues(behind, unbroken, 2)
    assert "Skipped" in behind.log
    assert ("Using another copy, which is as it was saved" in whole[0].log) == edit
    if stage == 3:
        (alone,) = jobs.run(in_turn, 1, again([survivor], "twice", stage=1), nodes=[survivor])[0]
        assert alone.start.differences(unbroken.saved[3]) == []


def counting(turn):
    """The turn's result, and the bytes that this rank read from others, by file."""

    def run():
        from shardwright.cluster.link import Link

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


@pytest.mark.slow
def test_in_the_unchanged_case_no_shard_crosses_and_newcomers_get_their_ranges(jobs):
    recipes = [Recipe(stage=stage, out=f"stage{stage}", steps=1, save_at=(1,)) for stage in (2, 3)]
    again = [counting(attached(recipe.but(resume=True))) for recipe in recipes]
    ranks = jobs.run(in_turn, 4, *map(attached, recipes), *again, nodes=AB)
    for *saved, flat, cut in ranks:
        assert flat[1].keys() <= {"mp_rank_00_model_states.pt"}  # which only the first node has
        assert cut[1] == {}
        assert flat[0].start.differences(saved[0].end) == cut[0].start.differences(saved[1].end) == []
    for turns in jobs.run(in_turn, 3, *again, nodes=["new", "b", "a"]):
        for (resumed, counts), before in zip(turns, ranks[0], strict=False):
            assert resumed.start.differences(before.end) == []
            assert any("optim_states" in name for name in counts)


def test_ranks_that_each_pick_their_newest_folder_still_agree(jobs):
    """With stock DeepSpeed and its existence check patched, they would train on from different steps."""
    recipe = Recipe("accelerate", 1, steps=4, save_at=(2, 3))
    turns = [attached(recipe), on_rank_0(shutil.rmtree, jobs.folder / "b/run/step_3")]
    turns += [attached(recipe.but(resume="run/step_3")), attached(recipe.but(resume=True, save_at=()))]
    ranks = jobs.run(in_turn, 2, *turns, nodes=AB)
    assert "no node has the files that rank 1 saved" in str(the_error(ranks, 2))
    assert_continues(ranks[0][3], ranks[0][0], 2)
    assert "ask for different saves (step_2, step_3)" in ranks[0][3].log


def test_two_stock_saves_under_one_name_on_nodes_that_changed_places_are_refused(jobs):
    """Each node then has both ranks' shards, and in the old order each rank would find the older one."""
    recipe = Recipe(stage=3, steps=1, save_at=(1,))
    turns = stock(recipe), on(AB[::-1], stock(recipe.but(seed=2))), on(AB, attached(recipe.but(resume=True)))
    assert "two saves are mixed" in str(the_error(jobs.run(in_turn, 2, *turns, nodes=AB), 2))


def test_a_bad_copy_gives_way_to_its_replica_and_two_bad_ones_are_one_error(jobs):
    recipe = Recipe(stage=3, steps=3, save_at=(2,), micro_batch=2)
    again = attached(recipe.but(resume="run/global_step2", save_at=()))

    def damage(node):
        flip_a_bit(shard(Path("..", node, "run/global_step2"), 1))
        return snapshot(Path.cwd().parent)

    turns = attached(recipe, replicas=2), on_rank_0(damage, "b"), again, on_rank_0(damage, "c"), again
    ranks = jobs.run(in_turn, 3, *turns, nodes=["a", "b", "c"])
    unbroken, _, resumed, damaged, _ = ranks[0]
    holders = [[node for node in "abc" if list(jobs.folder.glob(f"{node}/run/g*/*rank_{r}_*optim*"))] for r in range(3)]
    assert holders == [["a", "b"], ["b", "c"], ["a", "c"]]
    assert_continues(resumed, unbroken, 2)
    assert "Using another copy" in resumed.log
    assert the_error(ranks, 4).code == "checksum-mismatch"
    assert snapshot(jobs.folder) == damaged


def test_copies_are_no_more_readable_than_a_private_run_folder(jobs):
    (jobs.folder / "a/run").mkdir(parents=True, mode=0o700)
    jobs.run(in_turn, 2, attached(Recipe(stage=3, steps=1, save_at=(1,)), replicas=2, mirror="../mirror"), nodes=AB)
    copies = [*jobs.folder.glob("b/run/g*/*rank_0_*"), *jobs.folder.glob("mirror/g*/*rank_0_*")]
    copies.append(jobs.folder / "mirror/global_step1/shardwright.json")
    assert [copy.stat().st_mode & 0o777 for copy in copies] == [0o600] * 5
    assert (jobs.folder / "a/run/.shardwright-kept").stat().st_mode & 0o777 == 0o700


def test_a_node_lost_before_the_replicas_of_a_replacement_arrive_costs_only_that_save(jobs):
    recipe = Recipe("accelerate", steps=4, save_at=(2,))
    replace = attached(recipe.but(resume=True, steps=3, save_at=()), after=lambda run: run.save("run/step_2"))
    turns = attached(recipe, replicas=2), replace, on(["new", "b"], attached(recipe.but(resume="run/step_2")))
    unbroken, _, resumed = jobs.run(in_turn, 2, *turns, nodes=AB)[0]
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

    start = with_eval_set(attached(recipe, before=score, replicas=2))
    again = with_eval_set(attached(recipe.but(resume=True, steps=4), before=score, replicas=2))
    for first, resumed in jobs.run(in_turn, 2, start, on(["b", "new"], again), nodes=AB):
        assert sorted(resumed.losses) == [3, 4]
        assert resumed.end.differences(first.saved[1]) == []
    for node in ("b", "new"):
        assert sorted(path.name for path in jobs.folder.glob(f"{node}/run/check*")) == ["checkpoint-1", "checkpoint-4"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.sample(1)
def test_a_node_that_dies_or_falls_silent_in_mid_transfer_is_one_error_in_bounded_time(jobs, fault):
    recipe = Recipe(stage=3, steps=1, save_at=(1,))

    def resume():
        from shardwright.cluster import link

        def fail(*_):
            os.kill(os.getpid(), fault)

        attached(recipe)()
        before = dist.barrier() or snapshot(jobs_folder)
        link._FAREWELL /= 50
        if dist.get_rank() == 2:
            link.Link._reply = fail
        else:  # whoever reads from it starts to wait last, and must not be blamed with it
            read = link.Link._read
            link.Link._read = lambda self, rank, *rest: time.sleep(0.5 * (rank == 2)) or read(self, rank, *rest)
        ran = on(["b", "c", "a"], attached(recipe.but(resume=True), timeout=4))()
        print("ended:", snapshot(jobs_folder) == before, ran.error, flush=True)
        signal.pause()

    jobs_folder = jobs.folder
    job = jobs.start(resume, 3, nodes=["a", "b", "c"])
    for rank in (0, 1):
        job.wait_for_output(rank, "ended:")
    errors = {job.output(rank).partition("ended:")[2].splitlines()[0] for rank in (0, 1)}
    assert len(errors) == 1
    assert re.match(" True .*rank 2", errors.pop())


def test_the_link_moves_many_windows_notices_changed_bytes_and_leaks_nothing(jobs):
    data = os.urandom(9_000_001)
    (jobs.folder / "file").write_bytes(data)

    def exchange():
        import torch

        from shardwright.cluster import link as links
        from shardwright.distributed import job
        from shardwright.errors import ShardwrightError
        from shardwright.storage.paths import LocalPath
        from shardwright.transfer.executor import read
        from shardwright.transfer.sources import Stored

        # No interface is named, as in a job that has only ever used NCCL, and few files may be open.
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        limits = 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        channel, used = job.current().channel(), []

        def fetch(name, **options):
            with links.linked(job.current(), channel, {name: LocalPath(name)}) as link:
                source = Stored.whole(link.place(1 - dist.get_rank(), name, len(data), **options))
                try:
                    return channel.together(lambda: read(source) == data, "reading")
                except ShardwrightError as error:
                    return error.code

        for _ in range(4):
            assert fetch("file") is fetch("file", checksummed=True) is True
            assert not [thread for thread in threading.enumerate() if thread.name == "shardwright-link"]
            dist.barrier()
            used.append((psutil.Process().num_fds(), job.current().store("any").num_keys()))
            dist.barrier()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > limits[0]
        absent = fetch("absent", checksummed=True)
        whole = links._tensor
        links._tensor = lambda x: torch.zeros(len(x), dtype=torch.uint8) if len(x) == 2 << 20 else whole(x)
        return [min(counts[2:]) <= counts[1] for counts in zip(*used, strict=True)], absent, fetch("file")

    assert jobs.run(exchange, 2) == [([True, True], "file-missing", "link-lost")] * 2


def test_a_first_node_whose_name_is_a_loopback_address_takes_its_route_to_another(jobs):
    def choose():
        from shardwright.cluster import network
        from shardwright.distributed import job

        routes = [{"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"}, {"first": "192.0.2.2"}][dist.get_rank()]
        os.environ["MASTER_ADDR"], network._source_address = "first", routes.get  # so no socket is opened
        return network.own_address(job.current().channel())

    assert jobs.run(choose, 2) == ["192.0.2.1", "192.0.2.2"]


SCRIPT = """
import json, sys
from pathlib import Path
from tests.live import devices
devices.start()
from tests.live.recipe import Recipe
from tests.live.resuming import attached, in_turn

recipe = Recipe("accelerate", 1, "bf16", features=("tied", "dropout"), steps=4, automatic_names=True)
saving, outs = sys.argv[1] == "save", sys.argv[2:]
recipe = recipe.but(save_at=(2, 3) if saving else (), resume=not saving)
runs = in_turn(*(attached(recipe.but(out=out), replicas=1 + (out == "wiped")) for out in outs))
Path("losses.json").write_text(json.dumps({out: run.losses for out, run in zip(outs, runs)}))
"""


@pytest.mark.slow
def test_accelerate_at_zero_1_in_bf16_under_one_torchrun_for_each_node(jobs):
    (jobs.folder / "train.py").write_text(SCRIPT)
    a, b = jobs.folder / "a", jobs.folder / "b"
    jobs.run(as_main, 2, jobs.folder / "train.py", "save", "ordered", "wiped", nodes=AB)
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
