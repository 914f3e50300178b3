"""Getting a fresh run's weights into a model: Lightning's ``load_from_checkpoint``, and ``load_into``."""

from contextlib import nullcontext

import pytest
import torch

import shardwright
from tests.live.models import LENGTH, make_model
from tests.live.recipe import Recipe
from tests.live.runs import train
from tests.live.truth import differences

FEATURES = ("tied", "frozen", "scalar")
TOKENS = torch.arange(LENGTH)[None]


@pytest.mark.parametrize("stage", [2, 3])
def test_lightning_loads_an_exported_ckpt(jobs, stage):
    recipe = Recipe("lightning", stage, features=FEATURES, steps=3, epoch_steps=2, save_at=(3,))
    truth = jobs.run(train, 2, recipe)[0].saved[3]
    shardwright.export(jobs.folder / recipe.checkpoint(3), jobs.folder / "model.ckpt")

    def load():
        from tests.live.runs.lightning import TinyModule

        module = TinyModule.load_from_checkpoint("model.ckpt")  # its defaults lack the scalar parameter
        return dict(module.hparams), module.state_dict()

    ((hyperparameters, weights),) = jobs.run(load, 1, join_group=False)
    assert hyperparameters == {"kind": "tiny", "features": FEATURES}
    assert differences(weights, truth.weights) == []
    saved = torch.load(jobs.folder / "model.ckpt", weights_only=True)
    assert (saved["epoch"], saved["global_step"]) == (1, 3)


@pytest.fixture(scope="module", params=[2, 3])
def trained(request, make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("trained")) as jobs:
        result = jobs.run(train, 3, Recipe(stage=request.param, features=FEATURES, steps=1, save_at=(1,)))[0]
    return jobs.folder / "run", result.saved[1].weights


def load_into(model, run):
    """No checkpoint holds a buffer that is not persistent, so on the meta device it must be pointed out."""
    with pytest.warns(UserWarning, match="meta device: scratch") if model.scratch.is_meta else nullcontext():
        shardwright.load_into(model, run)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_gives_the_trained_model(trained, device):
    run, weights = trained
    with torch.device(device):
        model = make_model(features=FEATURES)
    load_into(model, run)
    assert differences(model.state_dict(), weights) == []
    assert model.head.weight is model.embed.weight
    assert [name for name, param in model.named_parameters() if not param.requires_grad] == [
        "mix",
        "blocks.1.up.weight",
    ]
    reference = make_model(features=FEATURES)
    reference.load_state_dict(weights)
    assert model(TOKENS, TOKENS)["loss"] == reference(TOKENS, TOKENS)["loss"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_keeps_the_model_in_its_own_dtype(trained, device):
    run, weights = trained
    with torch.device(device):
        model = make_model(features=FEATURES).bfloat16()
    load_into(model, run)
    rounded = {name: value.bfloat16() if value.is_floating_point() else value for name, value in weights.items()}
    assert differences(model.state_dict(), rounded) == []
