"""Whether, and by which rules, `from_pretrained` loads a model whose MoE blocks were restored from AutoEP's layers.

AutoEP also takes blocks that are transposed, are lists of experts or keep their routing bias elsewhere, and it records
none of that. So restored names count only for a model whose blocks are known.
"""

from __future__ import annotations

from collections.abc import Collection

from shardwright.errors import UnsupportedError
from shardwright.huggingface.architectures import Config
from shardwright.huggingface.folder import stock_loader
from shardwright.huggingface.moe_blocks import EXPERTS_FIRST, GATE, ROUTER, MoeBlocks
from shardwright.huggingface.record import Loader
from shardwright.huggingface.rules import Pass

_ADVICE = "Export a checkpoint to one file, such as model.safetensors, and load its tensors into the model."


def restored_loader(
    blocks: MoeBlocks, config: Config | None, names: Collection[str], loaded: Collection[str] | None = None
) -> Loader:
    """As `stock_loader`, which it is for a model that AutoEP has not touched."""
    if config and (left := replaced_block(names)):
        cause = f"AutoEP replaced {left}, and nothing shows how that block held its experts"
        raise UnsupportedError(cause, advice=_ADVICE, code="not-loadable")
    if not blocks or not config:
        return stock_loader(config, names, loaded)
    if config.get("model_type") in EXPERTS_FIRST:  # code of its own, as DeepSeek's, reads the same files
        config = {key: value for key, value in config.items() if key != "auto_map"}
    elif not _is_standard(blocks, config, names):
        cause = f"AutoEP has no preset for {config.get('model_type')}, and nothing shows how its MoE blocks were built"
        raise UnsupportedError(cause, advice=_ADVICE, code="not-loadable")
    return stock_loader(config, names, None if loaded and replaced_block(loaded) else loaded)


def replaced_block(names: Collection[str]) -> str | None:
    """The first that has AutoEP's names."""
    prefixes = (name.removesuffix(ROUTER) for name in names if name.endswith(ROUTER))
    return next((prefix.rstrip(".") for prefix in prefixes if prefix + GATE in names), None)


def _is_standard(blocks: MoeBlocks, config: Config, names: Collection[str]) -> bool:
    """Whether transformers stacks each expert's two matrices, one below the other, and there is no routing bias."""
    rules = Pass(stock_loader(config, names).spelling.rules, saving=True)
    fused = tuple({block.fused for block in blocks.values()})
    converters = [rules.converter(name) for name in names if name.endswith(fused)]
    steps = [found and [(step["op"], step.get("dim")) for step in found[0].operations] for found in converters]
    biased = any(name.endswith("e_score_correction_bias") for name in names)
    return not biased and all(each == [("Chunk", 1), ("SplitModulelist", 0)] for each in steps)
