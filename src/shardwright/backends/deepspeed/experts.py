"""The MoE layers of a running job, and this rank's share of their experts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups

from shardwright.distributed.wrapping import require
from shardwright.errors import ModelMismatchError
from shardwright.formats.deepspeed.autoep import is_replaceable, layer_entries, replaced_blocks
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.expert_layers import DATA_FIRST, NUMBERED, ExpertLayer, expert_prefix
from shardwright.formats.deepspeed.files import Shards
from shardwright.formats.deepspeed.holdings import Holding, Holdings
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.replacing import with_autoep, with_own_blocks
from shardwright.huggingface.moe_blocks import MoeBlocks
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.serialization.inert import is_dict


class LiveLayer(NamedTuple):
    """One MoE layer on this rank.

    Attributes:
        across: The process group that has one holder of each share, and `holders` the one that holds this rank's.
        preset: AutoEP's name for the kind of block that it replaced.
    """

    layer: ExpertLayer
    across: Any
    holders: Any
    preset: str | None

    @property
    def share(self) -> int:
        return int(dist.get_rank(self.across))


class LiveExperts:
    """An engine's MoE layers. They are found by any name of their experts' tensors, with or without wrappers."""

    def __init__(self, engine: Any) -> None:
        self._settings = engine._config._param_dict.get("expert_parallel") or {}
        self._data_first = bool(engine._config._param_dict.get(DATA_FIRST))
        self.layers: dict[str, LiveLayer] = {}
        for path, module in engine.module.named_modules() if engine.has_moe_layers else ():
            if (stacked := hasattr(module, "_is_autoep_layer")) or isinstance(module, MoE):
                require(groups, "deepspeed", "_get_expert_parallel_group", "_get_expert_data_parallel_group")
                name = module.ep_group_name if stacked else module.expert_group_name
                prefix = without_torch_wrappers(f"{path}.{'experts.' if stacked else NUMBERED}".lstrip("."))
                self.layers[prefix] = LiveLayer(
                    ExpertLayer(prefix, module.num_experts, module.ep_size, stacked),
                    groups._get_expert_parallel_group(name),
                    groups._get_expert_data_parallel_group(name),
                    module.model_family if stacked else None,
                )

    def of(self, name: str) -> LiveLayer | None:
        """Its `layer` has the prefix as this name spells it."""
        prefix = expert_prefix(name)
        found = self.layers.get(without_torch_wrappers(prefix))
        return found and found._replace(layer=replace(found.layer, prefix=prefix))

    def fitted(self, contents: ZeroContents, names: Collection[str]) -> ZeroContents:
        """The save with AutoEP's layers if the job has them, and else without. `names` are the job's."""
        if not any(live.layer.stacked for live in self.layers.values()):
            return with_own_blocks(contents) if contents.experts.stacked else contents
        if contents.experts.stacked:
            return contents
        own = {*map(without_torch_wrappers, names)}
        blocks, saved = self.blocks(own), contents.weights.tensors
        found = MoeBlocks({prefix: block for prefix, block in blocks.items() if is_replaceable(saved, prefix, block)})
        return with_autoep(contents, found, lambda prefix: f"{prefix}{found[prefix].router}.gate.weight" in own)

    def holdings(self, contents: ZeroContents) -> Holdings:
        """A tensor that no layer of the job has keeps its name, so that a strict load reports it."""
        weights, found = contents.weights, {}
        for name in (*weights.tensors, *weights.missing, *weights.extras):
            live, saved = self.of(name), contents.experts.of(name)
            if live and saved and live.layer.experts != saved.experts:
                cause = f"has {saved.experts} experts in {saved.prefix.rstrip('.')}, and the model {live.layer.experts}"
                raise ModelMismatchError(
                    cause, file=contents.model.path.parent, advice="Build it as the saved run did."
                )
            if held := live.layer.holding(name, live.share) if live and saved else (name, Holding(name)):
                found[held[0]] = held[1]
        return found

    def difference(self, model: ModelFile, shards: Shards, with_state: bool) -> str | None:
        """How the saved job's experts lay otherwise than this one's, in ways that its parameters need not show."""
        layers = [live.layer for live in self.layers.values()]
        degree, entries = max((layer.degree for layer in layers), default=1), layer_entries(model)
        if bool(entries) != any(layer.stacked for layer in layers):
            return f"it was saved {'with' if entries else 'without'} AutoEP"
        saved = len(shards.expert_optimizers) if with_state and not model.state.get("param_shapes") else 0
        saved = entries[0]["ep_size"] if shards.rank_models and entries else saved
        if layers and saved not in (0, degree):
            return f"its experts were split {saved} ways, not {degree}"
        known = is_dict(model.state.get("ds_config"))
        if self._order_matters and known and bool(model.config(DATA_FIRST)) != self._data_first:
            return f"it has the other value of {DATA_FIRST}"
        return None

    def in_doubt(self, model: ModelFile) -> bool:
        """Whether DeepSpeed's own loader might give a rank another's experts, though the layout seems the same.

        A config that was passed as a path hides the order of the ranks. And all ranks get rank 0's frozen experts.
        """
        frozen = map(self.of, map(str, model.fragments))
        hidden = self._order_matters and not is_dict(model.state.get("ds_config"))
        return hidden or any(live and not live.layer.stacked and live.layer.degree > 1 for live in frozen)

    @property
    def _order_matters(self) -> bool:
        return any(1 < live.layer.degree < dist.get_world_size() for live in self.layers.values())

    def blocks(self, names: Collection[str]) -> MoeBlocks:
        """Those that AutoEP replaced, as the module's `names` spell them."""
        found = {live.layer: live.preset for live in map(self.of, names) if live}
        return replaced_blocks(found, names, {**self._settings, "preset_model": next(iter(found.values()), None)})
