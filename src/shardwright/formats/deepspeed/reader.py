"""Decides which layout a tag folder has, and reads it. A layout that we do not know is refused by name.

The readers of split models are imported on demand, so that a command starts sooner on any other.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from shardwright.checkpoint.state import CheckpointState, Partitioning
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.autoep import layer_entries
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.files import (
    MAX_RANKS,
    Shards,
    TagFolder,
    is_shard_name,
    layer_file_name,
    missing_files,
    model_file_name,
    unknown_layout,
)
from shardwright.formats.deepspeed.group import open_model_file, read_shards
from shardwright.formats.deepspeed.header import header_of
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizers import describe_optimizer, refuse_transposed
from shardwright.formats.deepspeed.splits import Splits
from shardwright.formats.deepspeed.universal import Universal
from shardwright.serialization.inert import as_int, dig
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath


def read_state(folder: StoragePath, *, match_by_value: bool = True, opened: ModelFile | None = None) -> CheckpointState:
    """The save in `folder`, with `read_contents` as its native view."""
    contents = read_contents(folder, match_by_value=match_by_value, opened=opened)
    refuse_transposed(contents, folder)
    with interpreting(contents.model.path):
        describe_optimizer(contents, folder)
    partitioning = Partitioning(contents.world_size, contents.stage, contents.kinds, contents.parallel)
    header = header_of(contents.model)
    return CheckpointState(
        folder, header, partitioning, contents.weights, contents.optimizer, tuple(contents.defects), contents
    )


def read_contents(folder: StoragePath, *, match_by_value: bool = True, opened: ModelFile | None = None) -> ZeroContents:
    """Find every tensor of the save in `folder`, reading pickles, and a sample of a tensor where names leave a choice.

    At stage 0, naming the masters can take all of some tensors. `match_by_value=False` goes without them.
    `opened` is one of the folder's model files that the caller has read already.
    """
    tag = TagFolder.scan(folder)
    if strange := [entry.name for entry in tag.others if is_shard_name(entry.name)]:
        raise unknown_layout(folder, f"a model that was cut in an unknown way ({strange[0]})")
    if not tag.groups and not tag.layers and not tag.universal:
        advice = "The save may have stopped before its first file. Use an earlier checkpoint."
        raise DamagedError("holds no DeepSpeed shards", file=folder, advice=advice, code="shards-missing")
    first = tag.groups.get(0) or Shards(folder)
    model = open_model_file(first, opened)
    with interpreting(model.path):
        size = as_int(model.state.get("mp_world_size", 1))
        if not 0 < size <= MAX_RANKS:
            raise ValueError(f"a model-parallel size of {size}")
        if size > 1 and layer_entries(model):
            raise unknown_layout(folder, "experts of AutoEP in a job that also had tensor or sequence parallelism")
        # A conversion into the tag folder itself leaves the original whole.
        universal = Universal(tag.universal) if tag.universal and not first.optimizers else None
        if gathered := _sequence_parallel(tag, model, size):
            contents = _read_group(gathered, model, match_by_value, universal)
            contents = replace(contents, kinds=(*contents.kinds, "sequence-parallel"))
        else:
            ranks = _read_ranks(tag, _model_files(tag, model, size), match_by_value, universal)
            contents = _joined(ranks)
    return universal.fill(contents) if universal else contents


def _joined(ranks: list[ZeroContents]) -> ZeroContents:
    if len(ranks) == 1:
        return ranks[0]
    from shardwright.formats.deepspeed.tensor_parallel import join_ranks

    return join_ranks(ranks)


def _sequence_parallel(tag: TagFolder, model: ModelFile, size: int) -> Shards | None:
    """The one data-parallel group of a Ulysses job, which some releases saved under each rank's sequence rank.

    Such ranks hold the whole model, and ZeRO cuts it among them all, so each ZeRO rank is there once: rank r under
    "mp" rank r % size. With tensor parallelism it is there under every "mp" rank.
    """
    sliced = Splits(model.state.get("universal_checkpoint_info")) or model.config("tensor_parallel", "autotp_size")
    if size == 1 or sliced or model.state["module"] is None or sorted(tag.groups) != [*range(size)]:
        return None
    gathered = replace(tag.groups[0], rank_models={}, optimizers={}, sequence_parallel=True)
    for mp_rank, shards in tag.groups.items():
        ranks = [*shards.rank_models, *(rank for paths in shards.optimizers.values() for rank in paths)]
        if not ranks or any(rank % size != mp_rank for rank in ranks):
            return None
        gathered.rank_models |= shards.rank_models
        for bf16, paths in shards.optimizers.items():
            gathered.optimizers.setdefault(bf16, {}).update(paths)
    return gathered


def _model_files(tag: TagFolder, first: ModelFile, size: int) -> list[tuple[Shards, ModelFile]]:
    """By "mp" rank. The files of higher ranks are left over from an earlier job."""
    zero3 = bool(tag.groups[0].rank_models)
    absent = [model_file_name(0 if zero3 else None, rank) for rank in range(size) if rank not in tag.groups]
    if absent:
        raise missing_files(tag.folder, "model-parallel rank's model file", absent)
    return [(tag.groups[rank], open_model_file(tag.groups[rank]) if rank else first) for rank in range(size)]


def _read_ranks(
    tag: TagFolder, groups: list[tuple[Shards, ModelFile]], match_by_value: bool, universal: Universal | None
) -> list[ZeroContents]:
    """What each tensor-parallel rank holds. In a pipeline, "mp" ranks count through one stage and then the next."""
    first = groups[0][1]
    if first.state.get("num_experts") and (tag.layers or first.state["module"] is None):
        raise unknown_layout(tag.folder, "a mixture of experts (MoE) inside a pipeline")
    if first.state["module"] is not None:
        return [_read_group(shards, model, match_by_value, universal) for shards, model in groups]
    from shardwright.formats.deepspeed.pipeline import read_pipeline

    recorded = dig(first.state, "checkpoint_parallel_dimensions", "tp_degree")
    width = as_int(recorded) if recorded else max(tag.layers, default=0) + 1
    if len(groups) % width:
        raise ValueError(f"{len(groups)} model-parallel ranks cannot be stages of {width}")
    numbers = {layer for layers in tag.layers.values() for layer in layers}
    ranks = []
    for rank in range(width):
        layers = tag.layers.get(rank, {})
        marked = width > 1 or any("-model_0" in path.name for path in layers.values())
        file_name = partial(layer_file_name, tensor_rank=rank if marked else None)
        if absent := sorted(numbers - set(layers)):
            raise missing_files(tag.folder, "layer file", [*map(file_name, absent)])
        ranks.append(
            read_pipeline(
                groups[rank::width], layers, file_name, match_by_value, universal.outline if universal else None
            )
        )
    return ranks


def _read_group(shards: Shards, model: ModelFile, match_by_value: bool, universal: Universal | None) -> ZeroContents:
    if not model.state.get("num_experts") or not (shards.experts or _names_experts(model)):
        return (
            universal.outline(shards, model)
            if universal
            else read_shards(shards, match_by_value=match_by_value, model=model)
        )
    if universal:
        raise unknown_layout(shards.folder, "a universal checkpoint of a mixture of experts (MoE)")
    from shardwright.formats.deepspeed.experts import read_experts

    return read_experts(shards, model, match_by_value)


def _names_experts(model: ModelFile) -> bool:
    """A client may keep a `num_experts` of its own."""
    return bool(layer_entries(model)) or any("deepspeed_moe." in name for name in model.module)
