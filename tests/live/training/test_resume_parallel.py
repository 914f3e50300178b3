"""Expert, pipeline, tensor-parallel and stage 0 jobs: DeepSpeed's own loader, with agreed and checked files."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright
from tests.live.models import VOCAB, WIDTH, Block
from tests.live.recipe import Recipe
from tests.live.resuming import flip_a_bit, logged

ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}


def data(step, rank=0):
    return torch.randn(12 // dist.get_world_size(), 4, WIDTH, generator=torch.Generator().manual_seed(9 * step + rank))


def plain_step(engine, loss):
    engine.backward(loss)
    engine.step()
    return loss.item()


def experts():
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model = nn.ModuleList([MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, ep_size=dist.get_world_size(), use_rts=False)])
    model.forward = lambda x: model[0](x)[0].square().mean()
    groups = split({"params": list(model.parameters()), "name": "all"})
    arguments = {"model": model, "model_parameters": groups, "config": Recipe(stage=2).deepspeed_config(2) | ADAM}
    return arguments, lambda engine: plain_step(engine, engine(data(engine.global_steps, dist.get_rank())))


def pipeline():
    from deepspeed.pipe import PipelineModule

    model = PipelineModule([Block(0) for _ in range(4)], num_stages=2, loss_fn=nn.functional.mse_loss)
    arguments = {"model": model, "config": Recipe(stage=1, micro_batch=6).deepspeed_config(1) | ADAM}
    return arguments, lambda engine: engine.train_batch(itertools.repeat((data(engine.global_steps),) * 2)).item()


def tensors():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "num_attention_heads": 4}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, **sizes)), torch.tensor([[36, 2, 7, 11]])
    config = Recipe(stage=2).deepspeed_config(1) | {"tensor_parallel": {"autotp_size": 2}} | ADAM
    arguments = {"model": model, "config": config}
    return arguments, lambda engine: plain_step(engine, engine(input_ids=tokens, labels=tokens, use_cache=False).loss)


def no_zero():
    arguments = {"model": Block(0), "config": Recipe(stage=0).deepspeed_config(2) | ADAM}
    return arguments, lambda engine: plain_step(engine, engine(data(engine.global_steps)).square().mean())


def train(make, attach=True):
    """Resumes if it can, saves after steps 1 and 2 otherwise, and returns the losses up to step 4."""
    import deepspeed

    def work():
        torch.manual_seed(int(os.path.exists("run")))
        arguments, step = make()
        engine = deepspeed.initialize(**arguments)[0]
        if attach:
            shardwright.attach(engine)
        resumed = engine.load_checkpoint("run")[0]
        losses = {}
        while engine.global_steps < 4:
            loss = step(engine)
            losses[engine.global_steps] = loss
            if not resumed and engine.global_steps < 3:
                engine.save_checkpoint("run")
        return losses

    return logged(work)


@pytest.mark.parametrize(("make", "attach"), [(experts, True), (pipeline, False), (tensors, True), (no_zero, True)])
def test_they_resume_at_their_own_layout_on_swapped_nodes_and_pass_over_damage(jobs, make, attach):
    unbroken = jobs.run(train, 2, make, attach, nodes=["a", "b"])
    flip_a_bit(max(jobs.folder.glob("?/run/global_step2/*.pt"), key=lambda file: file.stat().st_size))
    resumed = jobs.run(train, 2, make, nodes=["b", "a"])
    for before, after in zip(unbroken, resumed, strict=True):
        assert after.result == {step: before.result[step] for step in (2, 3, 4)}, after.error
    assert "Skipped run/global_step2" in resumed[0].log


def test_on_a_shared_disk_they_resume_too(jobs):
    unbroken = jobs.run(train, 2, experts, False)[0]
    assert jobs.run(train, 2, experts)[0].result == {step: unbroken.result[step] for step in (3, 4)}
