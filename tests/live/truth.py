"""Ground truth, read from a live engine's memory and never from a file. Its tensors are on the CPU."""

from dataclasses import dataclass, fields

import torch
import torch.distributed as dist


@dataclass(frozen=True, repr=False)
class Truth:
    """Whole tensors by parameter name, the same whatever the stage or world size. A tied parameter appears once."""

    masters: dict  # trainable parameters, in fp32
    state: dict  # name -> {"exp_avg": tensor, ...}; empty before the optimizer has any
    live: dict  # trainable parameters as the forward pass sees them
    frozen: dict
    buffers: dict  # the persistent ones
    tied: dict  # alias -> the name used above
    counters: dict
    groups: list  # each parameter group's settings

    @property
    def weights(self):
        """What an export holds, aliases included. Frozen parameters and buffers keep their live dtype."""
        weights = self.masters | self.frozen | self.buffers
        return weights | {alias: weights[name] for alias, name in self.tied.items()}

    def differences(self, other, *, ignore=()):
        """The places where two truths differ, such as ``state/gain/exp_avg``. ``ignore`` lists prefixes to skip."""
        mine, theirs = ({part.name: getattr(truth, part.name) for part in fields(truth)} for truth in (self, other))
        return [place for place in differences(mine, theirs) if not place.startswith(tuple(ignore))]


def differences(a, b, place=""):
    """Compare nested dicts and lists. Tensors must agree in dtype, shape and every bit."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        found = []
        for key in a | b:
            below = f"{place}/{key}".removeprefix("/")
            found += differences(a[key], b[key], below) if key in a and key in b else [f"{below}: on one side only"]
        return found
    if torch.is_tensor(a) and torch.is_tensor(b):
        same = a.dtype == b.dtype and a.shape == b.shape and torch.equal(_bits(a), _bits(b))
        return [] if same else [place]
    return [] if a == b else [f"{place}: {a} != {b}"]


def read_truth(engine):
    """Collective: every rank must call it, between steps. Covers data-parallel stages 0 to 3."""
    module, optimizer = engine.module, engine.basic_optimizer
    live = _live_values(module)
    trainable = {name: param for name, param in module.named_parameters() if param.requires_grad}
    keys = {key for state in optimizer.state.values() for key, value in state.items() if getattr(value, "ndim", 0)}
    values = {key: _master_values(engine, trainable, key) for key in ["fp32", *sorted(keys)]}
    masters = values.pop("fp32")
    first = {id(param): name for name, param in module.named_parameters()}
    aliases = module.named_parameters(remove_duplicate=False)
    persistent = module.state_dict().keys()
    return Truth(
        masters=masters,
        state={name: {key: values[key][name] for key in values} for name in trainable if values},
        live={name: live[name] for name in trainable},
        frozen={name: value for name, value in live.items() if name not in trainable},
        buffers={name: _copy(buffer) for name, buffer in module.named_buffers() if name in persistent},
        tied={name: first[id(param)] for name, param in aliases if first[id(param)] != name},
        counters=_counters(engine),
        groups=[{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups],
    )


def _copy(tensor):
    return tensor.detach().to("cpu", copy=True)


def _bits(tensor):
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8)


def _counters(engine):
    optimizer = engine.basic_optimizer
    steps = [int(holder["step"]) for holder in [*optimizer.state.values(), *optimizer.param_groups] if "step" in holder]
    return {
        "step": engine.global_steps,
        "samples": engine.global_samples,
        "skipped_steps": engine.skipped_steps,
        "optimizer_step": max(steps, default=None),
        "loss_scale": engine.optimizer.cur_scale if engine.fp16_enabled() else None,
    }


def _live_values(module):
    """Stage 3 slices are joined here: DeepSpeed's own gather would change which parameters it holds in memory."""
    params = dict(module.named_parameters())
    slices = {name: _copy(param.ds_tensor) for name, param in params.items() if hasattr(param, "ds_id")}
    ranks = _gather(slices) if slices else []
    return {
        name: torch.cat([rank[name] for rank in ranks])[: param.ds_numel].view(param.ds_shape).clone()
        if name in slices
        else _copy(param)
        for name, param in params.items()
    }


def _master_values(engine, params, key):
    """The master weight (key ``fp32``) or one optimizer state of each parameter."""
    if hasattr(engine.optimizer, "single_partition_of_fp32_groups"):
        values = _by_address(engine.optimizer, params, key)
    else:
        values = {name: _by_parameter(engine, param, key) for name, param in params.items()}
    return {name: _copy(value).float() for name, value in values.items()}


def _by_address(zero, params, key):
    """Stages 1 and 2. With round_robin_gradients, DeepSpeed's safe_get functions return other parameters' values."""
    masters = zero.single_partition_of_fp32_groups
    ranks = _gather([_copy(master if key == "fp32" else zero.optimizer.state[master][key]) for master in masters])
    flats = [torch.cat(parts) for parts in zip(*ranks, strict=True)]
    group_of = {id(param): index for index, group in enumerate(zero.bit16_groups) for param in group}
    values = {}
    for name, param in params.items():
        group = group_of[id(param)]
        start = (param.data_ptr() - zero.bit16_groups_flat[group].data_ptr()) // param.element_size()
        values[name] = flats[group][start : start + param.numel()].view(param.shape)
    return values


def _by_parameter(engine, param, key):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    wrapper = engine.optimizer
    if hasattr(param, "ds_id") or hasattr(param, "_hp_mapping"):
        if key == "fp32":
            return safe_get_full_fp32_param(param)
        if hasattr(wrapper, "_hp_optimizer_states_linked"):  # linked too early when there are several groups
            wrapper._hp_optimizer_states_linked = False
            wrapper._lazy_init_hp_params_optimizer_state()
        return safe_get_full_optimizer_state(param, key)
    master, start = param, 0  # stage 0: the master copy, if there is one, is in the half-precision wrapper
    for g, group in enumerate(getattr(wrapper, "fp16_groups", [])):
        for i, member in enumerate(group):
            if member is param and hasattr(wrapper, "fp32_groups_flat"):
                master, start = wrapper.fp32_groups_flat[g], sum(before.numel() for before in group[:i])
            elif member is param:
                master = wrapper.fp32_groups[g][i]
    value = master if key == "fp32" else engine.basic_optimizer.state[master][key]
    return value.flatten()[start : start + param.numel()].view(param.shape)


def _gather(value):
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, value)
    return ranks
