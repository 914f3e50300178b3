"""What a script's own loading code sees and does is the same with Shardwright and without."""

import errno
import os
import pickle
import shutil
import threading
from pathlib import Path

import pytest


def net(seed, first="a"):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential()
    model.add_module(first, torch.nn.Linear(4, 4))
    model.add_module("b", torch.nn.Linear(4, 4))
    return model


def start(model, stage, attach=False):
    import deepspeed
    import torch

    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    if attach:
        import shardwright

        shardwright.attach(engine)
    return engine


def step(engine):
    """Returns the output before it."""
    import torch

    output = engine(torch.ones(1, 4))
    engine.backward(output.pow(2).mean())
    engine.step()
    return output.tolist()


def renaming(old, new, seen):
    def hook(module, state, prefix, metadata, *_):
        seen.append((list(state), metadata.get("version")))
        for key in [key for key in state if key.startswith(old)]:
            state[new + key.removeprefix(old)] = state.pop(key)

    return hook


def save(stage):
    import torch

    model = net(0)
    model.register_buffer("old", torch.tensor(7.0))
    model._version = 5
    engine = start(model, stage)
    step(engine)
    if stage < 3:
        model.b.bias.data.fill_(0.5)  # so that the model file and the masters differ
    engine.save_checkpoint("run", client_state={"optimizer": "mine"} if stage else {})
    return model.a.weight.tolist()


def observe(stage, attach):
    import torch

    seen = []

    def engine_with(buffer, first="a", hook=None):
        model = net(1, first)
        model.register_buffer(buffer, torch.tensor(0.0))
        if hook:
            model.register_load_state_dict_pre_hook(hook)
        return start(model, stage, attach)

    def load(engine, **options):
        state = engine.load_checkpoint("run", **options)[1]
        seen.append((sorted(state), stage and state.get("optimizer"), [b.item() for b in engine.module.buffers()]))
        seen.append([engine.loaded_checkpoint_dp_world_size, step(engine), step(engine)])

    def refuse(*_):
        raise KeyError("not this one")

    def excuse(module, keys):
        seen.append([list(each) for each in keys])
        for each in keys:
            each.clear()

    def doubled(checkpoint, **options):
        checkpoint["module"]["old"] = 2 * checkpoint["module"]["old"]
        type(overridden).load_module_state_dict(overridden, checkpoint, **options)

    load(engine_with("old"), load_optimizer_states=False)
    load(engine_with("old"), load_module_only=True, load_optimizer_states=False)
    load(engine_with("new", hook=renaming("old", "new", seen)))
    load(engine_with("old", "c", renaming("a.", "c.", seen)))
    overridden = engine_with("old")
    overridden.load_module_state_dict = doubled
    load(overridden)
    grown = engine_with("new")
    with pytest.raises(RuntimeError):
        grown.load_checkpoint("run")
    load(grown, load_module_strict=False)
    lenient = engine_with("new")
    lenient.module.register_load_state_dict_post_hook(excuse)
    load(lenient)
    with pytest.raises(AssertionError):
        lenient.load_checkpoint("run", "absent")
    with pytest.raises(KeyError):
        engine_with("old", hook=refuse).load_checkpoint("run")
    return seen


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_load_means_what_it_means_in_deepspeed(jobs, stage):
    def run():
        save(stage)
        return observe(stage, attach=False), observe(stage, attach=True)

    for stock, attached in jobs.run(run, 2):
        assert attached == stock


def test_hooks_rename_at_another_world_size_too(jobs):
    def load():
        import torch

        model = net(1, "c")
        model.register_buffer("new", torch.tensor(0.0))
        for old, new in (("old", "new"), ("a.", "c.")):
            model.register_load_state_dict_pre_hook(renaming(old, new, []))
        start(model, 2, attach=True).load_checkpoint("run", load_optimizer_states=False)
        return model.new.item(), model.c.weight.tolist()

    weights = jobs.run(save, 1, 2)[0]
    assert jobs.run(load, 2) == [(7.0, weights)] * 2


def test_a_script_can_fall_back_when_the_layout_must_not_change(jobs):
    def load():
        from deepspeed.runtime.zero.utils import ZeRORuntimeException

        def copy(src, dst):
            dst.load_state_dict(src, strict=False)

        for attach in (False, True):
            with pytest.raises(ZeRORuntimeException):
                start(net(1), 2, attach).load_checkpoint("run", custom_load_fn=copy)

    jobs.run(save, 1, 2)
    jobs.run(load, 2)


def test_unusual_tags_mean_what_they_mean_in_deepspeed(jobs):
    def run(attach):
        seen = []
        for number, tag in enumerate(["", ".hidden", "a/", "../beside", "{top}/run/whole", "{top}/outside", "plain"]):
            top = jobs_folder / f"{attach}{number}"
            top.mkdir(exist_ok=True)
            os.chdir(top)
            for seed in (2, 0):  # the second save replaces the first
                engine = start(net(seed), 2, attach)
                step(engine)
                assert engine.save_checkpoint("./run", tag.format(top=top)) is True
            files = sorted(str(path) for path in Path().rglob("*") if path.name != "shardwright.json")
            resumed = start(net(1), 2, attach)
            path = resumed.load_checkpoint("./run")[0]
            assert step(resumed) == step(engine)
            seen.append((files, os.path.relpath(path) if "top" in tag else path))
        return seen

    jobs_folder = jobs.folder
    assert jobs.run(run, 2, True) == jobs.run(run, 2, False)


@pytest.mark.parametrize("attach", [False, True])
def test_a_script_catches_a_failure_by_its_usual_class(jobs, attach):
    def run():
        engine = start(net(0), 2, attach)
        with pytest.raises(TypeError, match="pickle"):
            engine.save_checkpoint("run", client_state={"lock": threading.Lock()})
        Path("file").touch()
        with pytest.raises(OSError, match="file") as raised:
            engine.save_checkpoint("file/run")
        assert raised.value.errno in (errno.ENOTDIR, errno.EEXIST)
        engine.save_checkpoint("run")
        shutil.rmtree("run/global_step0")
        with pytest.raises(AssertionError) as raised:
            engine.load_checkpoint("run")
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)

    jobs.run(run, 1)
