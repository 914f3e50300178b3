"""A small real training job, for the self-test. What it reports comes from DeepSpeed's own calls, not our readers."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from shardwright.launch.ds_config import AUTO, DeepSpeedConfig

_VOCABULARY, _WIDTH, _HIDDEN = 251, 66, 134
#: These would write elsewhere, log in to a service, or ask for more of a model than ours has.
_LEFT_OUT = (
    *("train_batch_size", "scheduler", "tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "autotuning"),
    *("elasticity", "tensor_parallel", "sequence_parallel_size", "pipeline", "hybrid_engine", "steps_per_print"),
    *("monitor_config", "expert_parallel", "data_efficiency", "curriculum_learning", "progressive_layer_drop"),
    *("zero_optimization.mics_shard_size", "zero_optimization.mics_hierarchical_params_gather"),
)


def join() -> Any:
    """Start the process group on the best backend there is, and return this rank's device."""
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
        deepspeed.init_distributed("gloo")
        return torch.device("cpu")
    # DeepSpeed takes the GPU of this number, and `srun --gpus-per-task` shows each rank only its own.
    os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % accelerator.device_count())
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed()
    return torch.device(accelerator.current_device_name())


def left_out(given: DeepSpeedConfig) -> list[str]:
    """The user's settings that the trial does without."""
    return [key for key in _LEFT_OUT if given.get(key) not in (AUTO, None)]


def trial_config(given: DeepSpeedConfig | None) -> dict[str, Any]:
    """The user's settings, or else ZeRO-3. "auto" means stage 3, a 16-bit type, and otherwise DeepSpeed's default."""

    def settled(values: Mapping[str, Any]) -> dict[str, Any]:
        return {k: settled(v) if isinstance(v, Mapping) else v for k, v in values.items() if v not in (AUTO, None)}

    given = given or DeepSpeedConfig({"zero_optimization": {"stage": AUTO}, "bf16": {"enabled": AUTO}})
    config = {key: value for key, value in settled(given.values).items() if key not in _LEFT_OUT}
    zero = config["zero_optimization"] if isinstance(config.get("zero_optimization"), dict) else {}
    zero = {key: value for key, value in zero.items() if f"zero_optimization.{key}" not in _LEFT_OUT}
    config["zero_optimization"] = zero | {"stage": 3 if given.stage == AUTO else given.stage or 0}
    if (precision := given.precision) == AUTO:
        precision = "bf16" if given.bf16 == AUTO and get_accelerator().is_bf16_supported() else "fp16"
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if precision in ("bf16", "fp16"):
        config.setdefault(precision, {})["enabled"] = True
    if precision == "fp16":
        config["fp16"]["initial_scale_power"] = 8  # or the few steps would all be skipped
    offloads = config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
    if offloads and config.get("zero_force_ds_cpu_optimizer", True):
        config.setdefault("optimizer", {"type": "AdamW"})
    if "optimizer" in config:
        config["optimizer"].setdefault("params", {})["lr"] = 0.01
    return config | {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "zero_allow_untested_optimizer": True,
    }


def at_another_stage(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings at stage 2 or 3. Without ZeRO, or with NVMe offload, a job keeps its stage."""
    other = copy.deepcopy(dict(config))
    zero = other["zero_optimization"]
    if zero["stage"] and not any(
        zero.get(key, {}).get("device") == "nvme" for key in ("offload_optimizer", "offload_param")
    ):
        zero.pop("offload_param", None)
        zero["stage"] = 2 if zero["stage"] == 3 else 3
    return other


class Trial:
    """An engine around a tiny language model with a tied head, on data that depends only on the step and the rank."""

    def __init__(self, config: Mapping[str, Any], seed: int) -> None:
        torch.manual_seed(seed)
        self.stage = int(config["zero_optimization"]["stage"])
        self._round_robin = bool(config["zero_optimization"].get("round_robin_gradients")) and self.stage < 3
        nn = torch.nn
        layers = nn.Embedding(_VOCABULARY, _WIDTH), nn.Linear(_WIDTH, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, _WIDTH)
        model = nn.Sequential(*layers, nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY, bias=False))
        model[-1].weight = model[0].weight
        optimizer = None if "optimizer" in config else torch.optim.AdamW(model.parameters(), lr=0.01)
        self.engine, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), optimizer=optimizer, config=copy.deepcopy(config)
        )

    def train(self, steps: int) -> list[float]:
        """This rank's losses."""
        engine, losses = self.engine, []
        for _ in range(steps):
            draw = torch.Generator().manual_seed(engine.global_steps * dist.get_world_size() + dist.get_rank())
            tokens = torch.randint(_VOCABULARY, (2, 17), generator=draw).to(engine.device)
            loss = torch.nn.functional.cross_entropy(
                engine(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten()
            )
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        return losses

    def weights(self) -> dict[str, Any]:
        """Collective. Those that the forward pass uses."""
        named = dict(self.engine.module.named_parameters())
        with deepspeed.zero.GatheredParameters(list(named.values())):
            return {name: parameter.detach().to("cpu", copy=True) for name, parameter in named.items()}

    def optimizer_state(self) -> dict[str, Any]:
        """Collective. Masters and Adam's first moments, by name. Empty where DeepSpeed cannot fetch them soundly."""
        state = {}
        for name, parameter in self.engine.module.named_parameters() if self.stage and not self._round_robin else ():
            state[name] = safe_get_full_fp32_param(parameter)
            with contextlib.suppress(KeyError, ValueError):  # another kind of optimizer
                state[f"exp_avg/{name}"] = safe_get_full_optimizer_state(parameter, "exp_avg")
        return {name: value.detach().to("cpu", copy=True) for name, value in state.items() if value is not None}
