"""Training scripts on numbered samples, which note what each step was fed, and what is right for a chain of them."""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import shardwright
from tests.live import devices
from tests.live.resuming import in_turn

PEAK = 0.02


class Indexed(Dataset):
    def __init__(self, size):
        self.size, self.read = size, set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.add(index)
        return {"ids": index}


class OneStream(IterableDataset):
    """The same on every rank."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return ({"ids": index} for index in range(self.size))


class RankStream(OneStream):
    def __iter__(self):
        return ({"ids": index} for index in range(dist.get_rank(), self.size, dist.get_world_size()))


class ResumableStream(OneStream):
    """Its state is the next sample's number, which is another on each rank."""

    at = None

    def __iter__(self):
        self.at = dist.get_rank() if self.at is None else self.at
        while self.at < self.size:
            self.at += dist.get_world_size()
            yield {"ids": self.at - dist.get_world_size()}
        self.at = None

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@dataclass(frozen=True)
class Script:
    """`stop` ends the job after that many steps of its own, with a save. `options` go to `attach`."""

    framework: str
    out: str = "run"
    size: int = 36
    micro: int = 2
    accumulation: int = 1
    epochs: int = 1
    steps: int = -1
    stage: int = 1
    curve: str = "linear"
    data: type = Indexed
    stop: int | None = None
    resume: object = None
    attach: bool = True
    each_step: bool = False
    keep: int | None = None
    ruin: int | None = None
    options: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def resumed(self, **changes):
        return replace(self, **{"resume": True, "stop": None, "attach": True} | changes)


@dataclass
class Step:
    number: int
    samples: list
    rate: float
    loss: float


@dataclass
class Leg:
    """What one job did, on all ranks. `draws` has each rank's first random numbers."""

    script: Script
    ranks: int
    steps: list
    read: set
    draws: list
    saves: set
    seen: int | None
    error: object

    @property
    def width(self):
        return self.ranks * self.script.micro

    @property
    def total(self):
        return self.width * self.script.accumulation


class Net(torch.nn.Module):
    def __init__(self, script):
        super().__init__()
        torch.manual_seed(5)
        self.layers, self.script = torch.nn.Linear(4, 4), script
        self.fed, self.draws, self.engine = [], None, None

    def forward(self, ids):
        loss = (self.layers(torch.cos(ids[:, None] * torch.arange(1.0, 5.0).to(ids.device))) - 0.5).square().mean()
        engine = self.engine()
        group = engine.optimizer.param_groups[0]
        self.fed.append(Step(engine.global_steps, ids.tolist(), group["lr"], loss.item()))
        if "noise" in self.script.more:
            self.draws = self.draws or (torch.rand(1).item(), random.random(), np.random.rand())
        if engine.global_steps + 1 == self.script.ruin:
            group["lr"] = math.nan
        return {"loss": loss}

    def is_done(self):
        return self.engine().global_steps - self.fed[0].number == self.script.stop


