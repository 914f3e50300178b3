"""Real jobs with experts, DeepSpeed MoE's or AutoEP's, and their truth as that of the whole model."""

import re
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import nn

from tests.live.models import VOCAB, WIDTH
from tests.live.truth import Truth, _by_parameter, _counters

EXPERTS, GLOBAL_BATCH = 4, 12
_TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 6, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "experts_implementation": "eager"}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 6}
_DEEPSEEK = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 6, "n_shared_experts": 1, "n_group": 1}
_DEEPSEEK |= {"topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 4, "q_lora_rank": 4, "v_head_dim": 4}
_DEEPSEEK |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_SHARED = {"shared_expert_intermediate_size": 5}
#: By model type: the class, the rest of its config, and DeepSpeed's preset for it.
FAMILIES = {
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": EXPERTS}, "mixtral"),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _QWEN | _SHARED, "qwen3_moe"),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _QWEN | {"tie_word_embeddings": True}, "qwen3_moe"),
    "qwen3_5_moe_text": (
        "Qwen3_5MoeForCausalLM",
        _QWEN | _SHARED | {"head_dim": 8, "layer_types": ["full_attention"] * 2},
        "qwen3_5_moe",
    ),
    "deepseek_v2": ("DeepseekV2ForCausalLM", _DEEPSEEK, "deepseek_v2"),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DEEPSEEK, "deepseek_v3"),
    "minimax_m3_vl_text": (
        "MiniMaxM3VLForCausalLM",
        {"num_local_experts": EXPERTS, "head_dim": 8, "rotary_dim": 4, "shared_intermediate_size": 5},
        "minimax_m3",
    ),
}


@dataclass(frozen=True)
class Setup:
    """One job. `model` is "moe" for DeepSpeed's own layers, or a model type, which has no AutoEP without a `degree`.

    `optimizer` is "config", "flat" or "listed" for that with a list of parameters or of groups, or "script". `layers`
    has the arguments of each of DeepSpeed's own layers, where they are not the usual ones.
    """

    model: str
    stage: int
    degree: int | None
    dtype: str = "fp32"
    optimizer: str = "config"
    zero: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    frozen: str | None = None
    zero_init: bool = False
    layers: tuple = ({}, {})

    def but(self, **changes):
        return replace(self, **changes)

    def config(self, world_size):
        config = {"train_micro_batch_size_per_gpu": GLOBAL_BATCH // world_size, "gradient_clipping": 0.0}
        config |= {"zero_optimization": {"stage": self.stage, "reduce_bucket_size": 10_000} | self.zero}
        config |= {"zero_allow_untested_optimizer": True, "bf16": {"enabled": self.dtype == "bf16"}}
        config["fp16"] = {"enabled": self.dtype == "fp16", "initial_scale_power": 6, "loss_scale_window": 1}
        if self.optimizer != "script":
            config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}}
        if self.degree and self.model != "moe":
            preset = {"preset_model": FAMILIES[self.model][2], "use_grouped_mm": False}
            config["expert_parallel"] = {"enabled": True, "autoep_size": self.degree} | preset
        return config | self.settings


class MoeModel(nn.Module):
    """MoE layers, between an embedding and a head that is tied to it."""

    def __init__(self, degree, layers):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        usual = {"num_experts": EXPERTS, "ep_size": degree, "use_rts": False, "drop_tokens": False}
        self.layers = nn.ModuleList(MoE(WIDTH, expert, **usual | each) for each in layers)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)[0]
        return self.head(x)


def built(model_type):
    import transformers

    name, settings, _ = FAMILIES[model_type]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_TEXT | settings))
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    return model


def forget_groups():
    """DeepSpeed would keep the process groups of this process's last engine."""
    from deepspeed.utils import groups

    for name, value in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(value, dict):
            value.clear()


def start(setup, seed=0):
    """An engine. Its weights depend on the seed, and each rank's experts differ."""
    import deepspeed

    forget_groups()
    torch.manual_seed(seed)
    config = setup.config(dist.get_world_size())
    if setup.zero_init:
        built(setup.model)  # a class that is first imported under zero.Init loses its decorators
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=setup.zero_init):
        model = MoeModel(setup.degree, setup.layers) if setup.model == "moe" else built(setup.model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (setup.frozen and re.search(setup.frozen, name)))
        if setup.zero_init:  # under which transformers leaves the memory as it finds it
            parameter.ds_tensor.normal_(std=0.3)
        if "deepspeed_experts" in name:
            parameter.data.normal_(std=0.3).add_(dist.get_rank() / 100)
    given = {}
    if setup.optimizer == "script":
        given["optimizer"] = torch.optim.AdamW(_by_decay(model), lr=0.01, eps=1e-4)
    elif setup.optimizer == "flat":
        given["model_parameters"] = list(model.parameters())
    elif setup.optimizer == "listed":
        given["model_parameters"] = _by_decay(model)
    return deepspeed.initialize(
        model=model,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10),
        config=config,
        **given,
    )[0]


