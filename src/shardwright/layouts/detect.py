"""Decides which layout a tag folder has, and reads it. A layout that we do not know is refused by name."""

from __future__ import annotations

from shardwright.containers.inert import as_int, dig
from shardwright.containers.torch_reader import check_ends, interpreting
from shardwright.errors import DamagedError, NotFoundError
from shardwright.layouts import early
from shardwright.layouts.contents import Contents, Layout, Trained
from shardwright.layouts.files import (
    MOST_RANKS,
    Shards,
    TagFolder,
    missing_shards,
    mixed,
    model_file_name,
    require_ranks,
    unknown_layout,
)
from shardwright.layouts.flat import read_flat
from shardwright.layouts.model_file import ModelFile, shapes_of
from shardwright.layouts.optimizer_files import FLAT_MASTERS, ZERO3_MASTERS, OptimizerFile, OptimizerFiles
from shardwright.layouts.plain import read_plain
from shardwright.layouts.state_dict import assemble
from shardwright.layouts.zero3 import read_frozen, read_zero3
from shardwright.storage.places import Place
from shardwright.tensors import BF16, Shape


def read_contents(folder: Place, *, prove: bool = True) -> Contents:
    """Find every tensor of the save in `folder`, reading only pickles.

    The one exception is stage 0, where naming the masters takes a sample of each. `prove=False` goes without them.
    """
    tag = TagFolder.scan(folder)
    _refuse_other_layouts(tag)
    if not tag.groups:
        advice = "The save may have stopped before its first file. Use an earlier checkpoint."
        raise DamagedError("holds no DeepSpeed shards", file=folder, advice=advice, code="shards-missing")
    contents = read_shards(tag.groups[0], prove=prove)
    state = contents.model.state
    if state.get("mp_world_size", 1) != 1:
        raise unknown_layout(folder, "one rank of a tensor-parallel or pipeline-parallel job")
    if state.get("num_experts"):
        raise unknown_layout(folder, "a mixture of experts (MoE) with expert parallelism")
    return contents


def _refuse_other_layouts(tag: TagFolder) -> None:
    names = [entry.name for entry in tag.others]
    shards = [name for name in names if name.endswith("_states.pt") and not name.startswith(".")]
    if "zero" in names and (tag.folder / "zero" / "optimizer_state.pt").is_file():
        raise unknown_layout(tag.folder, "a universal checkpoint")
    if "offloaded_tensors" in names:
        raise unknown_layout(tag.folder, "ZeRO-3 state offloaded to NVMe")
    if any(name.startswith(("layer_", "expert_", "expp_")) and "exp" in name for name in shards):
        raise unknown_layout(tag.folder, "a mixture of experts (MoE) with expert parallelism")
    if any(name.startswith("layer_") for name in shards):
        raise unknown_layout(tag.folder, "a pipeline-parallel model")
    if set(tag.groups) - {0}:
        raise unknown_layout(tag.folder, "a tensor-parallel model")


def read_shards(shards: Shards, *, prove: bool = True) -> Contents:
    """One data-parallel group's files."""
    model = open_model_file(shards)
    with interpreting(model.place):
        places = optimizer_files(shards, model)
        if not shards.rank_models and not _uses_zero(model, bool(places)):
            trained = read_plain(model, model.state.get("optimizer"), prove)
            return Contents("plain", 0, model.world_size, model, assemble(model, 0, trained.masters, {}), trained)
        if 0 not in places:
            return _without_optimizer(shards, model, places)
        first = OptimizerFile(places[0])
        with interpreting(first.place):
            layout, stage = _identify(first, model, shards)
            world_size = max(first.partition_counts)
            files = OptimizerFiles.read(first, require_ranks(places, world_size, shards.folder, "optimizer"))
        _check_same_job(model, first, world_size)
        shapes = _flat_shapes(model, files, stage)
        if stage < 3:
            trained = read_flat(files, shapes, model.release)
            return Contents(layout, stage, world_size, model, assemble(model, stage, trained.masters, {}), trained)
        trained = read_zero3(files, shapes)
        frozen, defects = {}, []
        try:
            models = require_ranks(shards.rank_models, world_size, shards.folder, "model")
            for place in models[1:]:
                check_ends(place)
            frozen = read_frozen(model, models)
        except DamagedError as defect:
            defects.append(defect)
        return Contents(layout, 3, world_size, model, assemble(model, 3, trained.masters, frozen), trained, defects)


