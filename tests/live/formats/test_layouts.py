"""Fresh saves with tensor, sequence, expert and pipeline parallelism, against the live engine's tensors."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwright
from tests.live.models import VOCAB, WIDTH, Block
from tests.live.recipe import Recipe
from tests.live.runs import train
from tests.live.truth import differences, read_truth

transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([[36, 2, 7, 11, 3, 5, 8]])
TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 0}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}

FUSED = [
    {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
]


def start(model, config, groups=None, **options):
    import deepspeed

    optimizer = torch.optim.AdamW(groups or [p for p in model.parameters() if p.requires_grad], lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **options)[0]


def exported(folder, **options):
    shardwright.export(folder, folder / "out.safetensors", **options)
    return load_file(folder / "out.safetensors")


def train_autotp(kind, stage, settings, split):
    import deepspeed

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TEXT | settings))
    model.model.layers[0].self_attn.o_proj.requires_grad_(False)
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    config = Recipe(stage=stage).deepspeed_config(1) | {
        "tensor_parallel": {"autotp_size": 2} | split,
        "optimizer": optimizer,
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
        engine.step()
    engine.save_checkpoint("run")
    engine.eval()
    with torch.no_grad():
        return engine(input_ids=TOKENS, use_cache=False).logits


@pytest.mark.parametrize(
    ("kind", "stage", "settings", "split"),
    [
        ("phi3", 2, {}, {"partition_config": {"use_default_specs": False, "layer_specs": FUSED}}),
        ("qwen2", 3, {"tie_word_embeddings": True, "intermediate_size": 23}, {}),
    ],
    ids=["fused", "tied-uneven-biased"],
)
def test_autotp_slices_make_the_live_model(jobs, kind, stage, settings, split):
    parts = jobs.run(train_autotp, 2, kind, stage, settings, split)
    live = parts[0] if parts[0].shape[-1] == VOCAB else torch.cat(parts, -1)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TEXT | settings))
    model.load_state_dict(exported(jobs.folder / "run"))
    torch.testing.assert_close(model.eval()(input_ids=TOKENS).logits, live, rtol=0, atol=1e-5)


def train_ulysses(stage):
    """Before 0.20, the engine took the sequence-parallel group for a model-parallel one."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
    from deepspeed.utils import groups

    mpu.initialize_sequence_parallel(2)
    groups._get_model_parallel_world_size = mpu.get_model_parallel_world_size
    torch.manual_seed(0)
    engine = start(Block(0), Recipe(stage=stage).deepspeed_config(2), mpu=mpu)
    engine.backward(engine(torch.ones(1, WIDTH) * dist.get_rank()).square().sum())
    engine.step()
    engine.save_checkpoint("run")
    return read_truth(engine).weights


@pytest.mark.parametrize("stage", [2, 3])
def test_sequence_parallel_ranks_are_not_taken_for_slices(jobs, stage):
    weights = jobs.run(train_ulysses, 2, stage)[0]
    assert list((jobs.folder / "run").glob("*/zero_pp_rank_1_mp_rank_01_optim_states.pt"))
    assert differences(exported(jobs.folder / "run"), weights) == []


