"""What `reshard` writes, against the truth of real checkpoints. tests/live/commands/test_reshard.py resumes from it."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardwright
from shardwright.checkpoint import manifest
from shardwright.checkpoint.batches import Batch, advise
from shardwright.checkpoint.schedules import stretched
from shardwright.storage.paths import LocalPath
from tests.cases import all_cases, assert_identical, case, each_case, snapshot

ROUND_ROBIN, FROZEN = case("ds0.20-z2-bf16-w3-roundrobin"), case("ds0.20-z3-bf16-w3-frozen")
TRAINER, ACCELERATE = case("ds0.20-z2-bf16-w2-trainer"), case("ds0.20-z2-bf16-w2-accelerate")
WITH_ZERO = [each for each in all_cases() if not each.has("-moe", "-autoep", "-pipe", "0.20-z0", "0.3.16-z3")]
LIGHTNING = case("ds0.20-z2-bf16-w2-lightning")


def load(path):
    return torch.load(path, weights_only=False)


def edit(files, change):
    for file in files:
        state = load(file)
        change(state)
        torch.save(state, file)


def assert_holds(folder, case):
    found = shardwright.open_checkpoint(folder)
    weights = {name: tensor.torch() for name, tensor in found.weights.items()}
    expected = case.weights()
    if case.lacks_frozen:  # DeepSpeed forgets to drop a frozen weight's alias
        weights = {name: value for name, value in weights.items() if case.facts["tied"].get(name, name) in expected}
    assert_identical({n: t.float() if t.is_floating_point() else t for n, t in weights.items()}, expected)
    state = {f"{key}/{n}": t.torch().float() for n, each in found.optimizer_state.items() for key, t in each.items()}
    assert_identical(state, case.state())


def flat_order(folder):
    return [list(shapes) for shapes in load(min(folder.rglob("*model_states.pt")))["param_shapes"]]


@each_case(WITH_ZERO)
def test_every_case_keeps_its_tensors(case, tmp_path):
    old = shardwright.open_checkpoint(case.checkpoint).stage
    stays = case.has("elastic", "0.3.16", "0.4.3-z2", "0.8.3-z3-fp16-w2-frozen")
    stage = old if stays else 2 if old == 3 else 3
    ranks = 4 if case.has("trainer", "lightning") else 5  # inside an epoch, those need their global batch
    shardwright.reshard(case.checkpoint, tmp_path / "out", world_size=ranks, stage=stage, schedule="steps")
    assert_holds(tmp_path / "out", case)


JOBS = st.tuples(
    st.integers(1, 6) | st.integers(1, 25),
    st.fixed_dictionaries(
        {
            "stage": st.integers(1, 3),
            "round_robin_gradients": st.booleans(),
            "parameter_alignment": st.booleans(),
            "sub_group_size": st.sampled_from([1, 40, 500, "auto"]),
        }
    ),
    st.sampled_from(["fp32", "bf16"]),
)


@settings(max_examples=12)
@given(st.sampled_from([ROUND_ROBIN, FROZEN, case("ds0.20-z2-bf16-w3-scalar-unused")]), st.lists(JOBS, max_size=3))
@example(ROUND_ROBIN, [(200, {"stage": 3}, "bf16"), (7, {"stage": 2, "round_robin_gradients": True}, "bf16")])
@example(FROZEN, [(199, {"stage": 1, "parameter_alignment": True}, "bf16")])
def test_any_chain_gives_back_the_same_tensors_in_the_models_order(case, chain):
    with tempfile.TemporaryDirectory() as scratch:
        source = case.checkpoint
        for index, (ranks, zero, accumulation) in enumerate([*chain, (2, {"stage": 2}, "bf16")]):
            config = {"zero_optimization": zero, "data_types": {"grad_accum_dtype": accumulation}}
            config["bf16"] = {"enabled": ranks % 3 > 0}
            shardwright.reshard(source, Path(scratch, str(index)), world_size=ranks, config=config)
            source = Path(scratch, str(index))
        assert_holds(source, case)
        model = list(load(min(case.checkpoint.rglob("*model_states.pt")))["module"])
        assert all(names == sorted(names, key=model.index) for names in flat_order(source))


@pytest.mark.parametrize(
    "name", ["ds0.20-z2-bf16-w3-roundrobin", "ds0.20-z2-bf16-w3-aligned", "ds0.16.9-z3-bf16-w3-subgroup"]
)
def test_with_nothing_changed_the_layout_is_deepspeeds_own(name, tmp_path):
    source = case(name).checkpoint
    shardwright.reshard(source, tmp_path / "out", world_size=3)
    assert flat_order(tmp_path / "out") == flat_order(source)
    for file in source.glob("*/*optim_states.pt"):
        old, new = (load(each)["optimizer_state_dict"] for each in (file, tmp_path / "out" / file.relative_to(source)))
        for key in {"group_paddings", "param_slice_mappings", "partition_count", "clip_grad"} & old.keys():
            assert new[key] == old[key], key


def test_stock_zero_to_fp32_reads_it(tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    both = {"round_robin_gradients": True, "parameter_alignment": True}
    for index, zero in enumerate(
        [{"stage": 1}, {"stage": 2}, {"stage": 2, **both}, {"stage": 3, "sub_group_size": 99}]
    ):
        for source in (FROZEN, case("ds0.8.3-z2-fp16-w3"), case("ds0.20-z1-bf16-w2-fp32accum")):
            out = tmp_path / f"{index}-{source.name}"
            config = {"zero_optimization": zero, "data_types": {"grad_accum_dtype": "fp32"}}
            shardwright.reshard(source.checkpoint, out, world_size=4, config=config)
            found = get_fp32_state_dict_from_zero_checkpoint(str(out))
            assert_identical({n: t.float() if t.is_floating_point() else t for n, t in found.items()}, source.weights())


@pytest.mark.parametrize("gone", [(), ("param_slice_mappings",)], ids=["by slice maps", "by the model's order"])
def test_round_robin_is_found_without_a_saved_config(gone, tmp_path):
    source = ROUND_ROBIN.copy_to(tmp_path / "source")
    edit(source.glob("*/mp_rank*"), lambda state: state.update(ds_config="ds_config.json"))
    edit(source.glob("*/*optim*"), lambda state: [state["optimizer_state_dict"].pop(key) for key in gone])
    result = shardwright.reshard(source, tmp_path / "out", world_size=3)
    assert "round_robin_gradients: true" in result.keep
    assert (result.global_batch, flat_order(tmp_path / "out")) == (6, flat_order(source))
    if gone:
        edit(source.glob("*/mp_rank*"), lambda state: state.update(module=dict(sorted(state["module"].items()))))
        with pytest.raises(shardwright.UnsupportedError, match="does not show whether round_robin"):
            shardwright.reshard(source, tmp_path / "refused", world_size=2)


def test_the_config_as_people_write_it(cli, tmp_path):
    config = tmp_path / "ds config.json"
    text = """{ // the new job
      "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"},
      "zero_optimization": {"stage": 3, "sub_group_size": 2e2, "reduce_bucket_size": "auto",},
      "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": "auto", "train_batch_size": "auto" }"""
    config.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    arguments = ("reshard", ROUND_ROBIN.checkpoint, tmp_path / "out", "--world-size", 2, "--config", config)
    result = json.loads(cli(*arguments, "--json").stdout)
    assert [result[key] for key in ("stage", "dtype", "micro_batch", "gradient_accumulation")] == [3, "bf16", 1, 3]
    assert "sub_group_size: 200" in result["keep"]
    assert len(flat_order(tmp_path / "out")) > 2
    assert_holds(tmp_path / "out", ROUND_ROBIN)


@pytest.mark.parametrize(("source", "dtype"), [(FROZEN, "fp32"), (TRAINER, "bf16")], ids=["bare engine", "Trainer"])
def test_a_config_with_no_precision_means_fp32_unless_a_framework_fills_it_in(source, dtype, tmp_path):
    config = {"zero_optimization": {"stage": 2}}
    assert shardwright.reshard(source.checkpoint, tmp_path / "a", world_size=1, config=config).dtype == dtype
    assert shardwright.reshard(tmp_path / "a", tmp_path / "b", world_size=2).dtype == dtype
    module = load(min((tmp_path / "b").rglob("mp_rank*")))["module"]
    for name, master in source.truth.items():
        if name.startswith("fp32/"):
            assert torch.equal(module[name[5:]], master if dtype == "fp32" else master.bfloat16())


def test_a_tensor_that_is_neither_parameter_nor_buffer_stays_whole(tmp_path):
    source = case("ds0.20-z2-bf16-w2-exclfrozen").copy_to(tmp_path / "source")
    edit(source.glob("*/mp_rank*"), lambda state: state["module"].update({"up.absmax": torch.arange(5.0)}))
    result = shardwright.reshard(source, tmp_path / "out", world_size=2, stage=3)
    assert "lacks its frozen weights" in result.notes[0]
    assert [load(file)["module"]["up.absmax"].sum() for file in (tmp_path / "out").glob("*/*model*")] == [10, 10]


def test_a_quantizers_state_is_not_listed_as_frozen_parameters(tmp_path):
    """Given a list, DeepSpeed looks up every frozen parameter in it, and QLoRA runs leave theirs out."""
    source = case("ds0.20-z1-bf16-w2").copy_to(tmp_path / "source")
    edit(source.glob("*/mp_rank*"), lambda state: state["module"].update({"q.weight.absmax": torch.arange(5.0)}))
    shardwright.reshard(source, tmp_path / "out", world_size=1)
    saved = load(min((tmp_path / "out").glob("*/*model*")))
    assert saved.get("frozen_param_fragments") is None
    assert saved["module"]["q.weight.absmax"].sum() == 10


def inner_optimizer(folder):
    return load(min(folder.rglob("*optim_states.pt")))["optimizer_state_dict"]["base_optimizer_state"]


@pytest.mark.parametrize(
    ("config", "like"),
    [
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "ds0.20-z2-bf16-w4-offload"),
        ({"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}, "ds0.20-z2-bf16-w2-fusedadam"),
    ],
    ids=["offload", "the config's optimizer"],
)
def test_torchs_adam_becomes_deepspeeds(config, like, tmp_path):
    result = shardwright.reshard(FROZEN.checkpoint, tmp_path / "out", world_size=1, config=config)
    ours, theirs = inner_optimizer(tmp_path / "out"), inner_optimizer(case(like).checkpoint)
    for mine, real in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert real.keys() - {"step"} <= mine.keys()
        assert mine["bias_correction"] is True
    assert [repr(state["step"]) for state in ours["state"].values()] == [repr(theirs["state"][0]["step"])] * 2
    assert any("names the optimizer" in note for note in result.notes) == ("optimizer" in config)


def test_fp16_keeps_its_loss_scale_when_only_fp32_adapters_train(tmp_path):
    def widen(state):
        state["module"] = {name: value.float() for name, value in state["module"].items()}

    source = case("ds0.20-z3-fp16-w2").copy_to(tmp_path / "source")
    edit(source.glob("*/*model*"), widen)
    assert shardwright.reshard(source, tmp_path / "out", world_size=1).dtype == "fp16"
    old, new = (load(min(each.rglob("*optim*")))["optimizer_state_dict"] for each in (source, tmp_path / "out"))
    assert vars(new["loss_scaler"]) == vars(old["loss_scaler"])


def test_round_robin_that_an_old_stage_1_ignored_is_not_undone(tmp_path):
    source = case("ds0.6.5-z1-bf16-w3").copy_to(tmp_path / "source")
    zero = {"stage": 1, "round_robin_gradients": True}
    edit(source.glob("*/mp_rank*"), lambda state: state["ds_config"].update(zero_optimization=zero))
    assert "round_robin_gradients: false" in shardwright.reshard(source, tmp_path / "out", world_size=2).keep
    assert flat_order(tmp_path / "out") == flat_order(source)
    with pytest.raises(shardwright.UnsupportedError, match="ignore round_robin_gradients at stage 1"):
        shardwright.reshard(source, tmp_path / "refused", world_size=2, config={"zero_optimization": zero})


class Marker:
    def __init__(self, rank):
        self.rank, self.tensor = rank, torch.arange(3) + rank


def test_each_ranks_own_state_is_carried_with_its_classes(tmp_path):
    source = FROZEN.copy_to(tmp_path / "source")
    for rank in range(3):
        edit(source.glob(f"*/zero_pp_rank_{rank}_*model*"), lambda state, rank=rank: state.update(mine=Marker(rank)))
    shardwright.reshard(source, tmp_path / "out", world_size=4)
    found = [load(file)["mine"] for file in sorted((tmp_path / "out").glob("*/*model*"))]
    assert [(type(each), each.rank, each.tensor[0]) for each in found] == [(Marker, r, r) for r in (0, 1, 2, 0)]


def test_a_trainer_folder_is_carried_whole(cli, tmp_path):
    source, out = TRAINER.copy_to(tmp_path / "run") / "checkpoint-3", tmp_path / "out"
    (source / "tokenizer").mkdir()
    (source / "tokenizer" / "vocab.json").write_text("{}")
    before = snapshot(source)
    text = cli("reshard", source, out, "--world-size", 4).stdout
    assert "Samples consumed: 12\nTo keep the global batch of 4: micro-batch 1 per GPU, gradient accumulation 1" in text
    assert snapshot(source) == before
    for name in ("config.json", "scheduler.pt", "training_args.bin", "model.safetensors", "tokenizer/vocab.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert json.loads((out / "trainer_state.json").read_text())["train_batch_size"] == 1
    for rank in range(4):
        assert torch.equal(
            load(out / f"rng_state_{rank}.pth")["cpu"], load(source / f"rng_state_{rank % 2}.pth")["cpu"]
        )
    cli("reshard", out, out / "one", "--world-size", 1)
    assert [file.name for file in (out / "one").glob("rng*")] == ["rng_state.pth"]


def test_the_manifest_is_new_and_all_else_is_the_same_on_every_run(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.transfer.executor.WINDOW", 4096)
    first, again, second = (tmp_path / name for name in "abc")
    for source, out in ((TRAINER.checkpoint, first), (TRAINER.checkpoint, again), (first, second)):
        shardwright.reshard(source, out, world_size=4 if source != first else 2)
        assert shardwright.verify(out).consistency == "proven"
    manifests = [manifest.read(LocalPath(out / "global_step3")) for out in (first, again, second)]
    assert len({each.id for each in manifests}) == 3
    assert (manifests[0].files, manifests[0].beside) == (manifests[1].files, manifests[1].beside)
    assert (manifests[2].world_size, len(manifests[2].files), manifests[2].framework) == (2, 3, "trainer")


def test_every_model_of_an_accelerate_folder_is_resharded(tmp_path):
    source = ACCELERATE.copy_to(tmp_path / "source")
    shutil.copytree(source / "pytorch_model", source / "pytorch_model_1")
    edit([source / "random_states_0.pkl"], lambda state: state.update(step=3))
    shardwright.reshard(source, tmp_path / "out", world_size=1)
    for tag in ("pytorch_model", "pytorch_model_1"):
        assert_holds(tmp_path / "out" / tag, ACCELERATE)
        assert shardwright.open_checkpoint(tmp_path / "out" / tag).world_size == 1
    assert load(tmp_path / "out" / "scheduler.bin")["last_epoch"] == 3
    assert [load(file)["step"] for file in (tmp_path / "out").glob("random_states*")] == [0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda s, o, n: s.CosineAnnealingLR(o, 10 * n),
        lambda s, o, n: s.StepLR(o, 2 * n),
        lambda s, o, n: s.ExponentialLR(o, 0.5 ** (1 / n)),
        lambda s, o, n: s.CosineAnnealingWarmRestarts(o, 2 * n, 2),
        lambda s, o, n: s.SequentialLR(o, [s.LinearLR(o, total_iters=5 * n), s.CosineAnnealingLR(o, 9 * n)], [5 * n]),
    ],
)
def test_a_stretched_schedule_goes_on_at_the_same_rates(make):
    def rates(processes, steps, saved=None):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = make(torch.optim.lr_scheduler, optimizer, processes)
        if saved:
            optimizer.param_groups[0]["lr"] = saved["_last_lr"][0]
            scheduler.load_state_dict(saved)
        found = [[scheduler.step() for _ in range(processes)] and scheduler.get_last_lr()[0] for _ in range(steps)]
        return found, scheduler.state_dict()

    assert rates(3, 5, stretched(rates(2, 3)[1], 2, 3))[0] == pytest.approx(rates(2, 8)[0][3:])


@given(st.integers(1, 64), st.integers(1, 16), st.integers(1, 64), st.integers(1, 200))
def test_the_advised_batch_is_the_nearest_and_needs_no_more_memory(micro, accumulation, old, new):
    before = Batch(micro, accumulation, old)
    after = advise(before, new)
    assert after.micro <= micro
    assert abs(after.total - before.total) == min(abs(n * new - before.total) for n in range(1, before.total + 1))


def test_a_run_that_has_reached_its_max_steps_takes_another_batch(tmp_path):
    (file,) = TRAINER.copy_to(tmp_path / "run").rglob("trainer_state.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_steps": 3}))
    result = shardwright.reshard(file.parent, tmp_path / "out", world_size=3)
    state = json.loads((tmp_path / "out/trainer_state.json").read_text())
    assert (result.global_batch, state["global_step"], state["max_steps"]) == (3, 4, 4)  # 12 samples, as before
    assert any(line.startswith("max_steps=4 ") for line in result.keep)


def test_a_batch_with_which_the_job_would_go_wrong_is_refused(tmp_path):
    out = tmp_path / "out"
    for source, flags, cause, advice in (
        (TRAINER, [3], "max_steps needs it to stay 3", "divides the global batch of 4"),
        (TRAINER, [2, "--global-batch", 8], "Trainer skips only whole steps", "--global-batch 4"),
        (TRAINER, [2, "--global-batch", 7], "2 ranks cannot make", "6 or 8"),
        (TRAINER, [2, "--schedule", "epochs"], "has a schedule in steps", "Leave out --schedule"),
        (LIGHTNING, [3], "in steps or in epochs", "--schedule epochs"),
        (ACCELERATE, [3], "in steps or in epochs", "--schedule steps"),
        (ACCELERATE, [2, "--global-batch", 0], "0 is not a global batch", "ranks x micro-batch"),
    ):
        options = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[1::2], flags[2::2], strict=True)}
        with pytest.raises(shardwright.ShardwrightError, match=cause) as caught:
            shardwright.reshard(source.checkpoint, out, world_size=flags[0], **options)
        assert advice in caught.value.advice
        assert not out.exists()


@pytest.mark.parametrize(("schedule", "count"), [("steps", 9), ("epochs", 6)])
def test_accelerates_scheduler_is_recounted_by_its_measure(schedule, count, cli, tmp_path):
    """It took 3 steps on 2 processes. In epochs, a count is a micro-batch, and those keep their size."""
    flags = "--world-size", 3, "--global-batch", 6, "--schedule", schedule
    result = cli("reshard", ACCELERATE.checkpoint, tmp_path / "out", *flags)
    assert "For the new global batch of 6: micro-batch 2 per GPU, gradient accumulation 1" in result.stdout
    assert load(tmp_path / "out" / "scheduler.bin")["last_epoch"] == count


def test_lightning_keeps_its_accumulation_unless_the_config_rules_that_out(tmp_path):
    advised = shardwright.reshard(LIGHTNING.checkpoint, tmp_path / "a", world_size=1)
    config = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 2}
    bound = shardwright.reshard(LIGHTNING.checkpoint, tmp_path / "b", world_size=1, config=config)
    assert [(each.micro_batch, each.gradient_accumulation) for each in (advised, bound)] == [(4, 1), (2, 2)]
    loops = load(tmp_path / "b" / "checkpoint" / "mp_rank_00_model_states.pt")["loops"]
    assert loops["fit_loop"]["epoch_loop.batch_progress"]["current"]["completed"] == 6
    for name, state in shardwright.open_checkpoint(tmp_path / "b").optimizer_state.items():
        assert torch.equal(state["exp_avg"].torch(), LIGHTNING.state()[f"exp_avg/{name}"] / 2)
        assert torch.equal(state["exp_avg_sq"].torch(), LIGHTNING.state()[f"exp_avg_sq/{name}"] / 4)


def test_a_dry_run_gives_the_sizes_and_writes_nothing(cli, tmp_path):
    arguments = ("reshard", FROZEN.checkpoint, tmp_path / "out", "--world-size", 2, "--stage", 2)
    assert "of disk space" in cli(*arguments, "--dry-run").stdout
    plan = json.loads(cli(*arguments, "--dry-run", "--json").stdout)
    assert list(tmp_path.iterdir()) == []
    cli(*arguments)
    assert plan["files"] == {name: (tmp_path / "out" / name).stat().st_size for name in plan["files"]}


@pytest.mark.parametrize("name", ["ds0.8.3-z2-fp16-w3", "ds0.20-z2-bf16-w4-autotp", "ds0.20-z0-bf16-w2-fusedadam"])
def test_torchs_own_converter_reads_dcp(name, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    shardwright.reshard(case(name).checkpoint, tmp_path / "dcp", to="dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "all.pt")
    found = load(tmp_path / "all.pt")
    assert_identical(
        {n: t.float() if t.is_floating_point() else t for n, t in found["model"].items()}, case(name).weights()
    )
    state = {f"{key}/{n}": t for n, each in found["optimizer"]["state"].items() for key, t in each.items()}
    steps = {int(state.pop(key)) for key in list(state) if key.startswith("step/")}
    assert steps == {case(name).facts.get("optimizer_step", case(name).facts.get("adam_step"))}
    assert_identical(state, case(name).state())


@pytest.mark.slow
def test_neither_format_needs_torch(tmp_path):
    script = """import sys, shardwright
shardwright.reshard(sys.argv[1], sys.argv[2] + "/native", world_size=2, stage=2)
shardwright.reshard(sys.argv[1], sys.argv[2] + "/dcp", to="dcp")
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script, FROZEN.checkpoint, tmp_path], check=True, timeout=120)