def open_model_file(shards: Shards) -> ModelFile:
    if shards.model and shards.rank_models:
        advice = "One was saved over the other. Move the older one's files away."
        raise NotFoundError("holds model files of both ZeRO-3 and a lower stage", file=shards.folder, advice=advice)
    place = shards.model or shards.rank_models.get(0)
    if place is None and shards.rank_models:
        world_size = ModelFile(next(iter(shards.rank_models.values()))).world_size
        require_ranks(shards.rank_models, min(max(world_size, 1), MOST_RANKS), shards.folder, "model")
    if place is None:
        raise DamagedError(
            f"has no model file ({model_file_name(None)}, or under ZeRO-3 {model_file_name(0)})",
            file=shards.folder,
            advice="If the job had no shared filesystem, it is on the first node: copy it here.",
            code="shards-missing",
        )
    return ModelFile(place)


def optimizer_files(shards: Shards, model: ModelFile) -> dict[int, Place]:
    """By rank. A save in another precision under the same tag leaves a second set, under the other spelling."""
    if len(shards.optimizers) == 2:
        return shards.optimizers[model.precision == BF16]
    return next(iter(shards.optimizers.values()), {})


def _uses_zero(model: ModelFile, has_optimizer_files: bool) -> bool:
    if "param_shapes" in model.state:
        return model.state["param_shapes"] is not None
    return model.state.get("optimizer") is None and (has_optimizer_files or bool(model.configured_stage))


def _without_optimizer(shards: Shards, model: ModelFile, places: dict[int, Place]) -> Contents:
    """Rank 0's optimizer file is gone. Below stage 3, people delete them all and keep the 16-bit weights."""
    if places or shards.rank_models:
        require_ranks(places, model.world_size, shards.folder, "optimizer")
    defect = missing_shards(
        shards.folder, "optimizer", [*range(min(model.world_size, MOST_RANKS))], model.world_size, ()
    )
    defect.advice += " The model file alone has the weights in the training precision: --allow-missing exports those."
    stage = model.configured_stage or (1 if model.state.get("frozen_param_shapes") is None else 2)
    trained = Trained(state_problem="the optimizer files are missing")
    return Contents("zero12", stage, model.world_size, model, assemble(model, stage, {}, {}), trained, [defect])


def _identify(first: OptimizerFile, model: ModelFile, shards: Shards) -> tuple[Layout, int]:
    wrapper = first.wrapper
    if "local_sub_partitions_of_fp32_groups" in wrapper:
        raise unknown_layout(first.place, "the first, interleaved ZeRO-1 (legacy_stage1)")
    if wrapper.get("ds_zero_partition_groups"):
        raise unknown_layout(first.place, "experts partitioned by AutoEP")
    if ZERO3_MASTERS not in wrapper and FLAT_MASTERS not in wrapper:
        raise unknown_layout(first.place, "optimizer state in an unknown form")
    if len(set(first.partition_counts)) > 1 or any(dig(settings, "moe") for settings, _ in first.groups):
        raise unknown_layout(first.place, "a mixture of experts (MoE) with expert parallelism")
    if (ZERO3_MASTERS in wrapper) != bool(shards.rank_models):
        here, there = ("3", "1 or 2") if ZERO3_MASTERS in wrapper else ("1 or 2", "3")
        raise mixed(first.place, "ZeRO stage", here, there, model.place)
    if ZERO3_MASTERS in wrapper:
        return "zero3", 3
    if "zero_stage" not in wrapper:
        return "bf16", model.configured_stage or 0
    if model.release < (0, 7) and model.configured_stage == 1:  # these wrote 2 for both
        return "zero12", 1
    return "zero12", 1 if as_int(wrapper["zero_stage"]) == 1 else 2


def _check_same_job(model: ModelFile, first: OptimizerFile, world_size: int) -> None:
    replicated = (model.config("zero_optimization", "mics_shard_size") or 0) > 0
    if world_size != model.world_size and not replicated:
        raise mixed(first.place, "world size", world_size, model.world_size, model.place)


def _flat_shapes(model: ModelFile, files: OptimizerFiles, stage: int) -> list[dict[str, Shape]]:
    """The parameters in each flat buffer. Before 0.6 their list is in the optimizer files."""
    saved = model.state.get("param_shapes") or files.first.top.get("param_shapes")
    if isinstance(saved, list):
        return [shapes_of(each) for each in saved]
    if saved is None:
        raise early.undecidable(model)
    return (early.zero3_shapes if stage == 3 else early.flat_shapes)(model, files, shapes_of(saved))
