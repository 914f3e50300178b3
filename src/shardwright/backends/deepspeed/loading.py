"""Chooses who loads a save into an engine: Shardwright, straight into its buffers, or DeepSpeed's own loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwright.backends.deepspeed.direct_load import load_directly
from shardwright.backends.deepspeed.engine import flat_shapes, has_own_loading, own_layout_only, split_by
from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.backends.deepspeed.muon import offloads, relink_momentum, runs_muon
from shardwright.backends.deepspeed.pipeline import restore_tied_modules
from shardwright.backends.deepspeed.planner import Loaded, LoadOptions
from shardwright.backends.deepspeed.stock_load import is_renamed, layout_difference, load_with_deepspeed
from shardwright.cluster.union import DistributedSave
from shardwright.formats.deepspeed.files import TagFolder
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.muon import offloaded


def load_save(
    engine: Any, union: DistributedSave, wanted: LoadOptions, inner: Callable[..., Any], fresh_state: bool
) -> Loaded:
    """Collective. `inner` is the engine's own `load_checkpoint`."""
    tag = TagFolder.scan(union.folder)
    if reason := _needs_deepspeed(engine, union, tag, wanted) or _renames(engine, union, tag):
        loaded = load_with_deepspeed(engine, union, wanted, inner, reason)
        if "pipeline" in split_by(engine) and not wanted.load_module_only:
            union.channel.together(lambda: restore_tied_modules(engine), f"loading {union.folder}")
    else:
        loaded = load_directly(engine, union, wanted, fresh_state)
    relink_momentum(engine)
    return loaded


def _renames(engine: Any, union: DistributedSave, tag: TagFolder) -> str | None:
    def look() -> bool:
        shards = tag.groups.get(0)
        path = shards and (shards.model or shards.rank_models.get(0))
        return bool(union.job.rank == 0 and tag.plain and path and is_renamed(engine, ModelFile(path)))

    renames = union.channel.decide(lambda: has_own_loading(engine) and look(), any, f"loading {union.folder}")
    return "parameters that a hook renames" if renames else None


def _needs_deepspeed(engine: Any, union: DistributedSave, tag: TagFolder, wanted: LoadOptions) -> str | None:
    """Why DeepSpeed's own loader must do it, as in "a job with ..."."""
    if reason := own_layout_only(engine) or (wanted.custom_load_fn and "a custom_load_fn"):
        return str(reason)
    if split_by(engine):  # while the layout stays, each rank need open only the files that it wrote

        def changed() -> bool:
            model, difference = layout_difference(engine, union, wanted)
            other_momentum = runs_muon(engine) and offloaded(model.config()) == (not offloads(engine))
            doubt = split_by(engine) == {"experts"} and LiveExperts(engine).in_doubt(model)
            unlisted = split_by(engine) == {"pipeline"} and model.state.get("param_shapes") is None
            return difference is not None or other_momentum or doubt or unlisted

        if not flat_shapes(engine) or not union.channel.decide(changed, any, f"loading {union.folder}"):
            return "a split model and no ZeRO optimizer"
        return None
    shards = tag.groups.get(0)
    if shards is None or shards.rank_models or not tag.plain:
        by_name = True
    else:  # the model file has whole weights, which may be all that is wanted or all that there is
        by_name = not wanted.load_module_only and bool(shards.optimizers or (flat_shapes(engine) and wanted.optimizer))
    if engine.zero_optimization_partition_weights() or (by_name and flat_shapes(engine)):
        return None
    if by_name and (not wanted.optimizer or engine.basic_optimizer is None):
        return None
    return "no ZeRO optimizer"
