"""A Mixtral in bf16 under AutoEP. Under torchrun: ``-m benchmarks.support.experts_job STAGE``."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import MixtralConfig, MixtralForCausalLM

from benchmarks.support import shape
from tests.live import devices

CONFIG = MixtralConfig(
    **shape.MIXTRAL,
    num_hidden_layers=shape.mixtral_layers(),
    num_attention_heads=12,
    num_key_value_heads=12,
    use_cache=False,
    architectures=["MixtralForCausalLM"],
)


def main(stage: int) -> None:
    devices.start(frameworks=False, timeout=1200)
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000},
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    }
    engine = deepspeed.initialize(model=MixtralForCausalLM(CONFIG), config=config)[0]
    tokens = torch.randint(CONFIG.vocab_size, (1, 4), generator=torch.Generator().manual_seed(dist.get_rank()))
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(".")
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(".")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