def schedule(optimizer, curve, total, unit=1):
    import transformers

    if curve == "annealing":
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    if curve == "plateau":
        return transformers.get_wsd_schedule(optimizer, 0, total // 3, total, decay_type="linear")
    return transformers.get_linear_schedule_with_warmup(optimizer, 2 * unit * (curve == "warm"), total)


def config(script):
    zero = {"stage": script.stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    return {
        "zero_optimization": zero | {"stage3_prefetch_bucket_size": 50} | script.more.get("zero", {}),
        "train_micro_batch_size_per_gpu": script.micro,
        "gradient_accumulation_steps": script.accumulation,
        "zero_allow_untested_optimizer": True,
    }


def seed(value):
    for each in (torch.manual_seed, random.seed, np.random.seed):
        each(value)


def trainer(script, net, data, attach):
    import transformers

    class Stopper(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            if "noise" in script.more:
                seed(script.more["noise"](dist.get_rank()))

        def on_step_end(self, args, state, control, **_):
            control.should_save = script.each_step or net.is_done()
            control.should_training_stop |= net.is_done()

    settings = config(script)
    if script.curve == "deepspeed":
        rates = {"warmup_min_lr": 0, "warmup_max_lr": PEAK, "warmup_num_steps": 2, "total_num_steps": "auto"}
        settings["scheduler"] = {"type": "WarmupDecayLR", "params": rates}
    arguments = transformers.TrainingArguments(
        script.out, deepspeed=settings, learning_rate=PEAK, per_device_train_batch_size=script.micro, max_grad_norm=0,
        gradient_accumulation_steps=script.accumulation, num_train_epochs=script.epochs, max_steps=script.steps,
        warmup_steps=script.more.get("warmup", 2 * (script.curve in ("warm", "deepspeed"))),
        save_steps=1, save_total_limit=script.keep, report_to="none",
        disable_tqdm=True, dataloader_pin_memory=False, **script.more.get("arguments", {}),
    )  # fmt: skip
    job = transformers.Trainer(model=net, args=arguments, train_dataset=data, callbacks=[Stopper()])
    if sampler := script.more.get("sampler"):
        job._get_train_sampler = lambda *_: sampler(job)
    net.engine = lambda: job.model_wrapped
    attach(job)
    job.train(resume_from_checkpoint=script.resume)


def lightning(script, net, data, attach):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            torch.rand(1)  # as dropout would
            return self.net(batch["ids"])["loss"]

        def on_train_batch_end(self, *_):
            job.should_stop = net.is_done()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), PEAK)
            total = job.estimated_stepping_batches
            scheduler = schedule(optimizer, script.curve, total if total > 0 else 100)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Saver(pl.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, *arguments):
            if script.each_step or net.is_done():
                super().on_train_batch_end(*arguments)

    class Validated(Module):
        def validation_step(self, batch):
            Path(f"{script.out}-validated-{job.current_epoch}").touch()

    class Data(pl.LightningDataModule):
        start, words = 0, 0 if script.resume else script.more.get("state", {}).get("words", 0)

        def train_dataloader(self):
            rows = torch.utils.data.Subset(data, range(self.start, script.size)) if self.start else data
            if make := script.more.get("loader"):
                return make(rows, script.micro)
            return DataLoader(rows, script.micro, collate_fn=lambda rows: default_collate(rows) | {"words": self.words})

        def val_dataloader(self):
            return DataLoader(Indexed(4))

        def state_dict(self):
            return script.more.get("state", {})

        def load_state_dict(self, state):
            self.start, self.words = state.get("start", 0), state.get("words", 0)

    settings = config(script)
    del settings["gradient_accumulation_steps"]
    strategy = pl.strategies.DeepSpeedStrategy(config=settings, **devices.lightning_placement())
    when = script.more.get("saves", {"every_n_train_steps": 1})
    kept = {"save_top_k": script.keep, "monitor": "step", "mode": "max"} if script.keep else {"save_top_k": -1}
    job = pl.Trainer(
        accelerator=devices.KIND, strategy=strategy, max_epochs=script.epochs if script.steps < 0 else -1,
        max_steps=script.steps, accumulate_grad_batches=script.accumulation, logger=False, enable_progress_bar=False,
        enable_model_summary=False, callbacks=[Saver(script.out, "{step}", **when, **kept)],
        num_sanity_val_steps=0,
    )  # fmt: skip
    net.engine = lambda: job.strategy.model
    attach(job)
    module = Validated() if "validate" in script.more else Module()
    job.fit(module, datamodule=Data(), ckpt_path="last" if script.resume is True else script.resume)


def accelerate(script, net, data, attach):
    """With the lines from docs/resuming.md."""
    from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin

    stateful = "stateful" in script.more
    job = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config(script)),
        gradient_accumulation_steps=script.accumulation,
        dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful),
    )
    attachment, ranks, optimizer = attach(job), dist.get_world_size(), torch.optim.AdamW(net.parameters(), PEAK)
    seed(script.more.get("noise", lambda rank: 0)(dist.get_rank()))
    by_epochs = script.epochs * math.ceil(script.size / (script.micro * script.accumulation * ranks)) * ranks
    scheduler = schedule(optimizer, script.curve, script.steps * ranks if script.steps > 0 else by_epochs, ranks)
    engine, optimizer, scheduler = job.prepare(net, optimizer, scheduler)
    net.engine, kept = lambda: engine, stateful and job.prepare(DataLoader(data, script.micro))
    if "whole" in script.more:
        job.prepare(DataLoader(data, script.micro))
    if script.resume:
        job.load_state(script.out if script.resume is True else script.resume)
    epoch, done = divmod(attachment.samples_seen if attachment else engine.global_samples, len(data))
    for number in range(epoch, script.epochs if script.steps < 0 else 99):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(number)).tolist()
        rest, done = order[done:], 0
        for batch in kept or job.prepare(DataLoader(data, script.micro, sampler=rest, generator=torch.Generator())):
            with job.accumulate(engine):
                job.backward(engine(**batch)["loss"])
                optimizer.step()
                scheduler.step()
            if job.sync_gradients and (net.is_done() or engine.global_steps == script.steps):
                job.save_state(script.out)
                return


