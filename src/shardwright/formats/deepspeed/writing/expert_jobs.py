"""The new job of a save that has experts, or is to get them: its layers, its optimizer's groups and its settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.conventions import ACCELERATE, TRAINER
from shardwright.checkpoint.degrees import Parallel
from shardwright.checkpoint.write_plan import WriteRequest
from shardwright.errors import UnsupportedError, UsageError
from shardwright.formats.deepspeed import autoep, replacing
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.expert_layers import DATA_FIRST, ExpertLayers
from shardwright.formats.deepspeed.muon import uses_muon
from shardwright.formats.deepspeed.writing import autoep_groups, expert_groups
from shardwright.formats.deepspeed.writing.expert_groups import Numbered, UnknownGroupingError
from shardwright.formats.deepspeed.writing.experts import ExpertPlacement
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.placement import ATTACH, Placement
from shardwright.formats.deepspeed.writing.target import DEFAULT_SUB_GROUP_SIZE, TargetJob, saved_config
from shardwright.huggingface.moe_blocks import EXPERTS_FIRST, MoeBlocks
from shardwright.serialization.inert import as_dict
from shardwright.text import pluralize

_SECTION = "expert_parallel"
#: DeepSpeed's name for the one group that it makes of a script's parameters.
_DENSE = "dense-params"


def concerns_experts(contents: ZeroContents, request: WriteRequest) -> bool:
    return "experts" in contents.kinds or (request.degrees.expert or 1) > 1 or _configures_autoep(request)


def _configures_autoep(request: WriteRequest) -> bool:
    return request.config is not None and request.config.flag(f"{_SECTION}.enabled") is True


def expert_placement(
    contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, request: WriteRequest
) -> Placement:
    """A config says whether the new job has AutoEP. Without one, a degree of 1 means that it has none."""
    had, asked = contents.experts.stacked, request.degrees.expert
    if request.config:
        wants = _configures_autoep(request)
        if not wants and (asked or 1) > 1 and (had or not contents.experts):
            cause = f"has no {_SECTION} section that is enabled, and --expert-parallel is {asked}"
            raise UsageError(cause, file=request.config.path, advice="Add the section, or leave out the option.")
    else:
        wants = had if asked is None else asked > 1 and (had or not contents.experts)
    try:
        if had != wants and uses_muon(contents.optimizer.groups):
            raise UnknownGroupingError("Muon chooses its own parameters, and AutoEP's are other matrices")
        if had and not wants:
            return _plain(contents, groups, job, request)
        return _split(contents, groups, job, request, gains=wants and not had)
    except UnknownGroupingError as error:
        cause = f"does not show where the new job's optimizer will have each parameter: {error}"
        raise UnsupportedError(cause, file=contents.model.path.parent, advice=ATTACH) from error


def _split(
    old: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, request: WriteRequest, *, gains: bool
) -> Placement:
    settings, limit = as_dict(job.config.get(_SECTION)), expert_groups.size_limit(groups, old.experts)
    numbered: list[Numbered] = [*enumerate(groups)]
    # DeepSpeed parts the experts from the rest if it makes the optimizer. Below stage 3 every job must.
    parts, contents, keep = job.stage < 3 or "optimizer" in job.config, old, []
    listed, zero_init = _lists_its_parameters(old, groups, request), _under_zero_init(old)
    if gains:
        contents, blocks = _gaining(old, settings)
        listed = _stated_or_known(request, listed or not parts, old)
        numbered = autoep_groups.with_autoep(numbered, blocks, contents.weights.tensors, listed)
        keep.append(_LISTED if listed else _UNLISTED)
    elif zero_init and job.stage < 3 and not listed and "optimizer" in job.config:
        raise UnknownGroupingError("under zero.Init, the routers were saved apart from the rest of their group")
    if zero_init is None:  # at stage 3, these two have from_pretrained build the model so
        zero_init = request.framework in (TRAINER, ACCELERATE)
    if job.stage == 3 and contents.experts.stacked:
        keep.append(_ZERO_INIT if zero_init else _NO_ZERO_INIT)
    layers = _at_degree(contents, request.degrees.expert)
    if layers != old.experts and not gains:
        joined = expert_groups.rejoined(groups, old.experts, limit)
        numbered = [(number, expert_groups.in_model_order(group, old.experts)) for number, group in joined]
    regroups = layers != old.experts
    if parts and (separate := expert_groups.apart(numbered, layers)) != numbered:
        numbered, regroups = separate, True
        keep.append("the experts in optimizer groups of their own, as DeepSpeed makes them for a config's optimizer")
    if regroups:
        numbered = expert_groups.limited(numbered, layers, limit)
        numbered = [(number, expert_groups.labelled(group, layers.degree)) for number, group in numbered]

    data_first = request.config.flag(DATA_FIRST) is True if request.config else old.data_first
    config = job.config | ({DATA_FIRST: data_first} if data_first else {})
    if layers.stacked:
        config[_SECTION] = settings | {"enabled": True, "autoep_size": layers.degree}
    contents = replace(contents, experts=layers, data_first=data_first)
    job = replace(job, config=config)
    placement = ExpertPlacement(contents, [group for _, group in numbered], job, zero_init and job.stage == 3)
    degrees = ", ".join(map(str, dict.fromkeys(layer.degree for layer in layers)))
    keep.append(f"{_SECTION}.autoep_size: {degrees}" if layers.stacked else f"MoE layers with ep_size={degrees}")
    keep.append(f"{DATA_FIRST}: {str(data_first).lower()}")
    if regroups and len(numbered) > len(expert_groups.rejoined(placement.groups, layers, limit)):
        keep.append(f"DeepSpeed's own max_group_size, which makes {pluralize(len(numbered), 'optimizer group')}")
    placement.keep, placement.origins = keep, [number for number, _ in numbered]
    return placement


_LISTED = "its parameters or its optimizer made before deepspeed.initialize, so that AutoEP's come last in each group"
_UNLISTED = "model_parameters left out, or given as model.parameters() and not as a list, which AutoEP would reorder"
_ZERO_INIT = "its model built under zero.Init, as from_pretrained does once the framework has the DeepSpeed config"
_NO_ZERO_INIT = "its model built without zero.Init"


def _lists_its_parameters(old: ZeroContents, groups: Sequence[ParameterGroup], request: WriteRequest) -> bool:
    """Whether the script is known to: Trainer does, and so does one that makes its own groups."""
    dense = [group for group in groups if not expert_groups.is_of_experts(group, old.experts)]
    by_script = len(dense) > 1 or any(group.settings.get("name", _DENSE) != _DENSE for group in dense)
    return request.framework is TRAINER or by_script


def _stated_or_known(request: WriteRequest, known_to_list: bool, old: ZeroContents) -> bool:
    """DeepSpeed would load state that is in the other order without a word, into the wrong parameters."""
    if request.lists_parameters is None and not known_to_list:
        raise UsageError(
            "does not show whether the script gives DeepSpeed a list of parameters, which AutoEP would reorder",
            file=old.model.path.parent,
            advice="Add --model-parameters list if it does, or --model-parameters generator if it passes "
            f"model.parameters(), a filter of that, or nothing. Or: {ATTACH}",
        )
    return request.lists_parameters is not False


def _under_zero_init(old: ZeroContents) -> bool | None:
    size = saved.sub_group_size if (saved := saved_config(old.model)) else None
    return autoep_groups.under_zero_init(old, size if isinstance(size, int) else DEFAULT_SUB_GROUP_SIZE)


def _at_degree(contents: ZeroContents, degree: int | None) -> ExpertLayers:
    """Without a degree, each layer keeps its own."""
    layers, folder = contents.experts, contents.model.path.parent
    if degree is None:
        return layers
    if len({layer.degree for layer in layers}) > 1:
        cause = "has MoE layers of several degrees, whose groups a job with one degree would join in an unknown order"
        raise UnsupportedError(cause, file=folder, advice=f"Leave out --expert-parallel. Or: {ATTACH}")
    if odd := next((layer for layer in layers if layer.experts % degree), None):
        cause = f"has a layer of {pluralize(odd.experts, 'expert')}, which {degree} ranks cannot share evenly"
        raise UsageError(cause, file=folder, advice=f"Give an --expert-parallel that divides {odd.experts}.")
    return ExpertLayers(replace(layer, degree=degree) for layer in layers)


def _gaining(contents: ZeroContents, settings: Mapping[str, Any]) -> tuple[ZeroContents, MoeBlocks]:
    folder = contents.model.path.parent
    if contents.experts:
        advice = f"Take {_SECTION} out of the config, and give --expert-parallel."
        raise UsageError("has DeepSpeed's own MoE layers, which are not AutoEP's", file=folder, advice=advice)
    blocks = autoep.replaceable_blocks(contents.weights.tensors, settings)
    if not blocks:
        cause = "has no MoE block with stacked experts and a router, such as AutoEP's presets replace"
        advice = f"For a block with names of its own, give --config with its {_SECTION} section."
        raise UnsupportedError(cause, file=folder, advice=advice)
    place = {name: index for index, name in enumerate(contents.weights.tensors)}

    def aliased(prefix: str) -> bool:
        """All presets do but DeepSeek's, whose blocks alone have shared experts and begin with the routed ones."""
        if preset := settings.get("preset_model"):
            return not str(preset).startswith("deepseek")
        block = blocks[prefix]
        shared = any(name.startswith(f"{prefix}{block.shared}.") for name in place)
        return not shared or place[f"{prefix}{block.router}.weight"] < place[prefix + block.fused]

    return replacing.with_autoep(contents, blocks, aliased), blocks


