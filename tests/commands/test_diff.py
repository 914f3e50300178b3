import json
import math

import pytest
import torch
from safetensors.torch import save_file

from shardwright import DamagedError, diff, export
from tests import damage
from tests.cases import case
from tests.damage import STAGES


@pytest.fixture
def pair(tmp_path):
    def write(a, b):
        save_file(a, tmp_path / "a.safetensors")
        torch.save(b, tmp_path / "b.pt")
        return tmp_path / "a.safetensors", tmp_path / "b.pt"

    return write


@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_equals_the_live_engines_weights_and_state(cli, stage, tmp_path):
    real = case(STAGES[stage])
    torch.save(real.weights(), tmp_path / "weights.pt")
    assert (
        "optimizer.safetensors" in cli("diff", real.checkpoint, tmp_path / "weights.pt", "--optimizer", status=1).stderr
    )
    state = real.state()
    save_file(state, tmp_path / "optimizer.safetensors")
    result = diff(real.checkpoint, tmp_path / "weights.pt", optimizer=True)
    assert (result.same, result.compared, result.max_abs) == (True, len(real.weights()) + len(state), 0)

    key = "exp_avg/blocks.1.down.weight"
    save_file(state | {key: state[key] * 2}, tmp_path / "optimizer.safetensors")
    assert diff(real.checkpoint, tmp_path / "weights.pt").same
    (found,) = diff(real.checkpoint, tmp_path / "weights.pt", optimizer=True).different
    assert (found.name, found.max_abs, found.max_rel) == (key, state[key].abs().max().item(), 0.5)


def test_a_folder_that_drops_a_tied_name_is_the_same_model(tmp_path):
    root = case("ds0.20-z3-bf16-w2-trainer").checkpoint
    export(root, tmp_path / "model", max_shard_size=2000)
    result = diff(tmp_path / "model", root)
    assert (result.same, result.tied) == (True, ("lm_head.weight",))


def test_shards_come_before_the_model_file_beside_them(cli):
    folder = case("ds0.20-z2-bf16-w2-trainer").checkpoint / "checkpoint-3"
    assert "Different" in cli("diff", folder, folder / "model.safetensors", status=1).stdout
    assert "Within the tolerances" in cli("diff", folder, folder / "model.safetensors", "--rtol", 2**-8).stdout


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.float16, torch.float64)])
def test_the_figures_are_torchs_across_many_windows(pair, dtypes):
    torch.manual_seed(0)
    a = torch.randn(700, 1001).to(dtypes[0])
    b = (a.double() + torch.randn(700, 1001) * 1e-3).to(dtypes[1])
    (found,) = diff(*pair({"w": a}, {"w": b.T.contiguous().T}), atol=1e-3, rtol=1e-3).different
    distance, size = (a.double() - b.double()).abs(), torch.maximum(a.double().abs(), b.double().abs())
    assert (found.max_abs, found.max_rel) == (distance.max().item(), (distance / size).max().item())
    norms = [each.double().norm().item() for each in (distance, a, b)]
    assert [found.norm, found.norm_a, found.norm_b] == pytest.approx(norms, rel=1e-5)  # blocks are summed in fp32
    assert found.differing == (distance > 1e-3 + 1e-3 * size).sum()


def test_the_largest_differences_come_first_and_a_tie_counts_once(cli, pair):
    ones = torch.ones(4)
    a = {name: ones.clone() for name in ("small", "same", "large", "tied", "nan", "shape")} | {"tiny": ones * 1e-30}
    b = {"small": ones * 1.5, "same": ones, "nan": ones * math.nan, "shape": ones[:1].clone(), "tiny": ones * 2e-30}
    files = pair(a, b | dict.fromkeys(("large", "tied"), ones * 4))
    result = diff(*files)
    assert [each.name for each in result.different] == ["shape", "nan", "large", "tied", "small", "tiny"]
    assert [each.norm for each in result.different[2:]] == pytest.approx([6, 6, 1, 2e-30], abs=0, rel=1e-6)
    assert (result.norm, result.norm_a, result.norm_b) == pytest.approx((37**0.5, 4, 77**0.5))
    assert "Norms: A 4, B 8.775, A-B 6.08" in cli("diff", *files, status=1).stdout


def test_names_shapes_and_odd_values(cli, pair):
    nan, big = math.nan, 2**60
    a = {
        "both nan": [nan, math.inf, 0.0],
        "one nan": [nan, 1.0],
        "count": [big],
        "shape": [1.0],
        "a": [1.0],
        "none": [],
    }
    b = {"both nan": [nan, math.inf, -0.0], "one nan": [1.0, 1.0], "count": [big + 1], "shape": [[1.0]], "b": [1.0]}
    files = pair(*({name: torch.tensor(values) for name, values in side.items()} for side in (a, b | {"none": []})))
    report = json.loads(cli("diff", *files, "--json", status=1).stdout, parse_constant=pytest.fail)
    assert (report["only_in_a"], report["only_in_b"]) == (["a"], ["b"])
    found = {each["name"]: (each["differing"], each["non_finite"], each["max_abs"]) for each in report["different"]}
    assert found == {"one nan": (1, 1, 0), "count": (1, 0, 1), "shape": (1, 0, None)}
    assert "shapes [1] and [1, 1]" in cli("diff", *files, status=1).stdout
    cli("diff", *files, "--atol", "nan", status=2)


def test_two_empty_files_are_not_called_the_same(cli, pair):
    assert "holds no tensors" in cli("diff", *pair({}, {}), status=1).stderr


def test_damage_is_an_error_and_not_a_difference(tmp_path):
    real = case(STAGES[3])
    root = real.copy_to(tmp_path / "run")
    damage.flip_bit(damage.optimizer_file(root, 1))
    with pytest.raises(DamagedError, match="altered"):
        diff(real.checkpoint, root, optimizer=True)
