"""DeepSpeed's own loader, given checked files from any node, for jobs that cannot change their layout."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from shardwright.backends.deepspeed import mics
from shardwright.backends.deepspeed.engine import flat_shapes, has_own_loading, split_by
from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.backends.deepspeed.facts import trains
from shardwright.backends.deepspeed.nvme_load import restore_optimizer
from shardwright.backends.deepspeed.planner import Loaded, LoadOptions
from shardwright.checkpoint.names import without_compile
from shardwright.cluster.scratch_folder import ScratchFolder, scratch_view
from shardwright.cluster.union import DistributedSave, verify_checksums
from shardwright.distributed import phases
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.deepspeed.files import SWAP_FOLDER, TagFolder
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.tensors import Shape
from shardwright.text import pluralize


def load_with_deepspeed(
    engine: Any, union: DistributedSave, wanted: LoadOptions, inner: Callable[..., Any], reason: str
) -> Loaded:
    """`reason` says why the layout cannot change."""
    channel, what = union.channel, f"loading {union.folder}"
    model = channel.together(lambda: _check_layout(engine, union, wanted, reason), what)
    verify_checksums(
        union, lambda name: not (wanted.load_module_only and model.path.name.startswith("mp_") and "optim" in name)
    )
    shards = [name for name in union.copies if name.startswith(f"{union.tag}/")]
    with contextlib.ExitStack() as stack, phases.phase(what, loading=True), mics.loadable(engine.optimizer):

        def arrange() -> Path:
            if all(union.local_path(name) == union.root / name for name in shards):
                return union.root
            view = stack.enter_context(scratch_view(union))
            stack.enter_context(_reading_through(engine, view, union, shards))
            return view.path

        root = channel.together(arrange, what)
        path, client_state = channel.together(lambda: inner(str(root), union.tag, **vars(wanted)), what)
        if getattr(engine.optimizer, "swap_optimizer", False) and not wanted.load_module_only:
            channel.together(lambda: restore_optimizer(engine, str(root), union.tag, with_state=wanted.optimizer), what)
    return Loaded((str(union.root / union.tag / os.path.basename(path)), client_state))


def _check_layout(engine: Any, union: DistributedSave, wanted: LoadOptions, reason: str) -> ModelFile:
    """DeepSpeed finds a changed world size only after it has changed the model, and a changed order never."""
    model, difference = layout_difference(engine, union, wanted)
    if difference is None:
        return model
    raise UnsupportedError(
        f"does not have this job's layout: {difference}",
        file=union.folder,
        advice=f"A job with {reason} resumes only at the layout that saved it. Start it as it was started then.",
        code="layout-changed",
    )


def layout_difference(engine: Any, union: DistributedSave, wanted: LoadOptions) -> tuple[ModelFile, str | None]:
    """The model file that this rank would load, and how its layout differs from the job's, if it does."""
    groups = TagFolder.scan(union.folder).groups
    mp_rank = getattr(engine, "checkpoint_mp_rank", engine.mpu.get_model_parallel_rank() if engine.mpu else 0)
    mine = [groups[number] for number in (mp_rank, 0) if number in groups]
    path = next((file for shards in mine for file in (shards.model, *shards.rank_models.values()) if file), None)
    if path is None:
        raise DamagedError("has no model file", file=union.folder, code="shards-missing")
    model, live = ModelFile(path), flat_shapes(engine)
    saved = model.state.get("param_shapes")
    ranks = model.world_size * model.state.get("mp_world_size", 1)
    # A pipeline's layer files suit any stages. Without ZeRO, its optimizer's state suits only those that saved it.
    by_layer = split_by(engine) == {"pipeline"} and not live and not (wanted.optimizer and trains(engine))
    matters = live or (split_by(engine) == {"pipeline"} and not by_layer)
    resplit = split_by(engine) and matters and model.state.get("mp_world_size", 1) != engine.mp_world_size
    # At stage 3, experts are in the optimizer's files alone.
    in_pieces = engine.has_moe_layers and (engine.zero_optimization_partition_weights() or mine[0].rank_models)
    if resplit or (len(groups) > 1 and mp_rank not in groups and not by_layer):
        difference = f"it has {pluralize(len(groups), 'model-parallel rank')}"
    elif experts := LiveExperts(engine).difference(model, mine[0], wanted.optimizer):
        difference = experts
    elif (wanted.load_module_only and not in_pieces) or not (live or saved):
        difference = None
    elif model.world_size != engine.seq_dp_world_size or model.state.get("mp_world_size", 1) != engine.mp_world_size:
        difference = f"it was saved by {pluralize(ranks, 'rank')}, {model.world_size} of them data-parallel"
    elif model.partitioned != bool(engine.zero_optimization_partition_weights()):
        difference = "it was saved at another ZeRO stage"
    elif _other_names(model, live) and not is_renamed(engine, model):
        difference = "its optimizer has other parameters, or has them in another order"
    elif isinstance(saved, list) and [[*shapes_of(each).values()] for each in saved] != [[*e.values()] for e in live]:
        difference = "its parameters have other shapes"
    else:
        difference = None
    return model, difference


def _other_names(model: ModelFile, live: list[dict[str, Shape]]) -> bool:
    saved = model.state.get("param_shapes")
    return isinstance(saved, list) and [[*shapes_of(each)] for each in saved] != [[*each] for each in live]


def is_renamed(engine: Any, model: ModelFile) -> bool:
    """Whether the script's own loading code has trained parameters to rename, and nothing else has changed.

    DeepSpeed then matches the masters and the optimizer's state by position.
    """
    live = flat_shapes(engine)
    if not (has_own_loading(engine) and _other_names(model, live)) or model.world_size != engine.seq_dp_world_size:
        return False
    saved = [shapes_of(each) for each in model.state["param_shapes"]]
    if model.partitioned != bool(engine.zero_optimization_partition_weights()):
        return False
    if [[*each.values()] for each in saved] != [[*each.values()] for each in live]:
        return False
    before, now = ([without_compile(name) for each in side for name in each] for side in (saved, live))
    present = set(map(without_compile, engine.param_names.values())) & set(map(without_compile, model.module))
    changed = [pair for pair in zip(before, now, strict=True) if pair[0] != pair[1]]
    return bool(changed) and not any(name in present for pair in changed for name in pair)


@contextlib.contextmanager
def _reading_through(engine: Any, view: ScratchFolder, union: DistributedSave, shards: list[str]) -> Iterator[None]:
    """DeepSpeed wants every rank's files to exist, but opens few. Those on other disks are empty until it does."""
    remote = {}
    for name in shards:
        if union.local_path(name):
            view.add(name)
        elif name.endswith(".pt"):
            view.write(name, b"")
            remote[str(view.path / name)] = name
        elif _is_own_swap_file(engine, name):
            view.add(name)
    loader = engine.checkpoint_engine
    before = vars(loader).get("load")
    inner = loader.load

    def load(path: Any, map_location: Any = None) -> Any:
        if str(path) not in remote:
            return inner(path, map_location=map_location)
        with union.path(remote[str(path)]).open() as stream:
            return torch.load(stream, map_location=map_location, weights_only=False)

    loader.load = load
    try:
        yield
    finally:
        del loader.load
        if before:
            loader.load = before


def _is_own_swap_file(engine: Any, name: str) -> bool:
    folder = name.partition(f"/{SWAP_FOLDER}/")[2].partition("/")[0]
    number = folder.removeprefix("rank")
    return bool(folder) and (not number.isdigit() or int(number) == engine.global_rank)
