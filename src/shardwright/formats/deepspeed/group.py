"""Reads the files of one data-parallel group: ZeRO at any stage, or none."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from shardwright.errors import DamagedError, NotFoundError
from shardwright.formats.deepspeed import early
from shardwright.formats.deepspeed.autoep import PARTITION_GROUPS
from shardwright.formats.deepspeed.contents import Kind, Layout, ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import (
    MAX_RANKS,
    Shards,
    missing_shards,
    mixed,
    model_file_name,
    require_ranks,
    unknown_layout,
)
from shardwright.formats.deepspeed.flat import read_flat
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.formats.deepspeed.muon import is_muon
from shardwright.formats.deepspeed.nvme import swap_in
from shardwright.formats.deepspeed.optimizer_files import FLAT_MASTERS, ZERO3_MASTERS, OptimizerFile, OptimizerFiles
from shardwright.formats.deepspeed.plain import read_plain
from shardwright.formats.deepspeed.shares import is_mine
from shardwright.formats.deepspeed.state_dict import assemble
from shardwright.formats.deepspeed.zero3 import read_frozen, read_zero3
from shardwright.serialization.inert import as_int, dig
from shardwright.serialization.torch_reader import check_ends, interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16, Shape, Tensor

#: Names what is in the flat buffers, given each buffer's parameters and the release.
BufferReader = Callable[[OptimizerFiles, Sequence[Mapping[str, Shape]], tuple[int, ...]], ZeroOptimizerState]


def read_shards(
    shards: Shards, *, match_by_value: bool = True, model: ModelFile | None = None, buffers: BufferReader | None = None
) -> ZeroContents:
    """`model` stands in for the group's model file, and `buffers` for the arithmetic of a job without experts."""
    model = model or open_model_file(shards)
    with interpreting(model.path):
        paths = optimizer_files(shards, model)
        if not shards.rank_models and not uses_zero(model, bool(paths)):
            trained = read_plain(model, model.state.get("optimizer"), match_by_value)
            return ZeroContents("plain", 0, model.world_size, model, assemble(model, 0, trained.masters, {}), trained)
        if 0 not in paths:
            return _without_optimizer(shards, model, paths)
        first = OptimizerFile(paths[0])
        with interpreting(first.path):
            layout, stage = _identify(first, model, shards)
            if buffers is None and _has_experts(first):
                raise unknown_layout(first.path, "optimizer state for experts, in a save without their files")
            world_size = model.world_size if buffers else max(first.partition_counts)
            ranks = require_ranks(paths, world_size, shards.folder, "optimizer")
            uneven = stage < 3 and any(is_muon(settings) for settings, _ in first.groups)
            files = OptimizerFiles.read(first, ranks, alike=buffers is None and not uneven)
        _check_same_job(model, first, world_size)
        shapes = _flat_shapes(model, files, stage)
        if stage < 3:
            trained = (buffers or read_flat)(files, shapes, model.release)
            return ZeroContents(layout, stage, world_size, model, assemble(model, stage, trained.masters, {}), trained)
        kinds: tuple[Kind, ...] = ("nvme",) if swap_in(files, shapes, shards, model) else ()
        trained = buffers(files, shapes, model.release) if buffers else read_zero3(files, shapes)
        frozen, defects = zero3_frozen(shards, model, world_size)
        weights = assemble(model, 3, trained.masters, frozen)
        return ZeroContents(layout, 3, world_size, model, weights, trained, defects, kinds)


def zero3_frozen(shards: Shards, model: ModelFile, world_size: int) -> tuple[dict[str, Tensor], list[DamagedError]]:
    """The frozen parameters, or the damage to the other ranks' model files that keeps them from being read."""
    try:
        models = require_ranks(shards.rank_models, world_size, shards.folder, "model")
        mine = [path for rank, path in enumerate(models) if rank and is_mine(rank, world_size)]
        check = opening_ahead(check_ends, mine)
        for path in mine:
            check(path)
        return read_frozen(model, models), []
    except DamagedError as defect:
        return {}, [defect]


