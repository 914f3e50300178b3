"""A resume with other ranks or another batch goes on with the same data, schedule and random numbers."""

import math
import os
import random
from itertools import pairwise

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, WeightedRandomSampler

import shardwright
from tests.live.numbered import (
    PEAK,
    OneStream,
    RankStream,
    ResumableStream,
    Script,
    assert_as_planned,
    assert_each_once,
    assert_same_losses,
    run,
    steps_of,
)

#: More chains, for a longer search: CHAINS=40 SEED=7 pytest ...
CHAINS, SEED = int(os.environ.get("CHAINS", "4")), int(os.environ.get("SEED", "0"))
TRAINER, LIGHTNING, ACCELERATE = (Script(name, name) for name in ("trainer", "lightning", "accelerate"))


def chain(draw, framework, name, world_sizes):
    """A script for each world size. All but the last stop somewhere, with an epoch's end as likely as any step."""
    splits = [(draw.randint(1, 3), draw.randint(1, 3)) for _ in world_sizes]
    size, epochs = draw.randint(25, 44), draw.randint(2, 3) if CHAINS > 4 else 2
    if framework == "lightning":  # a run that has never been resized is stock, which drops a short last step
        size += -size % (world_sizes[0] * math.prod(splits[0])) * (splits[0][1] > 1)
    more = draw.choice(
        [{}, {"sampler": lambda trainer: SequentialSampler(trainer.train_dataset), "loader": unshuffled}]
    )
    curve = draw.choice(["linear", "annealing"]) if framework == "lightning" else "linear"
    steps = draw.choice([-1, -1, 9])
    first = Script(framework, name, size, epochs=epochs, steps=steps, stage=draw.randint(1, 3), curve=curve, more=more)
    first = first.but(each_step=name == "run0")
    scripts, done = [], 0
    for ranks, (micro, accumulation) in zip(world_sizes, splits, strict=True):
        total = ranks * micro * accumulation
        to_the_end = math.ceil((size - done % size) / total)
        stop = draw.randint(1, min(to_the_end, 4) if steps > 0 or done else to_the_end)
        stop -= done >= size * (epochs - 1) and stop == to_the_end > 1
        done += min(stop * total, size - done % size)
        last = len(scripts) == len(world_sizes) - 1
        changes = {"micro": micro, "accumulation": accumulation, "stop": None if last else stop}
        scripts.append(first.but(**changes, resume=bool(scripts) or None, attach=bool(scripts) or draw.random() < 0.5))
    return scripts


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_each_sample_is_seen_once_and_the_schedule_ends_as_planned(jobs, framework):
    draw = random.Random(f"{framework} {SEED}")
    world_sizes = draw.sample([1, 2, 3], 3)
    chains = [chain(draw, framework, f"run{number}", world_sizes) for number in range(CHAINS)]
    rounds = [run(jobs, ranks, *scripts) for ranks, scripts in zip(world_sizes, zip(*chains, strict=True), strict=True)]
    for legs in zip(*rounds, strict=True):
        assert_as_planned(*legs)


def test_the_same_global_batch_gives_the_unbroken_losses_through_two_resumes(jobs):
    """The epoch's last step is short. Under Lightning the accumulation would change the scale of the gradients."""
    scripts = [each.but(size=22, epochs=2, micro=2, curve="warm", stop=3) for each in (TRAINER, LIGHTNING)]
    scripts.append(ACCELERATE.but(size=16, epochs=2, curve="warm", stop=3))
    halves = run(
        jobs,
        1,
        *(each.but(micro=4) for each in scripts),
        *(each.but(micro=4, stop=None, out=f"{each.out}1") for each in scripts),
    )
    second = run(jobs, 2, *(each.resumed(micro=1, accumulation=2, stop=4) for each in scripts))
    third = run(jobs, 1, *(each.resumed(accumulation=2) for each in scripts))
    for first, unbroken, *later in zip(halves[:3], halves[3:], second, third, strict=True):
        assert_same_losses(unbroken, first, *later)
        assert later[-1].seen == 2 * first.script.size
    for leg in second[:2]:  # it starts inside the first epoch and stops inside the second, where a batch is read ahead
        assert len(leg.read - {n for step in leg.steps for n in step.samples}) <= leg.total


