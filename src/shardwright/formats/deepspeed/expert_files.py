"""The state dict of a mixture of experts, whose model file leaves the experts to files of their own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardwright.formats.deepspeed import autoep
from shardwright.formats.deepspeed.expert_layers import NUMBERED, ExpertLayer, ExpertLayers
from shardwright.formats.deepspeed.files import MAX_RANKS, Shards, expert_file_name, missing_files, open_shard
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.inert import as_dict, as_int
from shardwright.serialization.pickled_tensors import as_tensor, pickled_tensor
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.tensors import Tensor
from shardwright.transfer.sources import Chain, Zeros

_EXPERT = re.compile(rf"(?P<prefix>.*{re.escape(NUMBERED)})(?P<number>\d{{1,6}})\.")


def whole_module(shards: Shards, model: ModelFile) -> tuple[dict[str, Any], ExpertLayers]:
    """The state dict with each layer's experts after its router, and the layers. Only AutoEP records their degree."""
    stacked = autoep.recorded_layers(model, bool(shards.rank_models))
    counts = model.state["num_experts"]
    counts = [as_int(count) for count in (counts if isinstance(counts, list) else [counts])]
    if sum(counts) > MAX_RANKS or any(counts[number] != layer.experts for number, layer in stacked.items()):
        raise ValueError(f"{sum(counts)} experts")
    wanted: list[tuple[int | None, int]] = [(layer, e) for layer, count in enumerate(counts) for e in range(count)]
    if model.release < (0, 6) and not any(layer is not None for layer, _ in shards.experts):
        wanted = [(None, expert) for expert in range(max(counts))]
    elif stacked and shards.rank_models:
        wanted = []
    if absent := [expert_file_name(*key, shards.mp_rank) for key in wanted if key not in shards.experts]:
        raise missing_files(shards.folder, "expert file", absent)
    layers: dict[str, ExpertLayer] = {}
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    matrices: dict[str, list[Tensor]] = defaultdict(list)
    opened = opening_ahead(open_shard, (shards.experts[key] for key in wanted))
    for number, expert in wanted:
        with interpreting(shards.experts[number, expert]):
            saved = as_dict(opened(shards.experts[number, expert]).value)
            if number is not None and (layer := stacked.get(number)):
                layers[layer.prefix] = layer
                for name in (layer.prefix + matrix for matrix in autoep.MATRICES):
                    matrices[name].append(as_tensor(saved[f"{name}.{expert}"]))
                continue
            for name, value in saved.items():
                match = _EXPERT.match(name)
                if match is None or int(match["number"]) != expert or name in entries[match["prefix"]]:
                    raise ValueError(f"{name} is not one of this expert's tensors")
                entries[match["prefix"]][name] = value
                layers[match["prefix"]] = ExpertLayer(match["prefix"], expert + 1)
    for _, layer in sorted(stacked.items()):
        layers[layer.prefix] = layer
        for name in (layer.prefix + matrix for matrix in autoep.MATRICES):
            whole = _stack(matrices[name]) if wanted else Tensor(model.precision, (0,), Zeros(0))
            entries[layer.prefix][name] = pickled_tensor(whole)
    found = ExpertLayers(layers.values())
    return _with_ties(_in_order(model.module, entries, found), model, found), found


def _stack(experts: list[Tensor]) -> Tensor:
    first = experts[0]
    if len(first.shape) != 2 or any((each.dtype, each.shape) != (first.dtype, first.shape) for each in experts):
        raise ValueError("the experts of one layer differ in shape or type")
    return Tensor(first.dtype, (len(experts), *first.shape), Chain(each.source for each in experts))


def _in_order(dense: Mapping[str, Any], experts: Mapping[str, dict[str, Any]], layers: ExpertLayers) -> dict[str, Any]:
    routers = {
        f"{autoep.block_prefix(layer)}router." if layer.stacked else layer.prefix.rsplit("experts.", 2)[0]: layer.prefix
        for layer in layers
    }
    last = {
        routers[name[: dot + 1]]: name
        for name in dense
        for dot, letter in enumerate(name)
        if letter == "." and name[: dot + 1] in routers
    }
    after = {name: prefix for prefix, name in last.items()}
    module: dict[str, Any] = {}
    for name, value in dense.items():
        module[name] = value
        module |= experts[after[name]] if name in after else {}
    for entries in experts.values():
        module |= entries
    return module


def _with_ties(module: dict[str, Any], model: ModelFile, layers: ExpertLayers) -> dict[str, Any]:
    """Each tensor was copied before it was saved, so the pickle no longer shows which were tied."""
    for alias, owner in as_dict(model.state.get("shared_params")).items():
        here, there = model.views.get(alias), model.views.get(owner)
        if here and there and here.shape == there.shape and here.storage.numel:
            module[alias] = module[owner]
    return module | {alias: module[owner] for alias, owner in autoep.router_aliases(module, layers).items()}
