"""Masters and moments are copied after the save has returned. Nothing that happens meanwhile may get into it."""

import copy
import io
import os
import pickle
import random
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import shardwright
from tests.live import strict
from tests.live.models import LENGTH, VOCAB, TinyLM
from tests.live.recipe import Recipe
from tests.live.releases import DEEPSPEED
from tests.live.runs import build
from tests.live.saving import check_manifest
from tests.live.training import test_resume_muon as muon
from tests.live.training.test_resume_parallel import experts, no_zero, pipeline, tensors
from tests.live.truth import differences

pytestmark = pytest.mark.on_cpu

OFFLOAD = {"zero": {"offload_optimizer": {"device": "cpu"}}, "config": {"zero_force_ds_cpu_optimizer": False}}
LAYOUTS = {
    "stage 3": Recipe(stage=3, dtype="bf16", zero={"sub_group_size": 300}),
    "stage 2": Recipe(stage=2, dtype="fp16"),
    "BF16_Optimizer": Recipe(stage=1, dtype="bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2 in fp32": Recipe(stage=2),
    "stage 3 in fp32": Recipe(stage=3),
    "stage 2 with offload": Recipe(stage=2, dtype="bf16", **OFFLOAD),
    "stage 3 with offload": Recipe(stage=3, dtype="bf16", **OFFLOAD),
}


class Gate:
    """Keeps the late copy back until the script waits for it, or is through. So what does not wait, leaks."""

    def __init__(self):
        from shardwright.training.saving import holds
        from shardwright.training.saving.buffers import Buffers

        self.open, self.late = threading.Event(), 0
        copy_end, wait = Buffers.copy_end, holds.Hold._wait

        def gated(buffers, tensors):
            assert self.open.wait(60)
            self.late = sum(map(len, tensors))
            return copy_end(buffers, tensors)

        Buffers.copy_end = gated
        holds.Hold._wait = lambda hold: self.open.set() or wait(hold)

    def save(self, run, change):
        """Returns what differs in this rank's shard, the bytes copied late, and whether `change` waited for them."""
        expected = tensors_of(state_of(run))
        self.open.clear()
        self.late = 0
        run.engine.save_checkpoint("run", "tag")
        try:
            change(run)
            waited = self.open.is_set()
        finally:
            self.open.set()
        shardwright.wait()
        (file,) = Path("run/tag").glob(f"*pp_rank_{run.rank}_*optim_states.pt")
        found = differences(tensors_of(torch.load(file, weights_only=False)["optimizer_state_dict"]), expected)
        dist.barrier()
        return found, self.late, waited


def state_of(run):
    with torch.no_grad():
        return tree_map_only(torch.Tensor, torch.clone, run.engine.optimizer.state_dict())


def tensors_of(state):
    return {key: state[key] for key in state if "fp32" in key or "optimizer_state" in key}


def masters(run):
    return list(run.engine.basic_optimizer.state)


def moments(run):
    return [state[key] for state in run.engine.basic_optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]


def forward_and_backward(run):
    sample = torch.utils.data.default_collate(run.dataset[: run.micro_batch])
    run.engine.backward(run.engine(**sample)["loss"])


def a_fused_kernel(run):
    """As DeepSpeed's own, it goes by addresses, so torch sees nothing of it."""
    import ctypes

    with torch._C.DisableTorchFunctionSubclass():
        spans = [(each.data_ptr(), each.nbytes) for each in moments(run)]
    with run.engine.basic_optimizer.register_step_pre_hook(
        lambda *_: [ctypes.memset(a, 0, n) for a, n in spans] and None
    ):
        run.engine.basic_optimizer.step()


def each_parameter(call):
    """Of an even size, since at stage 3 DeepSpeed cannot set one that is padded."""

    def change(run):
        for parameter in run.model.parameters():
            if (value := torch.full(getattr(parameter, "ds_shape", parameter.shape), 0.5)).numel() % 2 == 0:
                call(parameter, value)

    return change


def offload_and_reload(run):
    """Stage 3 asserts that the optimizer is FusedAdam, which needs a GPU. It moves any Adam's state alike."""
    from deepspeed.ops.adam import fused_adam

    with mock.patch.object(fused_adam, "FusedAdam", type(run.engine.basic_optimizer)):
        run.engine.offload_states(include=["hp_params", "optim_states"], pin_memory=False)
    run.engine.reload_states()


def changes(recipe):
    from deepspeed import utils

    found = {
        "a step": lambda run: run.train_step(),
        "the optimizer's step": a_fused_kernel,
        "a load": lambda run: run.engine.load_checkpoint("first"),
        "load_state_dict": lambda run: run.engine.optimizer.load_state_dict(
            [run.first] * 2, load_from_fp32_weights=True
        ),
        "refresh_fp32_params": lambda run: run.engine.optimizer.refresh_fp32_params(),
        "safe_set_full_fp32_param": each_parameter(utils.safe_set_full_fp32_param),
        "safe_set_full_optimizer_state": each_parameter(lambda *a: utils.safe_set_full_optimizer_state(*a, "exp_avg")),
        "state": lambda run: [each.add_(1) for each in moments(run)],
        "data": lambda run: [each.data.mul_(0.5) for each in masters(run)],
        "numpy": lambda run: [each.numpy().fill(3) for each in moments(run)],
        "as_subclass": lambda run: [each.as_subclass(torch.Tensor).add_(1) for each in moments(run)],
        "a parameter": lambda run: [torch.nn.Parameter(each).data.add_(1) for each in moments(run)],
        "foreach": lambda run: torch._foreach_add_(moments(run), 1),
        "out": lambda run: [torch.ones(len(each), out=each) for each in moments(run)],
        "a collective": lambda run: dist.broadcast(moments(run)[0], 0),
        "the storage": lambda run: [each.untyped_storage().fill_(0) for each in moments(run)],
        "another thread": lambda run: (
            (t := threading.Thread(target=moments(run)[0].add_, args=(1,))).start() or t.join()
        ),
    }
    if recipe.stage == 3:
        found["safe_set_local_fp32_param"] = lambda run: [
            utils.safe_set_local_fp32_param(p, torch.ones(p.ds_tensor.numel())) for p in run.model.parameters()
        ]
        found["safe_get_local_optimizer_state"] = lambda run: [
            utils.safe_get_local_optimizer_state(p, "exp_avg").add_(1) for p in run.model.parameters()
        ]
    if recipe.stage > 1 and DEEPSPEED >= (0, 20) and "offload_optimizer" not in recipe.zero:
        found["offload_states"] = offload_and_reload
    return found


def started(recipe):
    run = build(recipe)
    shardwright.attach(run.engine, background=True)
    run.train_step()
    run.truth()  # which has DeepSpeed make its views of the moments
    return run


def try_changes(names):
    gate, outcomes = Gate(), {}
    for name in names:
        run = started(LAYOUTS[name])
        gate.open.set()
        run.engine.save_checkpoint("first")
        run.first = state_of(run)
        run.train_step()
        outcomes[name, "forward and backward"] = gate.save(run, forward_and_backward)
        run.engine.step()
        for what, change in changes(LAYOUTS[name]).items():
            if what == "a load":  # it waits for the whole save, by itself
                change = lambda run, load=change: gate.open.set() or load(run)  # noqa: E731
            outcomes[name, what] = gate.save(run, change)
        outcomes[name, "all"] = sum(each.nbytes for each in (*masters(run), *moments(run)))
        assert {type(each) for each in (*masters(run), *moments(run))} == {torch.Tensor}
    return outcomes


@pytest.mark.parametrize(
    "names",
    [
        ["stage 3", "stage 2"],
        pytest.param(["BF16_Optimizer", "stage 2 in fp32"], marks=pytest.mark.wide),
        pytest.param(["stage 2 with offload", "stage 3 with offload"], marks=pytest.mark.wide),
    ],
    ids=", ".join,
)
def test_only_what_would_change_the_state_waits_for_its_copy(jobs, names):
    ranks = jobs.run(try_changes, 2, names)
    for outcomes in ranks:
        for (name, what), outcome in outcomes.items():
            if what != "all":
                assert outcome[:2] == ([], outcomes[name, "all"]), (name, what)
    for name, what in ranks[0]:
        if what != "all":
            assert any(outcomes[name, what][2] for outcomes in ranks) == (what != "forward and backward"), (name, what)


def of_recipe(recipe):
    run = build(recipe)
    return run.engine, lambda _: run.train_step()


def of_parallel(make):
    import deepspeed

    torch.manual_seed(0)
    arguments, step = make()
    return deepspeed.initialize(**arguments | {"config": copy.deepcopy(arguments["config"])})[0], step


def of_muon(config):
    import deepspeed

    def step(engine):
        tokens = torch.randint(VOCAB, (engine.train_micro_batch_size_per_gpu(), LENGTH))
        engine.backward(engine(tokens, tokens)["loss"])
        engine.step()

    return deepspeed.initialize(model=TinyLM(), config=config)[0], step


def contents(folder):
    """The tensors and plain values of each of DeepSpeed's files."""

    def plain(value):
        if isinstance(value, dict | list | tuple):
            return {key: plain(each) for key, each in (value.items() if isinstance(value, dict) else enumerate(value))}
        return value if isinstance(value, torch.Tensor | int | float | str) else None

    return {path.name: plain(torch.load(path, weights_only=False)) for path in Path(folder).glob("*.pt")}


@torch.no_grad()
def spoil(engine, client):
    """All that a save copies at once. None of it may wait."""
    for parameter in engine.module.parameters():
        getattr(parameter, "ds_tensor", parameter).data.mul_(0.5)
    for buffer in engine.module.buffers():
        buffer.add_(1)
    for group in engine.basic_optimizer.param_groups:
        group["lr"] /= 2
    for state in engine.basic_optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"].add_(1)
    client["tensor"].add_(1)
    client["list"].append(1)
    client["random"].random_()


def against_stock(gate, name, engine, step):
    """What differs from DeepSpeed's own save of the same moment, and the bytes copied late."""
    step(engine)
    step(engine)
    client = {"tensor": torch.ones(5), "list": [random.getstate()], "random": torch.get_rng_state()}
    engine.save_checkpoint(f"{name}/stock", "tag", client)
    shardwright.attach(engine, background=True)
    gate.open.clear()
    gate.late = 0
    engine.save_checkpoint(f"{name}/ours", "tag", client)
    try:
        spoil(engine, client)
        assert not gate.open.is_set()
        step(engine)
    finally:
        gate.open.set()
    shardwright.wait()
    stock = contents(f"{name}/stock/tag")
    assert stock
    return differences(contents(f"{name}/ours/tag"), stock), gate.late


FEATURES = ("tied", "frozen")
#: How to start each, and whether it has state to copy late.
ENGINES = {
    "stage 0": (of_parallel, no_zero, False),
    "stage 0 in fp16": (of_recipe, Recipe(stage=0, dtype="fp16"), False),
    "stage 1 in fp32": (of_recipe, Recipe(stage=1, features=FEATURES), True),
    "stage 2, elastic": (of_recipe, Recipe(stage=2, dtype="bf16", zero={"elastic_checkpoint": True}), True),
    "stage 3 in fp32": (of_recipe, Recipe(stage=3, features=FEATURES), True),
    "stage 3, all offloaded": (
        of_recipe,
        Recipe(
            stage=3, dtype="bf16", zero=OFFLOAD["zero"] | {"offload_param": {"device": "cpu"}}, config=OFFLOAD["config"]
        ),
        True,
    ),
    "SGD": (of_recipe, Recipe(stage=2, dtype="bf16", optimizer="SGD", optimizer_options={"momentum": 0.9}), True),
    "experts": (of_parallel, experts, True),
    "pipeline": (of_parallel, pipeline, True),
    "AutoTP": (of_parallel, tensors, True),
    "Muon": (of_muon, muon.config(2), True),
    "Muon with offload": (of_muon, muon.config(2, muon.OFFLOAD), True),
    "Muon with BF16_Optimizer": (of_muon, muon.config(1, **muon.BF16_OPTIMIZER), True),
    "Muon at stage 3": (of_muon, muon.config(3, muon.IN_MEMORY), True),
}
USUAL = [["stage 3 in fp32", "Muon", "stage 0"], ["experts"], ["pipeline"], ["AutoTP"]]
FURTHER = [name for name in ENGINES if not any(name in names for names in USUAL)]


@pytest.mark.skipif(DEEPSPEED < (0, 20), reason="older releases lack Muon, or cannot train AutoTP on a CPU")
@pytest.mark.parametrize("names", [*USUAL, pytest.param(FURTHER, marks=pytest.mark.wide, id="rest")], ids=", ".join)
def test_the_files_are_stocks_whatever_changes_after_the_call(jobs, names):
    def run():
        gate = Gate()
        return {name: against_stock(gate, name, *ENGINES[name][0](ENGINES[name][1])) for name in names}

    for outcomes in jobs.run(run, 2):
        for name, (found, late) in outcomes.items():
            assert found == [], name
            assert (late > 0) == ENGINES[name][2], name


@pytest.mark.parametrize("framework", ["trainer", pytest.param("accelerate", marks=pytest.mark.wide)])
def test_a_framework_does_not_wait_before_its_next_step_and_saves_the_random_state_of_the_call(jobs, framework):
    recipe = Recipe(framework, 3, "bf16", features=("tied", "dropout"), steps=3, save_at=(1,))

    def unbroken():
        gate, run, waited = Gate(), build(recipe), []
        run.model.register_forward_hook(lambda *_: waited.append(gate.open.is_set()))
        shardwright.attach(run.target, background=True)
        run.train()
        assert (waited, gate.late > 0) == ([False, False, True], True)
        return run.truth()

    def resumed():
        run = build(recipe.but(resume=recipe.checkpoint(1), save_at=()))
        run.train()
        return run.truth()

    whole = jobs.run(unbroken, 1)[0]
    assert jobs.run(resumed, 1)[0].differences(whole) == []


def test_what_can_be_reached_in_another_way_is_copied_at_once(jobs):
    def run():
        gate, run = Gate(), started(LAYOUTS["stage 3"])
        whole, first = sum(each.nbytes for each in (*masters(run), *moments(run))), moments(run)[0].nbytes
        for alias in (lambda each: each[1:], lambda each: each.data, lambda each: each.numpy()):
            kept = alias(moments(run)[0])
            assert gate.save(run, lambda _, kept=kept: kept.__iadd__(1)) == ([], whole - first, False)
            del kept
        kept = moments(run)[0].untyped_storage()
        assert gate.save(run, lambda _: kept.fill_(1)) == ([], whole - first, False)
        kept = moments(run)[0]
        assert gate.save(run, lambda _: kept.add_(1)) == ([], whole, True)
        kept.share_memory_()
        assert gate.save(run, lambda _: None) == ([], whole - first, False)

        run = started(LAYOUTS["stage 3 in fp32"])  # where the masters may be the weights themselves
        found, late, _ = gate.save(run, lambda run: [p.ds_tensor.data.add_(1) for p in run.model.parameters()])
        assert (found, late >= sum(each.nbytes for each in moments(run))) == ([], True)

        def unseen(run):
            with torch._C.DisableTorchFunctionSubclass():
                moments(run)[0].add_(1)

        before = check_manifest("run/tag")
        with pytest.raises(shardwright.ShardwrightError, match="changed before the save had copied it"):
            gate.save(run, unseen)
        other = torch.empty(0)
        for alias in (other.set_, partial(setattr, other, "data")):
            with pytest.raises(shardwright.ShardwrightError, match="given to another tensor"):
                gate.save(run, lambda run, alias=alias: (alias(moments(run)[0]), other.add_(1)))
            other.set_()
        assert check_manifest("run/tag") == before

    jobs.run(run, 1)


def habits(run):
    """What scripts do between a save and the next step. Each gives a value, which must not depend on the save."""
    inner, other = run.engine.basic_optimizer, build(LAYOUTS["stage 2"])
    shardwright.attach(other.engine, background=True)
    average = [each.detach().clone() for each in masters(run)]

    def stored(value):
        torch.save(value, stream := io.BytesIO())
        return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)

    def evaluation():
        sample = torch.utils.data.default_collate(run.dataset[: run.micro_batch])
        run.engine.eval()
        with torch.no_grad():
            loss = run.engine(**sample)["loss"]
        run.engine.train()
        return loss

    def other_weights():
        own = {parameter: parameter.data for parameter in run.model.parameters()}
        for parameter, data in own.items():
            parameter.data = torch.zeros_like(data)
        for parameter, data in own.items():
            parameter.data = data

    def in_a_mode():
        with torch.device("cpu"), torch.inference_mode():
            return [each.mul_(0.5).norm() for each in moments(run)]

    def new_moments():
        for state in inner.state.values():
            state["exp_avg"] = torch.zeros_like(state["exp_avg"])
            state["exp_avg_sq"].data = state["exp_avg_sq"] * 2

    return {
        "deepcopy": lambda: copy.deepcopy([*inner.state.values()]),
        "copy": lambda: [copy.copy(each).mul_(0.5).clone() for each in moments(run)],
        "pickle": lambda: pickle.loads(pickle.dumps(moments(run))),
        "torch.save": lambda: stored([*inner.state.values()]),
        "state_dict": lambda: len(run.engine.optimizer.state_dict()),
        "printing": lambda: [repr(each) for each in moments(run)],
        "an average": lambda: torch._foreach_lerp_(average, [each.detach() for each in masters(run)], 0.1) and average,
        "evaluation": evaluation,
        "other weights": other_weights,
        "zero_grad": lambda: (run.engine.zero_grad(), run.engine.optimizer.zero_grad(), inner.zero_grad()),
        "a mode": in_a_mode,
        "new moments": new_moments,
        "a second engine": lambda: (other.train_step(), other.engine.save_checkpoint("other"), masters(other))[2],
    }


