"""A save for a job that has AutoEP's layers where the saved one had the model's own MoE blocks, or the reverse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from shardwright.checkpoint import moe_blocks
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.expert_layers import ExpertLayer, ExpertLayers
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.huggingface.moe_blocks import GATE, MoeBlocks
from shardwright.serialization.inert import as_dict, is_dict


def with_own_blocks(contents: ZeroContents) -> ZeroContents:
    """A block whose names are not known stays AutoEP's."""
    blocks = contents.weights.replaced
    weights, optimizer = moe_blocks.restored(contents.weights, contents.optimizer, blocks)
    model = _renamed(contents.model, lambda name: [blocks.own_name(name)])
    left = ExpertLayers(layer for layer in contents.experts if not blocks.split(layer.prefix)[0])
    return replace(contents, model=model, weights=weights, optimizer=optimizer, experts=left)


def with_autoep(contents: ZeroContents, blocks: MoeBlocks, aliased: Callable[[str], bool]) -> ZeroContents:
    """`aliased` is whether the layer with this prefix lists its router under the block's name for it too."""
    weights, optimizer = moe_blocks.replaced(contents.weights, contents.optimizer, blocks)
    model = _renamed(contents.model, blocks.replaced_names)
    aliases = {}
    for name in model.module:
        prefix, rest = blocks.split(name)
        if prefix and rest.startswith("router.") and aliased(prefix):
            aliases[f"{prefix}{blocks[prefix].router}{rest.removeprefix('router')}"] = name
    model.module |= {alias: model.module[owner] for alias, owner in aliases.items()}
    weights.tied |= aliases
    weights.tensors |= {alias: weights.tensors[owner] for alias, owner in aliases.items() if owner in weights.tensors}
    stacks = {prefix: weights.tensors[prefix + GATE] for prefix in blocks}
    layers = [ExpertLayer(f"{prefix}experts.", stack.shape[0], 1, True) for prefix, stack in stacks.items()]
    return replace(contents, model=model, weights=weights, optimizer=optimizer, experts=ExpertLayers(layers))


def _renamed(model: ModelFile, names_of: Callable[[str], list[str]]) -> ModelFile:
    """Its state dict still gives each tensor's type. The values are those of `Weights`."""

    def renamed(named: Mapping[str, object]) -> dict[str, object]:
        return {new: value for name, value in named.items() for new in names_of(str(name))}

    other = model.with_module(renamed(model.module))
    other.buffer_names = {new for name in model.buffer_names for new in names_of(name)}
    shared = {alias: names_of(str(owner))[0] for alias, owner in as_dict(model.state.get("shared_params")).items()}
    other.state = model.state | {"shared_params": {a: o for a, o in renamed(shared).items() if a != o}}
    if is_dict(frozen := model.state.get("frozen_param_shapes")):
        other.state["frozen_param_shapes"] = renamed(as_dict(frozen))
    return other
