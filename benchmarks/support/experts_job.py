"""A Mixtral in bf16 under AutoEP. Under torchrun: ``-m benchmarks.support.experts_job STAGE``."""

from typing import Any

import deepspeed
import torch
from transformers import MixtralConfig, MixtralForCausalLM

from benchmarks.support import shape
from benchmarks.support.job import save_a_step

CONFIG = MixtralConfig(
    **shape.MIXTRAL,
    num_hidden_layers=shape.mixtral_layers(),
    num_attention_heads=12,
    num_key_value_heads=12,
    use_cache=False,
    architectures=["MixtralForCausalLM"],
)


def make_engine(stage: int) -> Any:
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000},
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    }
    return deepspeed.initialize(model=MixtralForCausalLM(CONFIG), config=config)[0]


if __name__ == "__main__":
    save_a_step(make_engine, CONFIG)
