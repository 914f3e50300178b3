"""Chooses who loads a save into an engine: Shardwright, straight into its buffers, or DeepSpeed's own loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwright.backends.deepspeed.direct_load import load_directly
from shardwright.backends.deepspeed.engine import flat_shapes, own_layout_only
from shardwright.backends.deepspeed.planner import Loaded, LoadOptions
from shardwright.backends.deepspeed.stock_load import load_with_deepspeed
from shardwright.cluster.union import DistributedSave
from shardwright.formats.deepspeed.files import TagFolder


def load_save(
    engine: Any, union: DistributedSave, wanted: LoadOptions, inner: Callable[..., Any], fresh_state: bool
) -> Loaded:
    """Collective. `inner` is the engine's own `load_checkpoint`."""
    if reason := _needs_deepspeed(engine, TagFolder.scan(union.folder), wanted):
        return load_with_deepspeed(engine, union, wanted, inner, reason)
    return load_directly(engine, union, wanted, fresh_state)


def _needs_deepspeed(engine: Any, tag: TagFolder, wanted: LoadOptions) -> str | None:
    """Why DeepSpeed's own loader must do it, as in "a job with ..."."""
    if reason := own_layout_only(engine) or (wanted.custom_load_fn and "a custom_load_fn"):
        return str(reason)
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
