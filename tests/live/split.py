"""Real pipeline and AutoTP jobs, and their truth as that of the whole model."""

import itertools
import re
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright
from tests.live.experts import GLOBAL_BATCH, _by_decay, _gather, _optimized, _working, tokens
from tests.live.models import VOCAB, WIDTH, Block
from tests.live.truth import Truth, _counters

_KEYS = ("fp32", "exp_avg", "exp_avg_sq")
_MICRO = 3


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One job. `optimizer` is "config", or "script" for one with two groups. `frozen` is a pattern for names."""

    stage: int = 1
    dtype: str = "fp32"
    optimizer: str = "script"
    zero: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    frozen: str | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def config(self, world_size):
        accumulation = GLOBAL_BATCH // (_MICRO * world_size // self.degree) or 1
        micro = GLOBAL_BATCH // (accumulation * world_size // self.degree)
        config = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": accumulation}
        config |= {"zero_optimization": {"stage": self.stage, "reduce_bucket_size": 10_000} | self.zero}
        config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
        config |= {"bf16": {"enabled": self.dtype == "bf16"}}
        config |= {"fp16": {"enabled": self.dtype == "fp16", "initial_scale_power": 8, "loss_scale_window": 2}}
        if self.optimizer == "config":
            config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}}
        return config | self.settings

    def start(self, seed=0):
        import deepspeed

        torch.manual_seed(seed)
        model = self.model(seed)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (self.frozen and re.search(self.frozen, name)))
        given = {}
        if self.optimizer == "script":
            groups = [group | {"lr": 0.02 - group["weight_decay"] / 10} for group in _by_decay(model)]
            given["optimizer"] = torch.optim.AdamW(groups, eps=1e-4)
        return deepspeed.initialize(
            model=model,
            lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10),
            config=self.config(dist.get_world_size()),
            **given,
        )[0]

    def truth(self, engine):
        """Collective."""
        module = engine.module
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        state = {k: self.whole(engine, {n: _optimized(engine, p, k) for n, p in trained.items()}) for k in _KEYS}
        masters = state.pop("fp32")
        live = self.whole(engine, {name: _working(p) for name, p in module.named_parameters()})
        groups = {(group["lr"], group["weight_decay"]) for group in engine.basic_optimizer.param_groups}
        counters = _counters(engine) | {"samples": engine.global_samples * GLOBAL_BATCH // engine.train_batch_size()}
        assert all(each == counters for each in _gather(counters))
        return Truth(
            masters=masters,
            state={name: {key: state[key][name] for key in state} for name in masters},
            live={name: live[name] for name in masters},
            frozen={name: value for name, value in live.items() if name not in masters},
            buffers=self.whole(engine, {n: b.clone() for n, b in module.named_buffers() if n in module.state_dict()}),
            tied={},
            counters=counters,
            groups=sorted(set().union(*_gather(groups))),
        )


def _micro_batches(engine):
    own = tokens(engine.global_steps).chunk(engine.dp_world_size)[dist.get_rank(engine.data_parallel_group)]
    return own.chunk(engine.gradient_accumulation_steps())


def _loss(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class Embedding(nn.Embedding):
    """Given activations, it is the head. Only the embedding uses `shift`, and with `biased` both use `bias`."""

    def __init__(self, biased):
        super().__init__(VOCAB, WIDTH)
        self.shift, self.bias = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.bias = self.bias if biased else None
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, x):
        bias = 0 if self.bias is None else self.bias
        if x.is_floating_point():
            return nn.functional.linear(x + bias, self.weight) * self.scale + 0 * self.shift.sum()
        return super().forward(x) + self.shift + bias


class Noisy(Block):
    def __init__(self):
        super().__init__(0)
        self.register_buffer("noise", torch.randn(WIDTH) / 10)

    def forward(self, x):
        return super().forward(x) + self.noise.to(x.dtype)


@dataclass(frozen=True)
class Pipeline(Setup):
    """Seven layers: an embedding, blocks, `middle`, and the tied head, which has no file if it has a `forward_fn`."""

    parts: tuple = (0, 4, 7)
    forward_fn: bool = True
    middle: object = nn.Tanh
    biased: bool = False

    @property
    def degree(self):
        return len(self.parts) - 1

    def model(self, seed):
        from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

        class Cut(PipelineModule):
            def _partition_layers(module, method):
                module.parts = list(self.parts)
                module._set_bounds(*self.parts[module.stage_id : module.stage_id + 2])

        head = {"forward_fn": lambda embedding, x: embedding(x)} if self.forward_fn else {}
        layers = [TiedLayerSpec("embed", Embedding, self.biased), LayerSpec(Block, 0), LayerSpec(Noisy)]
        layers += [LayerSpec(self.middle) if isinstance(self.middle, type) else self.middle]
        layers += [LayerSpec(Block, 0), LayerSpec(Block, 0), TiedLayerSpec("embed", Embedding, self.biased, **head)]
        return Cut(layers, self.degree, loss_fn=_loss, seed_layers=True, base_seed=100 * seed)

    def step(self, engine):
        return engine.train_batch((each[:, :-1], each[:, 1:]) for each in _micro_batches(engine)).item()

    def whole(self, engine, tensors):
        """A tied module is the first stage's. The others' `weight` must be the same."""
        whole = {}
        for name, value in itertools.chain(*map(dict.items, _gather(tensors, engine.mpu.get_pipe_parallel_group()))):
            first = whole.setdefault(name, value)
            if name.endswith("weight"):
                torch.testing.assert_close(value, first)
        return whole


_TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class AutoTP(Setup):
    """A language model of this type, with `sizes` in its config. `section` is the rest of `tensor_parallel`."""

    kind: str = "llama"
    degree: int = 2
    sizes: dict = field(default_factory=dict)
    section: dict = field(default_factory=dict)

    @property
    def text(self):
        return _TEXT | {"initializer_range": 0.2} | self.sizes

    def config(self, world_size):
        section = {"tensor_parallel": {"autotp_size": self.degree} | self.section} if self.degree > 1 else {}
        return super().config(world_size) | section

    def model(self, seed):
        from transformers import AutoConfig, AutoModelForCausalLM

        forget_groups()
        config = AutoConfig.for_model(self.kind, **self.text)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def step(self, engine):
        losses = []
        for each in _micro_batches(engine):
            loss = engine(input_ids=each, labels=each, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        return sum(map(sum, _gather(losses))) / len(losses) / dist.get_world_size()

    def whole(self, engine, tensors):
        """Each layer of DeepSpeed's joins its own slices."""
        whole = {}
        for name, value in tensors.items():
            path, _, kind = name.rpartition(".")
            layer, value = engine.module.get_submodule(path), nn.Parameter(value.clone(), requires_grad=False)
            if getattr(getattr(layer, kind), "tensor_model_parallel", False):
                layer.gather_params([value] if kind == "weight" else [None, value])
            whole[name] = value.data
        return whole