def _plain(old: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, request: WriteRequest) -> Placement:
    contents = replacing.with_own_blocks(old)
    if contents.experts:
        cause = f"does not show how {contents.experts[0].prefix.rstrip('.')} holds its experts without AutoEP"
        raise UnsupportedError(cause, file=old.model.path.parent, advice="Keep AutoEP, with an autoep_size of 1.")
    joined = expert_groups.rejoined(groups, old.experts, expert_groups.size_limit(groups, old.experts))
    first = _experts_first(old, request.model_config())
    numbered = autoep_groups.without_autoep(joined, old.experts, old.weights.replaced, contents.weights.tensors, first)
    config = {key: value for key, value in job.config.items() if key != _SECTION}
    placement = Placement(contents, [group for _, group in numbered], replace(job, config=config), Parallel())
    placement.keep, placement.origins = [f"no {_SECTION}"], [number for number, _ in numbered]
    return placement


def _experts_first(contents: ZeroContents, model_config: Mapping[str, Any] | None) -> bool:
    """Whether the model's own blocks list their experts before their router. Its config tells, or else the preset."""
    shared = any(".shared_experts." in name for name in contents.weights.tensors)
    preset = str(contents.model.config(_SECTION, "preset_model"))
    by_preset = {"qwen3_moe": "qwen2_moe" if shared else preset, "qwen3_5_moe": "qwen3_5_moe_text"}
    by_preset["minimax_m3"] = "minimax_m3_vl_text"
    kind = str(model_config.get("model_type")) if model_config else by_preset.get(preset, preset)
    if kind in EXPERTS_FIRST:
        return EXPERTS_FIRST[kind]
    if model_config:
        raise UnknownGroupingError(f"AutoEP has no preset for {kind}, so the order within its MoE blocks is not known")
    raise UnknownGroupingError("no config.json, --model-config or preset_model says which model it is")