@pytest.mark.parametrize("name", ["stage 3", pytest.param("stage 2", marks=pytest.mark.wide)])
def test_a_script_computes_the_same_with_a_save_pending_and_none_of_it_is_saved(jobs, name):
    def outcomes(gate):
        run, found = started(LAYOUTS[name]), {}
        for what, habit in habits(run).items():

            def use(_, what=what, habit=habit):
                if gate and what == "a second engine":  # its save waits for the whole of ours
                    gate.open.set()
                found[what] = copy.deepcopy(habit())

            if gate:
                leaked, late, _ = gate.save(run, use)
                assert (leaked, late > 0) == ([], True), what
            else:
                use(run)
        run.train_step()
        return found | {"at the end": masters(run) + moments(run)}

    def run():
        expected = outcomes(None)
        shardwright.wait()
        return differences(outcomes(Gate()), expected)

    assert jobs.run(run, 1) == [[]]


def test_skipped_steps_accumulation_forks_and_failed_saves(jobs):
    def run():
        gate, run = Gate(), started(Recipe(stage=2, dtype="fp16", micro_batch=6))

        def half_a_step(run):
            forward_and_backward(run)
            run.engine.step()

        def fork(run):
            if not (child := os.fork()):
                moments(run)[0].add_(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        assert gate.save(run, half_a_step)[::2] == ([], False)
        half_a_step(run)
        assert gate.save(run, fork)[::2] == ([], False)
        assert gate.save(run, lambda run: moments(run)[0].set_(torch.ones(moments(run)[0].size())))[0] == []
        run.engine.optimizer.cur_scale = 2.0**40
        assert gate.save(run, lambda run: run.train_step())[0] == []
        assert run.engine.skipped_steps == 1
        with pytest.raises(shardwright.ShardwrightError, match="pickle"):
            run.engine.save_checkpoint("run", "bad", client_state={"moment": moments(run)[0], "bad": lambda: 0})
        run.train_step()

    jobs.run(run, 1)


@pytest.mark.parametrize("device", ["cpu", "like a GPU"])
def test_with_little_memory_the_rest_is_written_from_the_live_state(jobs, device):
    def run():
        from shardwright.training.saving import memory, taking

        if device != "cpu":
            strict.late_copies()
        spare = [0]
        memory.available_memory = lambda: spare[0]
        gate, run = Gate(), started(LAYOUTS["stage 3"])
        whole = sum(each.nbytes for each in (*masters(run), *moments(run)))
        for spare[0] in (whole // 2, whole, 100 * whole):
            assert gate.save(run, lambda run: run.train_step()) == ([], whole, True)
            assert (taking.buffers.held > whole) == (spare[0] > whole)

    outcomes = jobs.attempt(run, 2)
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes[0].describe()
    assert outcomes[0].stderr.count("too short to copy all the state on rank 0-1") == 2
    assert "writing directly" not in outcomes[0].stderr


def test_no_memory_is_taken_ahead_for_frozen_weights_which_a_save_may_leave_out(jobs):
    def run():
        from shardwright.training.saving.taking import buffers

        asked = []
        buffers.prepare = asked.append
        run = started(Recipe(stage=3, dtype="bf16", features=("frozen_embedding",)))
        return asked, sum(each.nbytes for each in (*masters(run), *moments(run), *run.model.buffers()))

    ((asked, needed),) = jobs.run(run, 1)
    assert asked == [needed]


def test_memory_is_taken_before_the_first_save_and_a_diverged_save_is_marked(jobs):
    def run():
        from deepspeed.utils import safe_set_local_fp32_param

        from shardwright.training.saving.taking import buffers

        run = started(LAYOUTS["stage 3"])
        whole, deadline = sum(each.nbytes for each in (*masters(run), *moments(run))), time.monotonic() + 30
        while buffers.held < whole:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        odd = next(p for p in run.model.parameters() if p.ds_numel % 2 and p.ds_numel > 1)
        marks = []
        for place in (-1, 0):  # rank 1's last element is padding
            values = torch.zeros(odd.ds_tensor.numel())
            values[place] = float("nan") if run.rank else 0
            safe_set_local_fp32_param(odd, values)
            run.engine.save_checkpoint("run", str(place))
            shardwright.wait()
            marks.append(check_manifest(f"run/{place}")["recorded"]["values"]["finite"])
        return marks

    assert jobs.run(run, 2)[0] == [True, False]
