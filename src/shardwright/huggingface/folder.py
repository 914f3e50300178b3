"""The weights of a model folder: under which names, and in which files. `export` and `save_model` both plan here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.huggingface.diffusion import WEIGHTS_STEM, is_diffusers
from shardwright.huggingface.names import for_from_pretrained
from shardwright.huggingface.ties import retied
from shardwright.serialization.weights import sharded_files
from shardwright.tensors import Source, Tensor


@dataclass(frozen=True)
class ModelFolder:
    """A folder's weights as `from_pretrained` will find them, and the safetensors files and index that hold them."""

    tensors: Mapping[str, Tensor]
    files: Mapping[str, Source]


def without_aliases(
    tensors: Mapping[str, Tensor], tied: Mapping[str, str], config: Mapping[str, Any] | None, how: str | None = None
) -> dict[str, Tensor]:
    """Leave out tied names. By default only those that transformers will tie again, given the model's config.

    `how` may instead be "copy", to keep them all, or "drop", to keep one name for each tensor.
    """
    dropped = retied(tied, config) if config and how != "copy" else set()
    by_owner: dict[str, list[str]] = {}
    for name in sorted(tensors, key=lambda name: (name in dropped, name in tied)):
        by_owner.setdefault(tied.get(name, name), []).append(name)
    gone = {name for _kept, *others in by_owner.values() for name in others if how == "drop" or name in dropped}
    return {name: tensor for name, tensor in tensors.items() if name not in gone}


def plan_model_folder(
    tensors: Mapping[str, Tensor],
    tied: Mapping[str, str],
    config: dict[str, Any] | None,
    max_bytes: int,
    how_tied: str | None = None,
) -> ModelFolder:
    """`tensors` have the live model's names. Without a config they keep them."""
    kept = without_aliases(tensors, tied, config, how_tied)
    published = for_from_pretrained(kept, config) if config else kept
    return ModelFolder(
        published, sharded_files(published, max_bytes, WEIGHTS_STEM if is_diffusers(config) else "model")
    )
