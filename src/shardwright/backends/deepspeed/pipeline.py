"""The stage of a running pipeline that this rank holds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from deepspeed.pipe import TiedLayerSpec

from shardwright.distributed.wrapping import require
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import Holding, Holdings
from shardwright.formats.deepspeed.stages import TIED, key_of, layer_of, one_copy, within_layer


def restore_tied_modules(engine: Any) -> None:
    """Take the weights from the masters, after DeepSpeed's own load. Collective among a stage's ranks.

    DeepSpeed takes them from the layers' files, and a tied layer with a `forward_fn` has none. Its stage gets only
    `tied_weight_attr`, from the first stage, and would make one step with the rest as they were initialized.
    """
    if engine.module.tied_modules and hasattr(engine.optimizer, "update_lp_params"):
        engine.optimizer.update_lp_params()


class LiveStage:
    """An engine's `PipelineModule`.

    Attributes:
        across: The process group that has one rank of each stage.
        layers: This stage's.
        tied: By key, the layers of each tied module, on all stages.
    """

    def __init__(self, engine: Any) -> None:
        module = self._module = engine.module
        require(module, "deepspeed", "_layer_specs", "stage_owner")
        self.across, self._count = engine.mpu.get_pipe_parallel_group(), len(module._layer_specs)
        self.layers = {layer for layer in range(self._count) if module.stage_owner(layer) == module.stage_id}
        self.tied: dict[str, list[int]] = {}
        for layer, spec in enumerate(module._layer_specs):
            if isinstance(spec, TiedLayerSpec):
                self.tied.setdefault(spec.key, []).append(layer)

    def whole_names(self, name: str) -> list[str]:
        """What the whole model calls one of this stage's tensors: a tied module's goes by each of its layers here."""
        key = key_of(name)
        return [f"{layer}.{within_layer(name)}" for layer in self.tied[key] if layer in self.layers] if key else [name]

    def with_own_client_state(self, contents: ZeroContents) -> ZeroContents:
        like = contents.pipeline.like(self._module.stage_id, dist.get_world_size(self.across)).part.model
        model = contents.model.with_module(contents.model.module)
        model.state = model.with_client_state(like, model.state)
        return replace(contents, model=model)

    def holdings(self, contents: ZeroContents) -> Holdings:
        """A saved tensor of one of this stage's layers keeps its name, so that a strict load reports a stray one."""
        pipeline, weights = contents.pipeline, contents.weights
        saved = dict.fromkeys((*weights.tensors, *weights.missing, *weights.extras))
        copies = {name for stage in pipeline.stages for own, name in stage.names.items() if key_of(own)}
        untied, last = self.layers.difference(*self.tied.values()), self._count - 1 in self.layers
        found = {
            name: Holding(name)
            for name in saved
            if name not in copies and ((layer := layer_of(name) or 0) in untied or (last and layer >= self._count))
        }
        for key in self._module.tied_modules:
            layers = sorted(self.tied[key], key=lambda layer: layer not in self.layers)
            every = [stage for stage in pipeline.stages if key in stage.tied]
            users = pipeline.users(key, self.layers.intersection(layers), self._count) or every
            found |= {own: Holding(name) for own, name in one_copy(contents, users, key).items()}
            for inner in self._module.tied_modules[key].state_dict():  # what is not trained is in the layers' files
                if filed := [f"{layer}.{inner}" for layer in layers if f"{layer}.{inner}" in saved]:
                    found.setdefault(f"{TIED}{key}.{inner}", Holding(filed[0]))
        return found | self._aliases(found, contents)

    def _aliases(self, found: Holdings, contents: ZeroContents) -> dict[str, Holding]:
        """A layer's file has a copy for each name of a parameter, and only the trained one has its master."""
        names: dict[int, list[str]] = {}
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            if name in found:
                names.setdefault(id(parameter), []).append(name)
        aliases: dict[str, Holding] = {}
        for same in names.values():
            trained = [name for name in same if found[name].name in contents.optimizer.masters]
            aliases |= {name: found[(trained or same)[0]] for name in same if name not in trained}
        return aliases
