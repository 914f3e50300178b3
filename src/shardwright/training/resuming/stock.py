"""DeepSpeed's own loader, given checked files from any node, for jobs that cannot change their layout."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.layouts.files import TagFolder
from shardwright.layouts.model_file import ModelFile, shapes_of
from shardwright.text import counted
from shardwright.training import phases
from shardwright.training.cluster.pool import Pool
from shardwright.training.cluster.proof import prove
from shardwright.training.cluster.view import View, scratch_view
from shardwright.training.resuming.live import flat_shapes
from shardwright.training.resuming.loaded import Loaded, Wanted


def load_with_deepspeed(engine: Any, pool: Pool, wanted: Wanted, inner: Callable[..., Any], reason: str) -> Loaded:
    """`reason` says why the layout cannot change."""
    channel, what = pool.channel, f"loading {pool.folder}"
    model = channel.together(lambda: _check_layout(engine, pool, wanted, reason), what)
    prove(pool, lambda name: not (wanted.load_module_only and model.place.name.startswith("mp_") and "optim" in name))
    shards = [name for name in pool.copies if name.startswith(f"{pool.tag}/")]
    with contextlib.ExitStack() as stack, phases.phase(what):

        def arrange() -> Path:
            if all(pool.local_path(name) == pool.root / name for name in shards):
                return pool.root
            view = stack.enter_context(scratch_view(pool))
            stack.enter_context(_reading_through(engine, view, pool, shards))
            return view.path

        root = channel.together(arrange, what)
        path, client_state = channel.together(lambda: inner(str(root), pool.tag, **vars(wanted)), what)
    return Loaded((str(pool.root / pool.tag / os.path.basename(path)), client_state), model)


def _check_layout(engine: Any, pool: Pool, wanted: Wanted, reason: str) -> ModelFile:
    """DeepSpeed finds a changed world size only after it has changed the model, and a changed order never."""
    groups = TagFolder.scan(pool.folder).groups
    mp_rank = getattr(engine, "checkpoint_mp_rank", engine.mpu.get_model_parallel_rank() if engine.mpu else 0)
    mine = [groups[number] for number in (mp_rank, 0) if number in groups]
    place = next((file for shards in mine for file in (shards.model, *shards.rank_models.values()) if file), None)
    if place is None:
        raise DamagedError("has no model file", file=pool.folder, code="shards-missing")
    model, live = ModelFile(place), flat_shapes(engine)
    saved = model.state.get("param_shapes")
    ranks = model.world_size * model.state.get("mp_world_size", 1)
    if len(groups) > 1 and mp_rank not in groups:
        difference = f"it has {counted(len(groups), 'model-parallel rank')}"
    elif wanted.load_module_only or not (live or saved):
        return model
    elif model.world_size != engine.seq_dp_world_size or model.state.get("mp_world_size", 1) != engine.mp_world_size:
        difference = f"it was saved by {counted(ranks, 'rank')}, {model.world_size} of them data-parallel"
    elif place.name.startswith("zero_pp") != bool(engine.zero_optimization_partition_weights()):
        difference = "it was saved at another ZeRO stage"
    elif isinstance(saved, list) and [[*shapes_of(each)] for each in saved] != [[*each] for each in live]:
        difference = "its optimizer has other parameters, or has them in another order"
    else:
        return model
    raise UnsupportedError(
        f"does not have this job's layout: {difference}",
        file=pool.folder,
        advice=f"A job with {reason} resumes only at the layout that saved it. Start it as it was started then.",
        code="layout-changed",
    )


@contextlib.contextmanager
def _reading_through(engine: Any, view: View, pool: Pool, shards: list[str]) -> Iterator[None]:
    """DeepSpeed wants every rank's files to exist, but opens few. Those on other disks are empty until it does."""
    remote = {}
    for name in shards:
        if pool.local_path(name):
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
        with pool.place(remote[str(path)]).open() as stream:
            return torch.load(stream, map_location=map_location, weights_only=False)

    loader.load = load
    try:
        yield
    finally:
        del loader.load
        if before:
            loader.load = before


def _is_own_swap_file(engine: Any, name: str) -> bool:
    folder = name.partition("/offloaded_tensors/")[2].partition("/")[0]
    number = folder.removeprefix("rank")
    return bool(folder) and (not number.isdigit() or int(number) == engine.global_rank)
