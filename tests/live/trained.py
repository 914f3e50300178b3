"""Tiny transformers models under a bare engine, for tests that judge a folder by the live model's logits."""

import deepspeed
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwright
from tests.live.recipe import Recipe

TOKENS = torch.arange(3, 19).view(2, 8)
TEXT = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}


def base(folder, kind="llama", **settings):
    """A model in which no two tensors are alike, written to folder/base and loaded from there."""
    if dist.get_rank() == 0:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **TEXT | settings)
        )
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 10
        model.save_pretrained(f"{folder}/base")
    dist.barrier()
    torch.manual_seed(1)
    return load(f"{folder}/base")


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def train(model, stage, *, attach=False, dtype="fp32", optimizer=None, count=2, zero=None):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    config = Recipe(stage=stage, dtype=dtype, zero=zero or {}).deepspeed_config(dist.get_world_size())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if attach:
        shardwright.attach(engine)
    return steps(engine, count)


def steps(engine, count):
    for _ in range(count):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    return engine


@torch.no_grad()
def logits(model):
    model.eval()
    return model(input_ids=TOKENS.to(next(model.parameters()).device)).logits.float().cpu()


def assert_gives(model, expected):
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=2e-5)


def live_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def tensors_in(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


class Holder(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, **inputs):
        return self.lm(**inputs)


class ValueHead(torch.nn.Module):
    """As in TRL, its state dict has the inner model's names with no prefix."""

    def __init__(self, lm):
        super().__init__()
        self.pretrained_model, self.v_head = lm, torch.nn.Linear(TEXT["hidden_size"], 1)

    def forward(self, **inputs):
        out = self.pretrained_model(**inputs, output_hidden_states=True)
        out.loss = self.v_head(out.hidden_states[-1]).pow(2).mean() + out.get("loss", 0)
        return out

    def state_dict(self, **options):
        return self.pretrained_model.state_dict(**options) | self.v_head.state_dict(**options | {"prefix": "v_head."})