def forget_groups():
    """DeepSpeed would keep the degree of this process's last engine."""
    from deepspeed.module_inject.layers import set_autotp_mode
    from deepspeed.utils import groups

    set_autotp_mode(training=False)
    for name in ("mpu", "_DATA_PARALLEL_GROUP", "_MODEL_PARALLEL_GROUP", "_TENSOR_MODEL_PARALLEL_GROUP"):
        setattr(groups, name, None)


def unbroken(setups):
    """For each: the truth at its save, and the losses that follow."""
    found = {}
    for name, setup in setups.items():
        engine = setup.start()
        for _ in range(3):
            setup.step(engine)
        engine.save_checkpoint(name, client_state={"mine": engine.mpu.get_model_parallel_rank() if engine.mpu else 0})
        if hasattr(engine.module, "config") and dist.get_rank() == 0:
            engine.module.config.save_pretrained(name)
        found[name] = setup.truth(engine), [setup.step(engine) for _ in range(2)]
    return found


def resumed(moves, runs):
    """Each move is the name of a run, the new job, and what `reshard` is told, or None if only `attach` can do it."""
    ranks = dist.get_world_size()
    for number, (name, setup, options) in enumerate(moves):
        out, (truth, losses) = f"{name}-{ranks}-{number}", runs[name]
        if dist.get_rank() == 0 and options is not None:
            config = {"config": setup.config(ranks)} if options.get("config") else {}
            shardwright.reshard(name, out, world_size=ranks, force=True, **options | config)
        dist.barrier()
        for folder in [out] * (options is not None) + [name]:
            engine = setup.start(seed=1)
            if folder == name:
                shardwright.attach(engine)
            _, client_state = engine.load_checkpoint(folder)
            assert setup.truth(engine).differences(truth) == [], (folder, setup)
            if isinstance(setup, Pipeline) and options == {}:
                assert client_state["mine"] == engine.stage_id
            close = pytest.approx(losses, rel=1e-5 if setup.dtype == "fp32" else 2e-2)
            assert [setup.step(engine) for _ in range(2)] == close, (folder, setup)
