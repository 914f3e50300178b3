import json
import math
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright import DamagedError, ShardwrightError, average, export
from tests import damage
from tests.cases import assert_identical, case, snapshot
from tests.damage import STAGES

TRAINER = "ds0.20-z3-bf16-w2-trainer"


def mean_of(states, coefficients):
    def one(name, last):
        total = sum(each * state[name].double() for each, state in zip(coefficients, states, strict=True))
        return (total / sum(coefficients)).float() if last.is_floating_point() else last

    return {name: one(name, last) for name, last in states[-1].items()}


def nudged(state, seed):
    random = torch.Generator().manual_seed(seed)
    return {
        name: t + torch.randn(t.shape, generator=random.manual_seed(seed)) if t.is_floating_point() else t + seed
        for name, t in state.items()
    }


@pytest.fixture
def files(tmp_path):
    def write(*states):
        for index, state in enumerate(states):
            save_file(state, tmp_path / f"{index}.safetensors")
        return [tmp_path / f"{index}.safetensors" for index in range(len(states))]

    return write


def test_any_mix_of_stages_and_files(cli, tmp_path):
    cases = [case(name) for name in STAGES.values()]
    states = [each.weights() for each in cases]
    states += [
        nudged(states[0], 1),
        {name: t.bfloat16() if t.is_floating_point() else t for name, t in nudged(states[1], 2).items()},
    ]
    torch.save(states[3], tmp_path / "a.pt")
    save_file(states[4], tmp_path / "b.safetensors")
    sources = [*(each.checkpoint for each in cases), tmp_path / "a.pt", tmp_path / "b.safetensors"]
    out = tmp_path / "out.safetensors"
    report = json.loads(cli("average", *sources, out, "--coefficients", "1,2,3,4,10", "--json").stdout)
    assert [each["coefficient"] for each in report["sources"]] == [0.05, 0.1, 0.15, 0.2, 0.5]
    assert_identical(load_file(out), mean_of(states, [1, 2, 3, 4, 10]))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 1, 3, 2)])
def test_deepspeed_fsdp_and_a_model_folder_make_a_model_folder(order, tmp_path):
    real = case(TRAINER)
    export(real.checkpoint, tmp_path / "model")
    other = nudged(load_file(next((tmp_path / "model").glob("*.safetensors"))), 1)
    save_file(other, next((tmp_path / "model").glob("*.safetensors")))
    export(real.checkpoint, tmp_path / "copies.safetensors")
    fsdp = case("fsdp2-w2-trainer")
    sources = [real.checkpoint, fsdp.checkpoint, tmp_path / "model", tmp_path / "copies.safetensors"]
    states = [real.weights(), fsdp.weights(), other, real.weights()]
    average([sources[index] for index in order], tmp_path / "mean", dtype="bf16", max_shard_size=2000)
    config = json.loads((tmp_path / "mean/config.json").read_text())
    assert config.get("dtype", config.get("torch_dtype")) == "bfloat16"
    found = {name: t for file in (tmp_path / "mean").glob("*.safetensors") for name, t in load_file(file).items()}
    expected = mean_of([{name: state[name] for name in other} for state in states], [1] * 4)
    torch.testing.assert_close(found, {name: t.bfloat16() for name, t in expected.items()}, rtol=2**-7, atol=0)


@pytest.mark.parametrize(("dtype", "places"), [(torch.bfloat16, 8), (torch.float16, 11)])
def test_it_rounds_once(dtype, places, files, tmp_path):
    """The first two means are just off a tie, on which fp32 would put them. The third is one."""
    tie = 1 + 2.0**-places
    a, b = torch.tensor([tie, -tie - 2.0 ** (1 - places), tie]), torch.tensor([2.0**-23, 2.0**-23, 0])
    average(files({"w": a}, {"w": a}, {"w": a + b}), tmp_path / "out.safetensors", dtype=dtype)
    step = 1 + 2.0 ** (1 - places)
    assert load_file(tmp_path / "out.safetensors")["w"].tolist() == [step, -step, 1]


