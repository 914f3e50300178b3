"""DeepSpeed MoE and AutoEP: the optimizer state of an expert is cut only among the ranks that hold it."""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from shardwright.checkpoint.degrees import Parallel
from shardwright.checkpoint.state import OptimizerGroup
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed import autoep
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.expert_files import whole_module
from shardwright.formats.deepspeed.expert_layers import DATA_FIRST, ExpertLayer, ExpertLayers, ExpertRanks, Stretch
from shardwright.formats.deepspeed.files import Shards, missing_files, open_shard, unknown_layout
from shardwright.formats.deepspeed.flat import read_flat
from shardwright.formats.deepspeed.group import optimizer_files, read_shards, uses_zero
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import ZERO3_MASTERS, FlatBuffer, OptimizerFiles
from shardwright.formats.deepspeed.plain import read_copied
from shardwright.formats.deepspeed.state_dict import assemble
from shardwright.formats.deepspeed.zero3 import read_zero3
from shardwright.serialization.inert import as_dict, as_int, dig, is_dict
from shardwright.serialization.torch_reader import interpreting
from shardwright.tensors import Shape, Tensor
from shardwright.transfer.joins import concatenate
from shardwright.transfer.samples import rounds_to


def read_experts(shards: Shards, model: ModelFile, match_by_value: bool) -> ZeroContents:
    with interpreting(model.path):
        module, layers = whole_module(shards, model)
        whole = model.with_module(module)
        zero = uses_zero(model, bool(optimizer_files(shards, model)))
        blocks = autoep.replaced_blocks(layers, module, as_dict(model.config("expert_parallel")))
    if zero:
        reader = _ExpertBuffers(whole, layers)
        contents = read_shards(shards, match_by_value=match_by_value, model=whole, buffers=reader.read)
        layers = ExpertLayers(replace(layer, degree=reader.degree(layer)) for layer in layers)
        contents = replace(contents, parallel=Parallel(expert=layers.degree), data_first=reader.data_first)
    else:
        with interpreting(model.path):
            contents = _without_zero(shards, whole, layers, match_by_value)
    contents.weights.replaced = blocks
    return replace(contents, kinds=("experts", "autoep") if layers.stacked else ("experts",), experts=layers)


