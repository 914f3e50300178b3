"""The usual resume: the layout is unchanged, so a rank opens only the files that it wrote."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwright.containers.inert import as_dict
from shardwright.containers.pickled_tensors import as_view
from shardwright.containers.torch_reader import interpreting
from shardwright.layouts.files import TagFolder
from shardwright.layouts.group import optimizer_files
from shardwright.layouts.model_file import ModelFile, shapes_of
from shardwright.layouts.optimizer_files import ZERO3_MASTERS, OptimizerFile
from shardwright.layouts.zero3 import piece_numel
from shardwright.training.resuming.filling import Filling
from shardwright.training.resuming.live import Live
from shardwright.training.resuming.share import Share, other_shape


def own_file(live: Live, tag: TagFolder) -> OwnFile | None:
    """None unless every parameter lies in the file exactly where it does in the job."""
    shards = tag.groups.get(0)
    if not live.shapes or not tag.plain or shards is None or (shards.model and shards.rank_models):
        return None
    place = shards.rank_models.get(live.rank) if live.partitioned else shards.model
    if place is None:
        return None
    model = ModelFile(place)
    with interpreting(place):
        shapes, places = model.state.get("param_shapes"), optimizer_files(shards, model)
        if model.world_size != live.world_size or not isinstance(shapes, list) or live.rank not in places:
            return None
        if [[*shapes_of(each).items()] for each in shapes] != [[*each.items()] for each in live.shapes]:
            return None
    file = OptimizerFile(places[live.rank])
    with interpreting(file.place):
        wrapper = file.wrapper
        gaps = wrapper.get("param_alignment_paddings") or [[0] * len(each) for each in live.shapes]
        same = (
            (ZERO3_MASTERS in wrapper) == live.partitioned
            and not isinstance(wrapper.get("base_optimizer_state"), list)
            and set(file.partition_counts) == {live.world_size}
            and [*map(list, gaps)] == [*map(list, live.gaps)]
            and [[*members] for _, members in file.groups] == [group["params"] for group in live.groups]
            and len(file.masters) == len(live.masters)
            and all(
                max((part.offset + part.numel for part in live.segments(index) if part.numel), default=0)
                <= saved.numel
                <= live.masters[index].numel()
                for index, saved in enumerate(file.masters)
            )
        )
        return OwnFile(live, model, file) if same else None


class OwnFile(Share):
    """`facts` are what all ranks' files must have in common."""

    def __init__(self, live: Live, model: ModelFile, file: OptimizerFile) -> None:
        self._live, self._file = live, file
        self.model, self.keys, self.wrapper = model, model.module, file.wrapper
        self.origins, self.notes = [*range(len(live.groups))], []
        self.place, self.facts = file.place, {"step": model.step} | file.fingerprint()
        self._fragments = as_dict(model.state.get("frozen_param_fragments"))

    def fill_masters(self, filling: Filling) -> None:
        for master, saved in zip(self._live.masters, self._file.masters, strict=True):
            filling.into(master.detach()[: saved.numel], saved)

    def fill_optimizer(self, filling: Filling) -> Callable[[], dict[str, Any]]:
        return filling.revive(self.wrapper.get("optimizer_state_dict", self.wrapper.get("base_optimizer_state")))

    def fill_parameter(self, filling: Filling, name: str, keys: list[str]) -> bool:
        live, shape = self._live, self._live.shape(name)
        if live.partitioned:
            view = as_view(self._fragments.get(name))
            saved_shape = (
                shapes_of({name: as_dict(self.model.state["frozen_param_shapes"])[name]})[name] if view else ()
            )
        elif type(live.parameters[name]) is not torch.nn.Parameter:
            return False  # a quantized one, say, which its own module must load
        else:
            views = (self.model.views[key] for key in keys if key in self.model.views)
            view = next(views, None) or as_view(self._fragments.get(name))
            saved_shape = view.shape if view else ()
        if view is None:
            return False
        numel = piece_numel(shape, live.world_size) if live.partitioned else math.prod(shape)
        if saved_shape != shape or math.prod(view.shape) != numel:
            raise other_shape(self.model.place.parent, name, saved_shape, shape)
        filling.into(live.storage(name)[0], view.tensor())
        return True
