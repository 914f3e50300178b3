"""Tiny models with their data, optimizer and schedule. Sizes are odd, so that no partition comes out even."""

import torch
from torch import nn

VOCAB, WIDTH, HIDDEN, LENGTH = 37, 13, 29, 7
FEATURES = {"tied", "frozen", "frozen_embedding", "scalar", "unused", "dropout", "wrapped", "zero_init"}
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.1


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(torch.tanh(self.up(self.norm(x)))))


class TinyLM(nn.Module):
    def __init__(self, features=("tied",)):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.3]))
        self.mix = nn.Parameter(0.5 + torch.rand(2) / 2)
        self.shift = nn.Parameter(torch.tensor(0.1)) if "scalar" in features else None
        self.spare = nn.Parameter(torch.randn(5, 3)) if "unused" in features else None
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(0.1 if "dropout" in features else 0) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.register_buffer("positions", torch.randn(LENGTH, WIDTH))
        self.register_buffer("counter", 2**24 + 1 + 2 * torch.randint(1000, (1,)))  # float32 cannot hold it
        self.register_buffer("scratch", torch.ones(3), persistent=False)
        if "tied" in features:
            self.head.weight = self.embed.weight
        if "frozen" in features:
            self.blocks[1].up.weight.requires_grad_(False)
            self.mix.requires_grad_(False)
        if "frozen_embedding" in features:
            self.embed.weight.requires_grad_(False)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids) * self.mix[0] + self.positions.to(self.mix.dtype) * self.mix[1]
        if self.shift is not None:
            x = x + self.shift
        for block in self.blocks:
            x = block(x)
        logits = (self.head(x) * self.gain).float()
        return {"loss": nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class Wrapper(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, labels):
        return self.lm(input_ids=input_ids, labels=labels)


def gpt2(features=("tied",)):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropout = 0.1 if "dropout" in features else 0.0
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=11,
        n_embd=10,
        n_inner=19,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        tie_word_embeddings="tied" in features,
    )
    model = GPT2LMHeadModel(config)
    if "frozen" in features:
        model.transformer.h[1].mlp.c_fc.requires_grad_(False)
    if "frozen_embedding" in features:
        model.transformer.wte.requires_grad_(False)
    return model


def make_model(kind="tiny", features=("tied",)):
    if unknown := set(features) - FEATURES:
        raise ValueError(f"unknown features: {sorted(unknown)}")
    model = {"tiny": TinyLM, "gpt2": gpt2}[kind](features)
    return Wrapper(model) if "wrapped" in features else model


def make_dataset(recipe):
    shape = (recipe.epoch_steps * recipe.global_batch, LENGTH)
    rows = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def optimizer_class(recipe):
    from deepspeed.ops import adam

    return getattr(adam if recipe.optimizer in ("FusedAdam", "DeepSpeedCPUAdam") else torch.optim, recipe.optimizer)


def make_optimizer(model, recipe):
    """Each group has its own settings, so that a mix-up between groups shows."""
    params = [param for param in model.parameters() if param.requires_grad]
    matrices = [param for param in params if len(getattr(param, "ds_shape", param.shape)) > 1]
    rest = [param for param in params if len(getattr(param, "ds_shape", param.shape)) <= 1]
    members = {1: [params], 2: [matrices, rest], 3: [matrices, rest[1:], rest[:1]]}[recipe.groups]
    settings = [{"weight_decay": WEIGHT_DECAY}, {"weight_decay": 0.0, "lr": 0.02}, {"weight_decay": 0.05}]
    groups = [{"params": group, **setting} for group, setting in zip(members, settings, strict=False)]
    return optimizer_class(recipe)(groups, lr=LEARNING_RATE, **recipe.optimizer_options)


def make_scheduler(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))