class _ExpertBuffers:
    """In a flat buffer of experts, the ranks that hold one share have the parts of one whole."""

    def __init__(self, model: ModelFile, layers: ExpertLayers) -> None:
        self._model, self._layers = model, layers
        self._degrees: dict[str, int] = {}
        self.data_first = bool(model.config(DATA_FIRST))

    def read(
        self, files: OptimizerFiles, shapes: Sequence[Mapping[str, Shape]], release: tuple[int, ...]
    ) -> ZeroOptimizerState:
        """Which ranks share an expert is a setting. A config that was passed as a path hides it; the values show it."""
        if ZERO3_MASTERS in files.first.wrapper:
            return self._read(files, shapes, release, self._recorded_counts(files))
        counts = files.first.partition_counts
        if is_dict(self._model.state.get("ds_config")):
            return self._read(files, shapes, release, counts)
        for data_first in (False, True):
            self.data_first = data_first
            trained = self._read(files, shapes, release, counts)
            experts = [name for name in trained.masters if self._layers.of(name)]
            if all(self._as_filed(name, trained.masters[name]) for name in experts):
                return trained
        cause = "its optimizer files do not hold the values that its expert files have"
        raise DamagedError(cause, file=self._model.path.parent, code="shards-mixed")

    def degree(self, layer: ExpertLayer) -> int:
        """Nothing shows that of a layer whose experts are all frozen, so it gets the others' as far as it can."""
        return self._degrees.get(layer.prefix) or math.gcd(max(self._degrees.values(), default=1), layer.experts)

    def _as_filed(self, name: str, master: Tensor) -> bool:
        return rounds_to(master, self._model.views[name].tensor())

    def _recorded_counts(self, files: OptimizerFiles) -> list[int]:
        """At stage 3, rank 0 lists the ranks that it shares each buffer with."""
        world_size = len(files.places)
        listed = [[*map(as_int, each["partition_ranks"])] for each in files.first.wrapper[autoep.PARTITION_GROUPS]]
        self.data_first = any(1 < len(ranks) < world_size and ranks[1] == 1 for ranks in listed)
        for ranks in listed:
            if ranks != [*ExpertRanks(world_size, world_size // len(ranks), self.data_first).holders(0)]:
                raise unknown_layout(files.first.path, "experts that are shared among ranks in an unknown way")
        return [len(ranks) for ranks in listed]

    def _read(
        self,
        files: OptimizerFiles,
        shapes: Sequence[Mapping[str, Shape]],
        release: tuple[int, ...],
        counts: Sequence[int],
    ) -> ZeroOptimizerState:
        first, world_size = files.first, len(files.places)
        buffers = []
        for index, (members, count) in enumerate(zip(shapes, counts, strict=True)):
            if world_size % count:
                raise ValueError(f"a group cut {count} ways among {world_size} ranks")
            ranks, shares = ExpertRanks(world_size, world_size // count, self.data_first), []
            for share in range(ranks.degree):
                named = [{self._stretch(n, s, share, ranks.degree).name: s for n, s in members.items()}]
                part = _part(files, index, ranks.holders(share))
                shares.append(
                    read_zero3(part, named) if ZERO3_MASTERS in first.wrapper else read_flat(part, named, release)
                )
            buffers.append(_joined(shares))
        trained = ZeroOptimizerState(wrapper=first.wrapper, rank_setting=files.rank_setting)
        for buffer in buffers:
            trained.add(buffer)
        if len(trained.groups) == len(buffers):  # at stage 3, a group may have any number of buffers
            trained.groups = [
                OptimizerGroup(
                    {name: shape for index in members for name, shape in trained.groups[index].shapes.items()},
                    settings,
                    {key: value for index in members for key, value in trained.groups[index].scalars.items()},
                )
                for settings, members in first.groups
            ]
        self._require_alike(trained)
        return trained

    def _stretch(self, name: str, shape: Shape, share: int, degree: int) -> Stretch:
        layer = self._layers.of(name)
        if layer is None:
            if degree > 1:
                raise unknown_layout(self._model.path, f"experts that are not DeepSpeed's MoE layers, such as {name}")
            return Stretch(name, shape, 0)
        if self._degrees.setdefault(layer.prefix, layer.degree if layer.stacked else degree) != degree:
            raise ValueError(f"the experts of {layer.prefix} are split in two ways")
        found = replace(layer, degree=degree).stretch(name, shape, share)
        if found.name not in self._model.views:
            raise ValueError(f"no expert file has {found.name}")
        return found

    def _require_alike(self, trained: ZeroOptimizerState) -> None:
        """Only rank 0's parameters are listed, so the other ranks must have trained the same of theirs."""

        def within(names: Iterable[str]) -> dict[str, tuple[str, str]]:
            layers = {name: layer for name in names if (layer := self._layers.of(name)) and not layer.stacked}
            return {name: (layer.prefix, layer.number(name)[1]) for name, layer in layers.items()}

        kinds = set(within(trained.masters).values())
        for name, kind in within(self._model.views).items():
            if kind in kinds and name not in trained.masters:
                raise unknown_layout(self._model.path, f"experts of which only some were trained, such as not {name}")


def _joined(shares: Sequence[ZeroOptimizerState]) -> ZeroOptimizerState:
    """One buffer of all shares. A name that each of them has is a stack of experts."""

    def stacked(held: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        parts = defaultdict(list)
        for name, tensor in (item for each in held for item in each.items()):
            parts[name].append(tensor)
        return {name: concatenate(each, 0) if each[1:] else each[0] for name, each in parts.items()}

    whole = ZeroOptimizerState(stacked(share.masters for share in shares))
    whole.state_problem = next(filter(None, (share.state_problem for share in shares)), None)
    for name in () if whole.state_problem else whole.masters:
        whole.state[name] = stacked(share.state[name] for share in shares if name in share.state)
    shapes = {name: master.shape for name, master in whole.masters.items()}
    whole.groups = [replace(group, shapes=shapes) for group in shares[0].groups]
    return whole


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


def _without_zero(shards: Shards, model: ModelFile, layers: ExpertLayers, match_by_value: bool) -> ZeroContents:
    """Each expert-parallel rank saved its whole optimizer."""
    saved = {}
    for rank, path in sorted(shards.expert_optimizers.items()):
        with interpreting(path):
            saved[rank] = as_dict(open_shard(path).value)["optimizer"]
    wrapper = as_dict(saved.get(0) or model.state.get("optimizer"))
    groups = dig(wrapper.get("optimizer_state_dict", wrapper), "param_groups") or ()
    sizes = filter(None, (re.fullmatch(r"ep_size_(\d{1,6})", str(dig(group, "name"))) for group in groups))
    size = max(max(saved, default=0) + 1, *(int(match[1]) for match in sizes), layers.degree)
    model, parts = read_copied(model, list(saved.values()), match_by_value, may_tie=lambda name: not layers.of(name))
    trained, defects = ZeroOptimizerState(), []
    for part in parts:
        trained.add(part)
    trained.groups = [
        replace(same[0], shapes={name: shape for group in same for name, shape in group.shapes.items()})
        for same in zip(*(part.groups for part in parts), strict=False)
    ]
    absent = [rank for rank in range(size) if rank not in saved]
    if absent:
        names = [f"expp_rank_{rank}_mp_rank_{shards.mp_rank:02}_optim_states.pt" for rank in absent]
        defects.append(missing_files(shards.folder, "optimizer file", names))
        trained.state_problem = "optimizer files are missing"
    weights = assemble(model, 0, trained.masters, {})
    return ZeroContents("plain", 0, model.world_size, model, weights, trained, defects, parallel=Parallel(expert=size))
