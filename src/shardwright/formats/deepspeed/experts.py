"""DeepSpeed MoE: each expert has a file, and its optimizer state is cut only among the ranks that hold it.

The files number the experts of the whole model. The optimizer's names number those of one rank, from 0.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.degrees import Parallel
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import MAX_RANKS, Shards, missing_files, open_shard, unknown_layout
from shardwright.formats.deepspeed.flat import read_flat
from shardwright.formats.deepspeed.group import optimizer_files, read_shards, uses_zero
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import FlatBuffer, OptimizerFiles
from shardwright.formats.deepspeed.plain import read_copied
from shardwright.formats.deepspeed.state_dict import assemble
from shardwright.serialization.inert import as_dict, as_int, dig, is_dict
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.tensors import Shape
from shardwright.transfer.samples import rounds_to

_EXPERT = re.compile(r"(?P<layer>.*deepspeed_moe\.)experts\.deepspeed_experts\.(?P<number>\d{1,6})(?=\.)")


def read_experts(shards: Shards, model: ModelFile, match_by_value: bool) -> ZeroContents:
    with interpreting(model.path):
        whole = model.with_module(_whole_module(shards, model))
        if not uses_zero(model, bool(optimizer_files(shards, model))):
            return _without_zero(shards, whole, match_by_value)
    reader = _FlatExperts(whole)
    contents = read_shards(shards, match_by_value=match_by_value, model=whole, flat=reader.read)
    return replace(contents, kinds=("experts",), parallel=Parallel(expert=reader.largest_size))


def _whole_module(shards: Shards, model: ModelFile) -> dict[str, Any]:
    """The state dict with each layer's experts after its gate."""
    counts = model.state["num_experts"]
    counts = [as_int(count) for count in (counts if isinstance(counts, list) else [counts])]
    if sum(counts) > MAX_RANKS:
        raise ValueError(f"{sum(counts)} experts")
    wanted: list[tuple[int | None, int]] = [(layer, e) for layer, count in enumerate(counts) for e in range(count)]
    if model.release < (0, 6) and not any(layer is not None for layer, _ in shards.experts):
        wanted = [(None, expert) for expert in range(max(counts))]
    absent = [
        f"{'' if layer is None else f'layer_{layer}_'}expert_{expert}_mp_rank_{shards.mp_rank:02}_model_states.pt"
        for layer, expert in wanted
        if (layer, expert) not in shards.experts
    ]
    if absent:
        raise missing_files(shards.folder, "expert file", absent)
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    opened = opening_ahead(open_shard, (shards.experts[key] for key in wanted))
    for key in wanted:
        with interpreting(shards.experts[key]):
            for name, value in as_dict(opened(shards.experts[key]).value).items():
                match = _EXPERT.match(name)
                if match is None or int(match["number"]) != key[1] or name in layers[match["layer"]]:
                    raise ValueError(f"{name} is not one of this expert's tensors")
                layers[match["layer"]][name] = value
    module: dict[str, Any] = {}
    for name, value in model.module.items():
        module[name] = value
        module |= layers.pop("".join(name.rpartition("deepspeed_moe.")[:2]), {})
    for rest in layers.values():
        module |= rest
    # Each tensor was copied before it was saved, so the pickle no longer shows which were tied.
    for alias, owner in as_dict(model.state.get("shared_params")).items():
        here, there = model.views.get(alias), model.views.get(owner)
        if here and there and here.shape == there.shape and here.storage.numel:
            module[alias] = module[owner]
    return module