def train_experts():
    """Two layers with different expert parallelism, and the rank order that is not the default."""
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    rank = dist.get_rank()
    torch.manual_seed(0)
    layers = nn.ModuleList(MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, ep_size=size, use_rts=False) for size in (2, 4))
    firsts = {"0": rank // 2 * 2, "1": rank}
    for layer, first in firsts.items():
        torch.manual_seed(first + 1)
        for param in layers[int(layer)].deepspeed_moe.experts.parameters():
            nn.init.normal_(param)
    layers.forward = lambda x: layers[1](layers[0](x)[0])[0].square().mean()
    config = Recipe(stage=2, zero={"round_robin_gradients": True}).deepspeed_config(4)
    Path(f"config{rank}.json").write_text(json.dumps(config | {"use_data_before_expert_parallelism": True}))
    engine = start(layers, f"config{rank}.json", split_groups({"params": list(layers.parameters()), "name": "all"}))
    engine.backward(engine(torch.randn(1, 8, WIDTH)))
    engine.step()
    engine.save_checkpoint("run")
    return {
        re.sub(r"(?<=deepspeed_experts\.)\d+", lambda match, at=firsts[name[0]]: str(at + int(match[0])), name): value
        for name, value in layers.state_dict().items()
    }


def test_experts_get_their_global_numbers(jobs):
    weights = {name: value for rank in jobs.run(train_experts, 4) for name, value in rank.items()}
    assert len(weights) == 2 * (1 + 4 * 2)
    assert differences(exported(jobs.folder / "run", optimizer=True), weights) == []


class Shifted(nn.Embedding):
    def __init__(self):
        super().__init__(VOCAB, WIDTH)
        self.register_buffer("shift", torch.ones(WIDTH))

    def forward(self, x):
        return nn.functional.linear(x, self.weight) if x.is_floating_point() else super().forward(x) + self.shift


def train_pipeline():
    """The tied layer has a file on both stages. Between them are a function and a frozen layer."""
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    torch.manual_seed(0)
    tied = [TiedLayerSpec("embed", Shifted) for _ in range(2)]
    layers = [tied[0], LayerSpec(Block, 0), torch.tanh, Block(0).requires_grad_(False), LayerSpec(Block, 0), tied[1]]
    model = PipelineModule(layers, 2, loss_fn=lambda x, _: x.square().mean(), partition_method="uniform")
    engine = start(model, Recipe(stage=1, global_batch=1).deepspeed_config(1))
    engine.train_batch(iter([(TOKENS, TOKENS)]))
    engine.save_checkpoint("run")
    tied_layer = "5" if dist.get_rank() else "0"
    return {name.replace("tied_modules.embed", tied_layer): value for name, value in model.state_dict().items()}


def test_a_pipeline_has_each_layer_under_its_number(jobs):
    first, second = jobs.run(train_pipeline, 2)
    assert differences(exported(jobs.folder / "run", optimizer=True), first | second) == []
    assert "layer 2" in shardwright.export(jobs.folder / "run", jobs.folder / "again.bin").notes[0]
    assert {"exp_avg/0.weight", "exp_avg/5.weight"} < load_file(jobs.folder / "run/optimizer.safetensors").keys()


def train_mixtral():
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=3))
    engine = start(model, Recipe(stage=3).deepspeed_config(2))
    engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
    engine.step()
    engine.save_checkpoint("run")
    if dist.get_rank() == 0:
        model.config.save_pretrained("run")
    return read_truth(engine).weights


def test_fused_experts_get_the_names_that_from_pretrained_loads(jobs):
    weights = jobs.run(train_mixtral, 2)[0]
    shardwright.export(jobs.folder / "run", jobs.folder / "model")
    assert "model.layers.0.mlp.experts.gate_up_proj" in weights
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in load_file(jobs.folder / "model/model.safetensors")
    model, report = transformers.MixtralForCausalLM.from_pretrained(jobs.folder / "model", output_loading_info=True)
    assert not any(report.values()), report
    assert differences(dict(model.state_dict()), weights) == []


def test_a_universal_checkpoint_that_the_converter_scrambled_is_refused(jobs):
    def convert():
        from argparse import Namespace

        from deepspeed.checkpoint.ds_to_universal import main

        workers = {"num_extract_workers": 1, "num_merge_workers": 1}
        flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
        main(Namespace(input_folder="run/global_step1", output_folder="universal", **workers, **flags))

    jobs.run(train, 2, Recipe(zero={"round_robin_gradients": True}, steps=1, save_at=(1,)))
    jobs.run(convert, 1, join_group=False)
    with pytest.raises(shardwright.DamagedError, match="round_robin_gradients"):
        shardwright.open_checkpoint(jobs.folder / "universal")
