"""What a new config does to the optimizer and the scheduler, whose saved state replaces the job's own."""

from __future__ import annotations

from dataclasses import replace

from shardwright.containers.pickled_tensors import as_number
from shardwright.errors import UnsupportedError
from shardwright.layouts.writing.state import ParameterGroup
from shardwright.operations.reshard.settings import offloads_optimizer
from shardwright.runs.ds_config import DeepSpeedConfig
from shardwright.runs.health.framework_files import Framework


def fitted(groups: list[ParameterGroup], config: DeepSpeedConfig | None) -> list[ParameterGroup]:
    """The groups as a job with this config can step them. torch's Adam takes either form."""
    return [_for_deepspeeds_adam(group) for group in groups] if config and _brings_own_adam(config) else groups


def _brings_own_adam(config: DeepSpeedConfig) -> bool:
    """With offload, Accelerate and Trainer swap the script's Adam for DeepSpeedCPUAdam unasked."""
    if (kind := config.get("optimizer.type")) is not None:
        return str(kind).lower() in ("adam", "adamw") and config.flag("optimizer.params.torch_adam") is not True
    return offloads_optimizer(config) and config.flag("zero_force_ds_cpu_optimizer") is not False


def _for_deepspeeds_adam(group: ParameterGroup) -> ParameterGroup:
    """FusedAdam and DeepSpeedCPUAdam need `bias_correction`, and a whole `step` beside the moments."""
    if "betas" not in group.settings:
        return group
    step = as_number(group.scalars.get("step", group.settings.get("step")))
    counted = {"step": int(step)} if step is not None and "exp_avg" in group.tensors else {}
    return replace(group, settings={"bias_correction": True} | group.settings, scalars=group.scalars | counted)


def handovers(groups: int, saved: DeepSpeedConfig, config: DeepSpeedConfig, framework: Framework) -> list[str]:
    """Notes on an optimizer or scheduler that passes between the script and the config."""
    old, new = ({name for name in ("optimizer", "scheduler") if each.get(name) is not None} for each in (saved, config))
    if framework == "Trainer" and groups > 1 and "optimizer" in new - old:
        raise UnsupportedError(
            f"names an optimizer, so Trainer would make one parameter group, and the checkpoint has {groups}",
            file=config.path,
            advice="Take the optimizer section out. Offload works without it.",
            code="config",
        )
    needs = {
        "optimizer": "the same kind of optimizer with the same groups",
        "scheduler": "a scheduler of the same class",
    }
    return [
        f"Only the {'new' if name in new else 'old'} job's config names the {name}. Its saved state fits only {need}."
        for name, need in needs.items()
        if name in old ^ new
    ]