def test_schedules_of_each_kind_go_on_from_their_rate(jobs):
    scripts = [
        TRAINER.but(curve="warm", stop=4),
        TRAINER.but(out="config", curve="deepspeed", stop=4),
        LIGHTNING.but(curve="plateau", stop=3, more={"validate": True}),
        *(
            ACCELERATE.but(out=f"a{n}{curve}", steps=n, curve=curve, stop=3)
            for n in (-1, 6)
            for curve in ("linear", "annealing", "plateau")
        ),
    ]
    first = run(jobs, 2, *scripts, *(each.but(stop=None, out=f"{each.out}1") for each in scripts[:2]))
    (jobs.folder / "lightning-validated-0").unlink()  # stopping validates too
    second = run(jobs, 3, *(each.resumed() for each in scripts))
    for before, unbroken, after in zip(first, first[-2:], second, strict=False):
        assert_each_once(before, after)
        rates = [step.rate for step in after.steps]
        assert rates[0] == pytest.approx(unbroken.steps[4].rate)
        falls = [earlier - later for earlier, later in pairwise(rates)]
        assert falls == pytest.approx([falls[0]] * 3)
        assert 0 < rates[-1] < 3 * falls[0]  # DeepSpeed's own schedule stops a step short of 0
    assert (jobs.folder / "lightning-validated-0").exists()
    for before, after in zip(first[2:9], second[2:], strict=True):
        if before.script.curve != "plateau":
            assert_as_planned(before, after)
        else:  # it falls over its last third, of which this is the last step
            assert [step.rate / PEAK for step in after.steps] == pytest.approx([1] * (len(after.steps) - 1) + [0.5])


def stateful(rows, micro):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(rows, batch_size=micro)


def test_streams_and_stateful_loaders_go_on_exactly_or_are_refused(jobs):
    stream = LIGHTNING.but(size=12, epochs=2, data=RankStream, stop=4)
    own = [
        stream,
        stream.but(out="at-its-end", stop=3),
        stream.but(out="torchdata", data=TRAINER.data, more={"loader": stateful}),
        stream.but(out="resumable", data=ResumableStream, more={"loader": stateful, "state": {"words": 9}}),
        stream.but(out="stock", data=ResumableStream, attach=False, more={"loader": stateful}),
        stream.but(out="words", more={"state": {"words": 9}}),
    ]
    dealt = TRAINER.but(size=12, steps=6, data=OneStream, stop=4)
    by_rank = dealt.but(out="by-rank", data=RankStream, stop=1)
    loop = ACCELERATE.but(size=12, stop=1, more={"stateful": True})
    last = [
        each.but(resume=f"{each.out}/step={each.stop}.ckpt", out=f"{each.out}2", stop=None, attach=True) for each in own
    ]
    legs = run(jobs, 2, *own, *last, dealt, by_rank, loop, stream.but(stop=None, out="unbroken"))
    for before, after in zip(legs[:6], legs[6:12], strict=True):
        assert_each_once(before, after)
    assert_same_losses(legs[-1], legs[0], legs[6])

    again = stream.resumed(options={"restart_epoch": True})
    *refused, restarted, at_its_end, one_stream, loop_again = run(
        jobs, 3, stream.resumed(), own[2].resumed(), by_rank.resumed(), loop.resumed(),
        again, own[1].resumed(), dealt.resumed(micro=1, steps=7), loop.resumed(options=again.options),
    )  # fmt: skip
    for leg in refused:
        assert (leg.error.code, leg.steps) == ("place-lost", [])
        assert "Resume on 2 ranks with" in str(leg.error)
        assert "restart_epoch=True" in str(leg.error)
    for leg in (restarted, loop_again):
        assert sorted(n for step in leg.steps for n in step.samples) == [*range(12)]
    assert (restarted.steps[0].number, restarted.seen, loop_again.seen) == (4, 24, 12)
    assert_each_once(legs[1], at_its_end)
    assert [n for step in steps_of([one_stream]) for n in step.samples][:8] == [*range(4, 12)]


def by_length(trainer):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(trainer.args.train_batch_size, lengths=[n % 7 for n in range(24)])


def unshuffled(rows, micro):
    return DataLoader(rows, micro, sampler=DistributedSampler(rows, shuffle=False))


def weighted(rows, micro):
    return DataLoader(rows, micro, sampler=WeightedRandomSampler([1.0] * len(rows), len(rows), replacement=False))


def test_an_order_that_a_generator_drew_is_drawn_again_and_a_datamodule_may_keep_the_place(jobs):
    scripts = [
        TRAINER.but(size=24, epochs=2, stop=8, more={"sampler": by_length}),
        LIGHTNING.but(size=24, epochs=2, stop=8, more={"loader": weighted}),
        LIGHTNING.but(out="too-late", size=16, stop=2, more={"state": {"start": 8}}),  # its loader is built first
        LIGHTNING.but(out="by-epoch", size=12, steps=7, stop=3, more={"saves": {}, "state": {"words": 9}}),
    ]
    unsaved = scripts[0].but(out="stock", attach=False)
    in_order = {"state": {"start": 8}, "loader": unshuffled}
    own = LIGHTNING.but(out="own", size=16, steps=4, stop=2, more=in_order)
    *first, _, kept, rest = run(jobs, 2, *scripts, unsaved, own, own.resumed(out="own2", resume="own/step=2.ckpt"))
    assert_each_once(kept, rest)
    *second, unsaved, own = run(jobs, 1, *(each.resumed(micro=3) for each in (*scripts, unsaved, own)))
    for legs in zip(first, second, strict=True):
        assert_each_once(*legs)
    assert "generator whose state was not saved" in str(unsaved.error)
    assert "Resume on 2 ranks" in str(unsaved.error)
    assert "DataModule keeps a place of its own" in str(own.error)


