"""The benchmarks' training job: a Llama in bf16. Under torchrun: ``-m benchmarks.support.job STAGE``."""

import sys
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.support import shape
from tests.live import devices

CONFIG = LlamaConfig(
    vocab_size=shape.VOCABULARY,
    hidden_size=shape.WIDTH,
    intermediate_size=shape.HIDDEN,
    num_hidden_layers=shape.layers(),
    num_attention_heads=16,
    tie_word_embeddings=False,
    use_cache=False,
    architectures=["LlamaForCausalLM"],
)


def make_engine(stage: int) -> Any:
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    groups = [
        {"params": [param for param in model.parameters() if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in model.parameters() if param.ndim <= 1], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-4), config=config)[0]


def step(engine: Any) -> None:
    generator = torch.Generator().manual_seed(100 * engine.global_steps + dist.get_rank())
    tokens = torch.randint(engine.module.config.vocab_size, (1, 4), generator=generator)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def save_a_step(make: Callable[[int], Any], config: Any) -> None:
    """The whole of a job that is given its stage, and leaves a checkpoint in its folder."""
    devices.start(frameworks=False, timeout=1200)
    engine = make(int(sys.argv[1]))
    step(engine)
    engine.save_checkpoint(".")
    if dist.get_rank() == 0:
        config.save_pretrained(".")
    dist.destroy_process_group()


if __name__ == "__main__":
    save_a_step(make_engine, CONFIG)