def _train(script):
    net, data, attachments, error = Net(script), script.data(script.size), [], None

    def attach(target):
        attachments.append(script.attach and shardwright.attach(target, **script.options))
        return attachments[0]

    try:
        globals()[script.framework](script, net, data, attach)
    except shardwright.ShardwrightError as caught:
        error = caught
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (net.fed, getattr(data, "read", set()), net.draws))
    steps = []
    for number, group in groupby(
        sorted((each for fed, *_ in ranks for each in fed), key=lambda step: step.number), lambda step: step.number
    ):
        fed = list(group)
        samples, loss = [n for each in fed for n in each.samples], sum(each.loss for each in fed) / len(fed)
        steps.append(Step(number, samples, fed[0].rate, loss))
    saves = {
        (path.name, file.stat().st_mtime_ns) for path in Path(script.out).glob("[cs]*") for file in path.glob("latest")
    }
    seen = attachments[0].samples_seen if script.attach else None
    read = set().union(*(each for _, each, _ in ranks))
    return Leg(script, len(ranks), steps, read, [draws for *_, draws in ranks], saves, seen, error)


def run(jobs, ranks, *scripts):
    """Each script's `Leg`, from one job."""
    return jobs.run(in_turn, ranks, *(lambda script=script: _train(script) for script in scripts), timeout=300)[0]


def steps_of(legs):
    assert [leg.error for leg in legs] == [None] * len(legs)
    return [step for leg in legs for step in leg.steps]


def assert_each_once(*legs):
    """Only an epoch's last step may be short or padded. Returns the samples done before each step."""
    script, seen, epochs, before = legs[0].script, set(), 0, []
    for leg in legs:
        for step in steps_of([leg]):
            before.append(epochs * script.size + len(seen))
            padding = len(step.samples) - len(set(step.samples) - seen)
            seen |= set(step.samples)
            if len(seen) < script.size:
                assert (len(step.samples), padding) == (leg.total, 0), (step, leg.script)
            else:
                assert padding < leg.width, (step, leg.script)
                assert len(step.samples) <= leg.total, (step, leg.script)
                seen, epochs = set(), epochs + 1
        assert leg.seen in (None, epochs * script.size + len(seen)), leg.script
    assert script.steps > 0 or (epochs, seen) == (script.epochs, set()), script
    return before


def assert_as_planned(*legs):
    """Each sample once, at the rates of one schedule, under names that rise."""
    script, before = legs[0].script, assert_each_once(*legs)
    rates = [step.rate / PEAK for step in steps_of(legs)]
    shape = {"linear": lambda done: 1 - done, "annealing": lambda done: (1 + math.cos(math.pi * done)) / 2}[
        script.curve
    ]
    if script.steps > 0:
        assert rates == pytest.approx([shape(step / script.steps) for step in range(script.steps)]), script
    else:
        whole = script.size * script.epochs
        slack = max(leg.total for leg in legs) / whole * (1 if script.curve == "linear" else math.pi / 2)
        assert all(earlier > later > 0 for earlier, later in pairwise(rates)), (rates, script)
        assert rates == pytest.approx([shape(done / whole) for done in before], abs=slack), script
    for earlier, later in pairwise(legs) if script.each_step else ():
        if earlier.script.out == later.script.out:
            assert earlier.saves <= later.saves
            assert len(later.saves - earlier.saves) == len(later.steps), later.script


def assert_same_losses(unbroken, *legs):
    wanted, came = steps_of([unbroken]), steps_of(legs)
    assert [sorted(step.samples) for step in came] == [sorted(step.samples) for step in wanted], legs[-1].script
    assert [step.loss for step in came] == pytest.approx([step.loss for step in wanted], rel=1e-5), legs[-1].script
    assert [step.rate for step in came] == pytest.approx([step.rate for step in wanted]), legs[-1].script