def with_a_worker(rows, micro):
    return DataLoader(rows, micro, sampler=weighted(rows, micro).sampler, num_workers=1)


def test_lightning_draws_the_unbroken_orders_from_a_generator(jobs):
    whole = LIGHTNING.but(size=10, epochs=2, more={"loader": weighted})
    stock = whole.but(out="stock", epochs=1, stop=2, attach=False)
    stopped = [whole.but(out="inside", stop=3), whole.but(out="end", stop=5), stock]
    stopped += [stock.but(out="worker", more={"loader": with_a_worker}), stock.but(out="late", epochs=2, stop=7)]
    unbroken, *legs, late = run(jobs, 1, whole, *stopped, *(each.resumed() for each in stopped))
    for pair in (0, 1):
        assert_same_losses(unbroken, legs[pair], legs[pair + 5])
    for pair in (2, 3):
        assert_each_once(legs[pair], legs[pair + 5])
    assert "Resume from a save at the end of an epoch" in str(late.error)  # and not with the settings that it has


def test_a_stock_accelerate_save_counts_no_padding(jobs):
    stock = ACCELERATE.but(size=9, epochs=2, stop=7, attach=False)
    early = stock.but(out="early", stop=3)
    first, second, unknown, *first_epoch = run(
        jobs, 1, stock, stock.resumed(micro=3, more={"whole": True}), stock.resumed(), early, early.resumed()
    )
    assert_each_once(first, second)
    assert_each_once(*first_epoch)
    assert unknown.error.code == "place-lost"
    assert "it is 13, but the script read samples_seen as 14" in str(unknown.error)


def test_a_warm_up_in_steps_ends_at_the_same_sample(jobs):
    """24 steps of 2 samples. At 8 samples the warm-up alone would fill the new job."""
    script = TRAINER.but(size=48, stop=4, more={"warmup": 8})
    twice, stock = script.but(out="twice"), script.but(out="stock", stop=12, attach=False)
    scripts = (script, script.resumed(micro=8), twice, twice.resumed(micro=4, stop=1), twice.resumed(micro=1))
    *legs, before = run(jobs, 1, *scripts, stock)
    shardwright.reshard(jobs.folder / "stock/checkpoint-12", jobs.folder / "half", world_size=1, global_batch=4)
    result = shardwright.reshard(jobs.folder / "half", jobs.folder / "new", world_size=1, global_batch=8)
    assert any(setting.startswith("warmup_steps=2,") for setting in result.keep)
    (after,) = run(jobs, 1, stock.resumed(resume="new", out="later", micro=8, attach=False, more={"warmup": 2}))
    for each in (legs[:2], legs[2:], (before, after)):
        planned = np.interp(assert_each_once(*each), [0, 16, 48], [0, PEAK, 0])
        assert [step.rate for step in steps_of(each)] == pytest.approx(list(planned))


def test_added_ranks_draw_numbers_of_their_own_only_if_the_saved_ranks_did(jobs):
    seeds = {"own": lambda rank: 3 + rank, "common": lambda rank: 3}
    scripts = [
        each.but(out=each.out + key, stop=1, more={"noise": seeds[key]})
        for each in (TRAINER, ACCELERATE)
        for key in seeds
    ]
    same = run(
        jobs,
        2,
        *scripts,
        *(
            each.resumed(out=f"{each.out}2", resume=each.out + "/checkpoint-1" * (each.framework == "trainer"), stop=1)
            for each in scripts
        ),
    )[4:]
    for kept, grown in zip(same, run(jobs, 4, *(each.resumed(stop=1) for each in scripts)), strict=True):
        assert grown.draws[:2] == kept.draws
        distinct = [len(set(numbers)) for numbers in zip(*grown.draws, strict=True)]
        assert distinct == [4 if "own" in grown.script.out else 1] * 3


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_diverged_run_keeps_a_finite_save_and_resumes_from_it(jobs, script):
    ruined = script.but(steps=5, ruin=3, stage=3, each_step=True)
    kept, stock = ruined.but(keep=1), ruined.but(out="stock", attach=False)
    rotated, _, *resumed = run(
        jobs, 2, kept, stock, *(each.resumed(ruin=None, attach=True, stop=1) for each in (kept, stock))
    )
    assert sorted(name.removesuffix(".ckpt")[-1] for name, _ in rotated.saves) == ["2", "5"]
    for (step,) in (steps_of([leg]) for leg in resumed):
        assert (step.number, math.isfinite(step.loss)) == (2, True)
