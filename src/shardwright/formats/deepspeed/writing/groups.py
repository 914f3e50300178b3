"""The optimizer's parameter groups, freed from the layout that held them and fitted to the job that will load them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.checkpoint.conventions import TRAINER, Framework
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.flat import undo_round_robin
from shardwright.formats.deepspeed.holdings import Holdings, held_shapes, held_tensors
from shardwright.formats.deepspeed.optimizer_files import OptimizerFile
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import as_number, as_view, pickled_tensor
from shardwright.tensors import FP16, FP32, PRECISIONS, DType, Shape, Tensor
from shardwright.transfer.casts import cast

#: Among a group's tensors, the master weights. No optimizer names a state so.
MASTER = ""


@dataclass(frozen=True)
class ParameterGroup:
    """One of the optimizer's groups.

    Attributes:
        shapes: Its parameters, in the order that the script gave them.
        tensors: By MASTER or the state's name, then by parameter. Each of those has one type throughout.
    """

    shapes: dict[str, Shape]
    tensors: dict[str, dict[str, Tensor]]
    settings: dict[str, Any]
    scalars: dict[str, Any]

    def own_scalars(self) -> dict[str, Any]:
        """A copy for one flat buffer. The optimizer adds to `step` in place, so no two buffers may share one."""
        views = {key: as_view(value) for key, value in self.scalars.items()}
        return self.scalars | {key: pickled_tensor(view.tensor()) for key, view in views.items() if view}

    def held(self, holdings: Holdings) -> ParameterGroup:
        """What one rank has of it, under that rank's names. `holdings` must have no two names for one part."""
        tensors = {key: held_tensors(named, holdings) for key, named in self.tensors.items()}
        return replace(self, shapes=held_shapes(self.shapes, holdings), tensors=tensors)


def parameter_groups(contents: ZeroContents, round_robin: bool) -> list[ParameterGroup]:
    """`round_robin` is whether the save was made with it."""
    trained, groups = contents.optimizer, []
    for group in trained.groups:
        names = _before_round_robin(contents, list(group.shapes)) if round_robin else list(group.shapes)
        tensors = {MASTER: {name: trained.masters[name] for name in names}}
        for key in dict.fromkeys(key for name in names for key in trained.state.get(name, ())):
            tensors[key] = {name: trained.state[name][key] for name in names if key in trained.state.get(name, ())}
        for key, by_name in tensors.items():
            if len({tensor.dtype for tensor in by_name.values()}) > 1:
                tensors[key] = {name: cast(tensor, FP32) for name, tensor in by_name.items()}
        groups.append(ParameterGroup({n: group.shapes[n] for n in names}, tensors, group.settings, group.scalars))
    return groups


def _before_round_robin(contents: ZeroContents, names: list[str]) -> list[str]:
    """Experts were dealt among the holders of their share alone. Numbered ones are listed share after share."""
    layer = contents.experts.of(names[0]) if names else None
    if layer is None:
        return undo_round_robin(names, contents.world_size)
    count, ranks = len(names) // (1 if layer.stacked else layer.degree), contents.world_size // layer.degree
    return [name for at in range(0, len(names), count) for name in undo_round_robin(names[at : at + count], ranks)]


def parameter_types(contents: ZeroContents) -> dict[str, DType]:
    """Each trained parameter's type in the model."""
    views = contents.model.views
    return {name: views[name].dtype for name in contents.optimizer.masters if name in views}


def precision_of(contents: ZeroContents) -> DType:
    """The job's precision. Frozen parameters may be narrower, and under `zero.Init` trained ones may be wider."""
    model, types = contents.model, set(parameter_types(contents).values())
    if any(model.config(key, "enabled") is True for key in ("bf16", "bfloat16", "fp16")):
        return model.precision
    if types == {FP32} and contents.optimizer.wrapper.get("dynamic_loss_scale") is True:
        return FP16
    return types.pop() if len(types) == 1 and types <= set(PRECISIONS.values()) else model.precision


def plain_dict(value: Any) -> Any:
    """Nested dicts of any class as plain ones."""
    return {key: plain_dict(each) for key, each in as_dict(value).items()} if is_dict(value) else value


Order = list[list[str]]  # each group's names


def used_round_robin(contents: ZeroContents, ranks: Iterable[OptimizerFile], configured: bool | None) -> bool:
    """`configured` is what the saved config says, if there is one. `ranks` are read only as far as is needed.

    The evidence, strongest first: the slice maps, the config, and the order of the model's own parameters.
    """
    if contents.stage == 3 or contents.layout == "bf16":
        return False
    if configured and may_ignore_round_robin(contents, contents.stage):
        configured = None
    flat = [list(group.shapes) for group in contents.optimizer.groups]
    orders = {False: flat, True: [_before_round_robin(contents, names) for names in flat]}
    if orders[False] == orders[True]:
        return bool(configured)
    if len(possible := _by_slice_maps(contents, ranks, orders)) == 1:
        return possible[0]
    if possible and configured is not None and contents.model.release >= (0, 4, 4):  # earlier ones had no setting
        return configured
    model = list(contents.weights.tensors)
    if len(possible := [used for used in possible if all(_within(names, model) for names in orders[used])]) == 1:
        return possible[0]
    raise UnsupportedError(
        "does not show whether round_robin_gradients reordered its parameters, and a wrong guess would scramble them",
        file=contents.model.path,
        advice="Resume it with the config passed to DeepSpeed as a dict, not a path, and reshard that job's next save.",
    )


def may_ignore_round_robin(contents: ZeroContents, stage: int) -> bool:
    """At stage 1 the engine used to switch the setting off. The bound is a late one, to be safe."""
    return stage == 1 and contents.model.release < (0, 12)


def _by_slice_maps(contents: ZeroContents, ranks: Iterable[OptimizerFile], orders: dict[bool, Order]) -> list[bool]:
    """The maps ignore round robin, so rank after rank they name the parameters in the optimizer's own order.

    With gaps between the parameters the maps do follow it, and then only the order within one rank tells.
    """
    possible, groups = [False, True], contents.optimizer.groups
    seen: list[dict[str, None]] = [{} for _ in groups]
    for file in ranks:
        maps = file.wrapper.get("param_slice_mappings")
        if not isinstance(maps, list) or len(maps) != len(groups):
            break
        gaps = file.wrapper.get("param_alignment_paddings") or [()] * len(groups)
        for index, group in enumerate(groups):
            names = dict.fromkeys(name for name in as_dict(maps[index]) if math.prod(group.shapes.get(name, (0,))))
            seen[index] = names if any(gaps[index]) else seen[index] | names
            possible = [used for used in possible if _within(seen[index], orders[used][index])]
        if len(possible) < 2:
            break
    return possible


def _within(names: Iterable[str], order: Sequence[str]) -> bool:
    """Whether the names come in this order."""
    left = iter(order)
    return all(name in left for name in names)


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
    if framework is TRAINER and groups > 1 and "optimizer" in new - old:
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


def offloads_optimizer(config: DeepSpeedConfig) -> bool:
    device = config.get("zero_optimization.offload_optimizer.device")
    return device in ("cpu", "nvme") or config.flag("zero_optimization.cpu_offload") is True
