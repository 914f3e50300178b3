"""The usual resume: the layout is unchanged, so a rank opens only the files that it wrote."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwright.backends.deepspeed.engine import EngineAdapter, split_by
from shardwright.backends.deepspeed.muon import momentum_scale
from shardwright.backends.deepspeed.planner import LoadPlanner, other_shape
from shardwright.backends.load_plan import LoadPlan
from shardwright.checkpoint.names import without_compile
from shardwright.formats.deepspeed.files import TagFolder
from shardwright.formats.deepspeed.group import optimizer_files
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon, offloaded, scale_of
from shardwright.formats.deepspeed.optimizer_files import ZERO3_MASTERS, OptimizerFile
from shardwright.formats.deepspeed.zero3 import piece_numel
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import as_view
from shardwright.serialization.torch_reader import interpreting


def own_file(adapter: EngineAdapter, tag: TagFolder) -> OwnFilePlanner | None:
    """None unless every parameter lies in the file exactly where it does in the job."""
    shards = tag.groups.get(0)
    if split_by(adapter.engine):
        return None
    if not adapter.shapes or not tag.plain or shards is None or (shards.model and shards.rank_models):
        return None
    path = shards.rank_models.get(adapter.rank) if adapter.partitioned else shards.model
    if path is None:
        return None
    model = ModelFile(path)
    with interpreting(path):
        shapes, paths = model.state.get("param_shapes"), optimizer_files(shards, model)
        if model.world_size != adapter.world_size or not isinstance(shapes, list) or adapter.rank not in paths:
            return None
        if [[*shapes_of(each).items()] for each in shapes] != [[*each.items()] for each in adapter.shapes]:
            return None
        if adapter.partitioned and not _same_buffers(adapter, model):
            return None
    file = OptimizerFile(paths[adapter.rank])
    with interpreting(file.path):
        wrapper = file.wrapper
        gaps = wrapper.get("param_alignment_paddings") or [[0] * len(each) for each in adapter.shapes]
        same = (
            (ZERO3_MASTERS in wrapper) == adapter.partitioned
            and not isinstance(wrapper.get("base_optimizer_state"), list)
            and set(file.partition_counts) == {adapter.world_size}
            and [*map(list, gaps)] == [*map(list, adapter.gaps)]
            and [[*members] for _, members in file.groups] == [group["params"] for group in adapter.groups]
            and len(file.masters) == len(adapter.masters)
            and all(
                max((part.offset + part.numel for part in adapter.segments(index) if part.numel), default=0)
                <= saved.numel
                <= adapter.masters[index].numel()
                for index, saved in enumerate(file.masters)
            )
        )
        return OwnFilePlanner(adapter, model, file) if same and _same_momentum(adapter, file) else None


def _same_buffers(adapter: EngineAdapter, model: ModelFile) -> bool:
    """ZeRO-3 cuts a frozen parameter and keeps a buffer whole, so the save must agree on which is which."""
    buffers = (name for name, _ in adapter.engine.module.named_buffers())
    pairs = (model.buffer_names, adapter.parameters), (model.fragments, buffers)
    return all({*map(without_compile, saved)}.isdisjoint(map(without_compile, own)) for saved, own in pairs)


def _same_momentum(adapter: EngineAdapter, file: OptimizerFile) -> bool:
    """Whether the job has Muon for the same groups, and keeps its momentum in the same form and at the same scale."""
    muon = [is_muon(group) for group in adapter.groups]
    if muon != [is_muon(settings) for settings, _ in file.groups]:
        return False
    if not any(muon):
        return True
    scale = scale_of(file.wrapper.get("loss_scaler"))
    dynamic = scale if file.wrapper.get("dynamic_loss_scale") is True else None
    offloads = offloaded(file.top.get("ds_config"))
    if offloads is not None and momentum_scale(adapter.engine, dynamic) != (1 if offloads else scale):
        return False
    for index in (index for group in adapter.groups if is_muon(group) for index in group["params"]):
        view = as_view(file.states[index].get(MOMENTUM))
        if view and view.shape != (adapter.momentum_segments(index)[0],):
            return False
    return True


class OwnFilePlanner(LoadPlanner):
    """Reads the one optimizer file that this rank wrote. `facts` are what all ranks' files must have in common."""

    def __init__(self, adapter: EngineAdapter, model: ModelFile, file: OptimizerFile) -> None:
        self._adapter, self._file = adapter, file
        self.model, self.keys, self.wrapper = model, model.module, file.wrapper
        self.origins, self.notes = [*range(len(adapter.groups))], []
        self.path, self.facts = file.path, {"step": model.step} | file.fingerprint()

    def fill_masters(self, plan: LoadPlan) -> None:
        for master, saved in zip(self._adapter.masters, self._file.masters, strict=True):
            plan.into(master.detach()[: saved.numel], saved)

    def fill_optimizer(self, plan: LoadPlan) -> Callable[[], dict[str, Any]]:
        return plan.revive(self.wrapper.get("optimizer_state_dict", self.wrapper.get("base_optimizer_state")))

    def fill_parameter(self, plan: LoadPlan, name: str, keys: list[str]) -> bool:
        adapter, shape = self._adapter, self._adapter.shape(name)
        if adapter.partitioned:
            view = as_view(self.model.fragments.get(name))
            saved_shape = (
                shapes_of({name: as_dict(self.model.state["frozen_param_shapes"])[name]})[name] if view else ()
            )
        elif type(adapter.parameters[name]) is not torch.nn.Parameter:
            return False  # a quantized one, say, which its own module must load
        else:
            views = (self.model.views[key] for key in keys if key in self.model.views)
            view = next(views, None) or as_view(self.model.fragments.get(name))
            saved_shape = view.shape if view else ()
        if view is None:
            return False
        numel = piece_numel(shape, adapter.world_size) if adapter.partitioned else math.prod(shape)
        if saved_shape != shape or math.prod(view.shape) != numel:
            raise other_shape(self.model.path.parent, name, saved_shape, shape)
        plan.into(adapter.storage(name)[0], view.tensor())
        return True