def test_the_sum_is_wide_across_many_windows(files, tmp_path):
    torch.manual_seed(0)
    large = torch.randn(1100, 1001) * 1e6
    states = [
        {"w": each, "d": each[0].double(), "c": each[1] * 1j} for each in (large, torch.randn(1100, 1001), -large)
    ]
    average(files(*states), tmp_path / "out.safetensors")
    found = load_file(tmp_path / "out.safetensors")
    assert torch.equal(found["w"], (sum(each["w"].double() for each in states) / 3).float())
    assert found["d"][0].item() == pytest.approx(float(Fraction(states[1]["d"][0].item()) / 3), rel=1e-12)
    torch.testing.assert_close(found["c"], states[1]["c"] / 3)


def test_ema_is_torchs(files, tmp_path):
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    models = [torch.nn.Linear(3, 4) for _ in range(4)]
    moving = AveragedModel(models[0], multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for model in models:
        moving.update_parameters(model)
    average(files(*(each.state_dict() for each in models)), tmp_path / "out.pt", ema=0.8)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), moving.module.state_dict())


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"a": torch.ones(2)}, "has no b"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "has no c"),
        ({"a": torch.ones(2), "b": torch.ones(1, 2)}, r"of shape \[2\]"),
        ({"a": torch.ones(2), "b": torch.ones(2, dtype=torch.int64)}, "int64"),
        ({"a": torch.ones(2), "b": torch.tensor([1, math.nan])}, "1.safetensors: b has values that are NaN"),
    ],
)
def test_what_has_no_mean_is_refused_unless_it_is_left_out(other, said, files, tmp_path):
    sources, out = files({"a": torch.zeros(2), "b": torch.ones(2)}, other), tmp_path / "out.safetensors"
    with pytest.raises(ShardwrightError, match=said):
        average(sources, out)
    assert not out.exists()
    average(sources, out, include="a")
    assert_identical(load_file(out), {"a": torch.full((2,), 0.5)})


def test_quantized_or_untied_weights_are_refused(files, tmp_path):
    with pytest.raises(ShardwrightError, match="quantized"):
        average(files(*({"qweight": torch.tensor([n], dtype=torch.int8)} for n in (1, 2))), tmp_path / "out")
    real = case(TRAINER)
    untied = real.weights() | {"lm_head.weight": real.weights()["lm_head.weight"] + 1}
    with pytest.raises(ShardwrightError, match="another source ties"):
        average([real.checkpoint, *files(untied)], tmp_path / "out")


def test_lora_is_refused_unless_it_is_merged(tmp_path):
    with pytest.raises(ShardwrightError, match="--merge-lora"):
        average([case("ds0.20-z3-bf16-w2-trainer-lora").checkpoint] * 2, tmp_path / "out.safetensors")


def test_the_last_saves_of_a_run(cli, tmp_path):
    made = damage.make_run(tmp_path / "run", TRAINER, [9, 10, 20, 100])
    for name in ("latest", "trainer_state.json"):
        (made[100] / name).unlink()
    result = average(tmp_path / "run", tmp_path / "out", last=2)
    assert [each.step for each in result.sources] == [10, 20]
    assert any("unfinished" in note for note in result.notes)
    assert "has 3 checkpoints" in cli("average", tmp_path / "run", tmp_path / "more", "--last", 4, status=1).stderr
    file = damage.optimizer_file(made[10], 0)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(DamagedError, match="checkpoint-10"):
        average(tmp_path / "run", tmp_path / "more", last=2)


def test_no_source_is_replaced_and_none_is_made_more_readable(cli, files, tmp_path):
    first, second = files({"a": torch.ones(2)}, {"a": torch.zeros(2)})
    first.chmod(0o600)
    before = snapshot(tmp_path)
    assert "is a source" in cli("average", first, second, first, "--force", status=1).stderr
    for flags in ("--ema 1", "--ema nan", "--coefficients 1", "--coefficients 0,0", "--coefficients 2,-1", "--last 2"):
        cli("average", first, second, tmp_path / "out", *flags.split(), status=2)
    cli("average", first, tmp_path / "out", status=2)
    assert snapshot(tmp_path) == before
    average([first, second], tmp_path / "out.bin")
    assert (tmp_path / "out.bin").stat().st_mode & 0o777 == 0o600
