"""A tiny UNet trained under ZeRO-2, exported and then loaded by real diffusers."""

import copy
import json

import pytest
import torch

import shardwright
from tests.live.recipe import Recipe
from tests.live.truth import differences, read_truth

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

UNET = {
    "sample_size": 4,
    "block_out_channels": (4, 8),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "cross_attention_dim": 6,
    "attention_head_dim": 2,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}
INPUTS = (torch.linspace(-1, 1, 64).reshape(1, 4, 4, 4), 10, torch.linspace(-1, 1, 12).reshape(1, 2, 6))


def train_both():
    """All of the UNet, and then LoRA on its attention and its convolutions."""
    import deepspeed
    import peft
    import torch.distributed as dist

    found = {}
    for name in ("full", "lora"):
        model = diffusers.UNet2DConditionModel.from_pretrained("pipeline/unet")
        if name == "lora":
            config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "conv1", "proj_in"])
            model.add_adapter(config)
            if dist.get_rank() == 0:
                config.save_pretrained(name)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=Recipe().deepspeed_config(2))
        for _ in range(2):
            engine.backward((engine(*INPUTS).sample - dist.get_rank()).square().mean())
            engine.step()
        engine.save_checkpoint(name, exclude_frozen_parameters=name == "lora")
        found[name] = read_truth(engine).weights, engine(*INPUTS).sample.detach()
    return found


@pytest.fixture(scope="module")
def trained(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("diffusers")) as jobs:
        pipeline = jobs.folder / "pipeline"
        diffusers.UNet2DConditionModel(**copy.deepcopy(UNET)).save_pretrained(pipeline / "unet")
        diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained(pipeline / "vae")
        (pipeline / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionXLPipeline"}))
        return jobs.folder, jobs.run(train_both, 2, timeout=300)[0]


def load(folder):
    model, report = diffusers.UNet2DConditionModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(("base", "most"), [("pipeline/unet", "5GB"), ("pipeline", "20kB")])
def test_diffusers_loads_the_export(trained, tmp_path, base, most):
    folder, found = trained
    shardwright.export(folder / "full", tmp_path / "unet", base=folder / base, max_shard_size=most)
    assert differences(dict(load(tmp_path / "unet").state_dict()), found["full"][0]) == []


def test_lora_is_merged_into_convolutions(trained, tmp_path):
    folder, found = trained
    shardwright.export(folder / "lora", tmp_path / "unet", base=folder / "pipeline", merge_lora=True)
    torch.testing.assert_close(load(tmp_path / "unet")(*INPUTS).sample, found["lora"][1], rtol=0, atol=1e-4)
    assert not torch.allclose(load(folder / "pipeline/unet")(*INPUTS).sample, found["lora"][1], atol=1e-2)