class _FlatExperts:
    """ZeRO-1, ZeRO-2 and BF16_Optimizer: an expert group is one flat buffer for each expert-parallel rank."""

    def __init__(self, model: ModelFile) -> None:
        self._model, self.largest_size = model, 1
        self._counts: dict[str, int] = defaultdict(int)
        for match in filter(None, map(_EXPERT.match, model.module)):
            self._counts[match["layer"]] = max(self._counts[match["layer"]], int(match["number"]) + 1)

    def read(
        self, files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]], release: tuple[int, ...]
    ) -> ZeroOptimizerState:
        """Which ranks share an expert is a setting. A config that was passed as a path hides it; the values show it."""
        if is_dict(self._model.state.get("ds_config")):
            return self._read(files, shapes, release, bool(self._model.config("use_data_before_expert_parallelism")))
        for data_first in (False, True):
            trained = self._read(files, shapes, release, data_first)
            experts = [name for name in trained.masters if _EXPERT.match(name)]
            if all(rounds_to(trained.masters[name], self._model.views[name].tensor()) for name in experts):
                return trained
        cause = "its optimizer files do not hold the values that its expert files have"
        raise DamagedError(cause, file=self._model.path.parent, code="shards-mixed")

    def _read(
        self, files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]], release: tuple[int, ...], data_first: bool
    ) -> ZeroOptimizerState:
        trained, world_size = ZeroOptimizerState(wrapper=files.first.wrapper), len(files.places)
        for index, (members, count) in enumerate(zip(shapes, files.first.partition_counts, strict=True)):
            size, rest = divmod(world_size, count)
            if rest:
                raise ValueError(f"a group cut {count} ways among {world_size} ranks")
            self.largest_size = max(self.largest_size, size)
            group = ZeroOptimizerState()
            for rank in range(size):
                holders = range(rank * count, (rank + 1) * count) if data_first else range(rank, world_size, size)
                named = {self._global_name(name, rank, size): shape for name, shape in members.items()}
                group.add(read_flat(_part(files, index, holders), [named], release))
            group.groups = [
                replace(first, shapes={name: master.shape for name, master in group.masters.items()})
                for first in group.groups[:1]
            ]
            trained.add(group)
        templates = {_EXPERT.sub(r"\g<layer>", name) for name in trained.masters}
        for name in self._model.views:
            if _EXPERT.match(name) and name not in trained.masters and _EXPERT.sub(r"\g<layer>", name) in templates:
                raise unknown_layout(self._model.path, f"experts of which only some were trained, such as not {name}")
        return trained

    def _global_name(self, name: str, rank: int, size: int) -> str:
        match = _EXPERT.match(name)
        if match is None:
            if size > 1:
                raise unknown_layout(self._model.path, f"experts that are not DeepSpeed's MoE layers, such as {name}")
            return name
        number = rank * (self._counts[match["layer"]] // size) + int(match["number"])
        found = f"{name[: match.start('number')]}{number}{name[match.end() :]}"
        if found not in self._model.views:
            raise ValueError(f"no expert file has {found}")
        return found


def _part(files: OptimizerFiles, index: int, ranks: range) -> OptimizerFiles:
    """One flat buffer of some ranks, as if the job had no other."""
    first, buffer = copy.copy(files.first), files.buffers[index]
    first.states = first.states[index : index + 1]
    first.groups = [(settings, range(1)) for settings, members in first.groups if index in members]
    gaps = first.wrapper.get("param_alignment_paddings")
    first.wrapper = {"param_alignment_paddings": gaps and gaps[index : index + 1]}
    states = {key: [parts[rank] for rank in ranks] for key, parts in buffer.states.items()}
    part = FlatBuffer([buffer.masters[rank] for rank in ranks], states)
    return OptimizerFiles(first, [files.places[rank] for rank in ranks], [part])


def _without_zero(shards: Shards, model: ModelFile, match_by_value: bool) -> ZeroContents:
    """Each expert-parallel rank saved its whole optimizer."""
    saved = {}
    for rank, path in sorted(shards.expert_optimizers.items()):
        with interpreting(path):
            saved[rank] = as_dict(open_shard(path).value)["optimizer"]
    wrapper = as_dict(saved.get(0) or model.state.get("optimizer"))
    groups = dig(wrapper.get("optimizer_state_dict", wrapper), "param_groups") or ()
    sizes = filter(None, (re.fullmatch(r"ep_size_(\d{1,6})", str(dig(group, "name"))) for group in groups))
    size = max(max(saved, default=0) + 1, *(int(match[1]) for match in sizes), 1)
    model, parts = read_copied(
        model, list(saved.values()), match_by_value, may_tie=lambda name: not _EXPERT.match(name)
    )
    trained, defects = ZeroOptimizerState(), []
    for part in parts:
        trained.add(part)
    absent = [rank for rank in range(size) if rank not in saved]
    if absent:
        names = [f"expp_rank_{rank}_mp_rank_{shards.mp_rank:02}_optim_states.pt" for rank in absent]
        defects.append(missing_files(shards.folder, "optimizer file", names))
        trained.state_problem = "optimizer files are missing"
    weights = assemble(model, 0, trained.masters, {})
    return ZeroContents(
        "plain", 0, model.world_size, model, weights, trained, defects, ("experts",), Parallel(expert=size)
    )