def _by_decay(model):
    def axes(parameter):
        return len(getattr(parameter, "ds_shape", parameter.shape))

    return [
        {"name": f"decay {decay}", "weight_decay": decay, "params": [p for p in model.parameters() if wanted(p)]}
        for decay, wanted in ((0.1, lambda p: axes(p) > 1), (0.0, lambda p: axes(p) < 2))
    ]


def tokens(step):
    return torch.randint(VOCAB, (GLOBAL_BATCH, 7), generator=torch.Generator().manual_seed(step))


def logits(model, given):
    inner = getattr(model, "module", model)
    return model(given) if isinstance(inner, MoeModel) else model(input_ids=given, use_cache=False).logits


def train(engine, steps):
    """The losses over the global batch, which is the same for any number of ranks."""
    losses = []
    for _ in range(steps):
        mine = tokens(engine.global_steps).chunk(dist.get_world_size())[dist.get_rank()]
        loss = nn.functional.cross_entropy(logits(engine, mine[:, :-1]).float().flatten(0, 1), mine[:, 1:].flatten())
        engine.backward(loss)
        engine.step()
        losses.append(sum(_gather(loss.item())) / dist.get_world_size())
    return losses


def whole_truth(engine):
    """Collective. It has every expert, under the names of the model as its class builds it."""
    module = engine.module
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    state = {key: _whole(engine, {n: _optimized(engine, p, key) for n, p in trained.items()}) for key in _KEYS}
    masters = state.pop("fp32")
    live = _whole(engine, {name: _working(p) for name, p in module.named_parameters()})
    return Truth(
        masters=masters,
        state={name: {key: state[key][name] for key in state} for name in masters},
        live={name: live[name] for name in masters},
        frozen={name: value for name, value in live.items() if name not in masters},
        buffers=_whole(engine, {n: b.clone() for n, b in module.named_buffers() if n in module.state_dict()}),
        tied={},
        counters=_counters(engine),
        groups=sorted({(group["lr"], group["weight_decay"]) for group in engine.basic_optimizer.param_groups}),
    )


_KEYS = ("fp32", "exp_avg", "exp_avg_sq")


def _working(parameter):
    if not hasattr(parameter, "ds_id"):
        return parameter.detach().clone()
    pieces = _gather(parameter.ds_tensor.detach().clone(), parameter.ds_process_group)
    return torch.cat(pieces)[: parameter.ds_numel].view(parameter.ds_shape)


def _optimized(engine, parameter, key):
    zero = engine.optimizer
    if not hasattr(zero, "single_partition_of_fp32_groups"):
        return _by_parameter(engine, parameter, key).detach().float().clone()
    index = next(i for i, group in enumerate(zero.bit16_groups) if any(parameter is each for each in group))
    master = zero.single_partition_of_fp32_groups[index]
    own = master.detach() if key == "fp32" else zero.optimizer.state[master][key]
    flat = own.new_empty(own.numel() * dist.get_world_size(zero.real_dp_process_group[index]))
    dist.all_gather(list(flat.split(own.numel())), own, zero.real_dp_process_group[index])
    at = (parameter.data_ptr() - zero.bit16_groups_flat[index].data_ptr()) // parameter.element_size()
    return flat[at : at + parameter.numel()].view(parameter.shape).clone()


def _whole(engine, tensors):
    if not engine.has_moe_layers:
        return tensors
    by_group, whole = {name: _gather(tensors, group) for name, group in engine.expert_parallel_group.items()}, {}
    shares = next(iter(by_group.values()))
    for name, value in tensors.items():
        if found := re.search(r"(?<=deepspeed_experts\.)\d+", name):
            layer = engine.module.get_submodule(name.partition(".deepspeed_moe")[0])
            for share, held in enumerate(by_group[layer.expert_group_name]):
                number = share * layer.num_local_experts + int(found[0])
                whole[f"{name[: found.start()]}{number}{name[found.end() :]}"] = held[name]
        elif name.endswith(".experts.w1"):
            halves = [torch.cat([held[name[:-2] + half] for held in shares]) for half in ("w1", "w3")]
            whole[f"{name[:-2]}gate_up_proj"] = torch.cat(halves, 1)
        elif name.endswith(".experts.w2"):
            whole[f"{name[:-2]}down_proj"] = torch.cat([held[name] for held in shares])
        elif not name.endswith(".experts.w3"):
            own = re.sub(r"router\.(gate\.)?", "gate.", name)
            qwen = "qwen" in type(engine.module).__name__.lower()
            whole[own.replace("shared_experts", "shared_expert") if qwen else own] = value
    return whole


def _gather(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