def open_model_file(shards: Shards, opened: ModelFile | None = None) -> ModelFile:
    if shards.model and shards.rank_models:
        advice = "One was saved over the other. Move the older one's files away."
        raise NotFoundError("holds model files of both ZeRO-3 and a lower stage", file=shards.folder, advice=advice)
    path = shards.model or shards.rank_models.get(0)
    if path is None and shards.rank_models:
        world_size = ModelFile(next(iter(shards.rank_models.values()))).world_size
        require_ranks(shards.rank_models, min(max(world_size, 1), MAX_RANKS), shards.folder, "model")
    if path is None:
        raise DamagedError(
            f"has no model file ({model_file_name(None, shards.mp_rank)}, "
            f"or under ZeRO-3 {model_file_name(0, shards.mp_rank)})",
            file=shards.folder,
            advice="If the job had no shared filesystem, it is on the first node: copy it here.",
            code="shards-missing",
        )
    return opened if opened and opened.path == path else ModelFile(path)


def optimizer_files(shards: Shards, model: ModelFile) -> dict[int, StoragePath]:
    """By rank. A save in another precision under the same tag leaves a second set, under the other spelling."""
    if len(shards.optimizers) == 2:
        return shards.optimizers[model.precision == BF16]
    return next(iter(shards.optimizers.values()), {})


def uses_zero(model: ModelFile, has_optimizer_files: bool) -> bool:
    if "param_shapes" in model.state:
        return model.state["param_shapes"] is not None
    return model.state.get("optimizer") is None and (has_optimizer_files or bool(model.configured_stage))


def _without_optimizer(shards: Shards, model: ModelFile, paths: dict[int, StoragePath]) -> ZeroContents:
    """Rank 0's optimizer file is gone. Below stage 3, people delete them all and keep the 16-bit weights."""
    if paths or shards.rank_models:
        require_ranks(paths, model.world_size, shards.folder, "optimizer")
    defect = missing_shards(
        shards.folder, "optimizer", [*range(min(model.world_size, MAX_RANKS))], model.world_size, ()
    )
    defect.advice += " The model file alone has the weights in the training precision: --allow-missing exports those."
    stage = model.configured_stage or (1 if model.state.get("frozen_param_shapes") is None else 2)
    trained = ZeroOptimizerState(state_problem="the optimizer files are missing")
    return ZeroContents("zero12", stage, model.world_size, model, assemble(model, stage, {}, {}), trained, [defect])


def _identify(first: OptimizerFile, model: ModelFile, shards: Shards) -> tuple[Layout, int]:
    wrapper = first.wrapper
    if "local_sub_partitions_of_fp32_groups" in wrapper:
        raise unknown_layout(first.path, "the first, interleaved ZeRO-1 (legacy_stage1)")
    if ZERO3_MASTERS not in wrapper and FLAT_MASTERS not in wrapper:
        raise unknown_layout(first.path, "optimizer state in an unknown form")
    if (ZERO3_MASTERS in wrapper) != bool(shards.rank_models):
        here, there = ("3", "1 or 2") if ZERO3_MASTERS in wrapper else ("1 or 2", "3")
        raise mixed(first.path, "ZeRO stage", here, there, model.path)
    if ZERO3_MASTERS in wrapper:
        return "zero3", 3
    if "zero_stage" not in wrapper:
        return "bf16", model.configured_stage or 0
    if model.release < (0, 7) and model.configured_stage == 1:  # these wrote 2 for both
        return "zero12", 1
    return "zero12", 1 if as_int(wrapper["zero_stage"]) == 1 else 2


def _has_experts(first: OptimizerFile) -> bool:
    uneven = len(set(first.partition_counts)) > 1 or bool(first.wrapper.get(PARTITION_GROUPS))
    return uneven or any(dig(settings, "moe") for settings, _ in first.groups)


def _check_same_job(model: ModelFile, first: OptimizerFile, world_size: int) -> None:
    replicated = (model.config("zero_optimization", "mics_shard_size") or 0) > 0
    if world_size != model.world_size and not replicated:
        raise mixed(first.path, "world size", world_size, model.world_size, model.path)


def _flat_shapes(model: ModelFile, files: OptimizerFiles, stage: int) -> list[dict[str, Shape]]:
    """The parameters in each flat buffer. Before 0.6 their list is in the optimizer files."""
    saved = model.state.get("param_shapes") or files.first.top.get("param_shapes")
    if isinstance(saved, list):
        return [shapes_of(each) for each in saved]
    if saved is None:
        raise early.undecidable(model)
    return (early.zero3_shapes if stage == 3 else early.flat_shapes)(model, files, shapes_of(saved))
