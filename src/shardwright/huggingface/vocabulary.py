"""The tensors that have a row for each token, and the signs that a run resized them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.huggingface.architectures import architecture_of, within
from shardwright.huggingface.files import read_config
from shardwright.huggingface.hub import find_model
from shardwright.storage.paths import LocalPath, StoragePath

_USUAL = re.compile(r"(?<![^.])(embed_tokens|embed_in|word_embeddings|wte|shared|lm_head|embed_out)\.(weight|bias)$")
_TOKENIZER_START = 4 << 20  # tokenizer.json lists the added tokens before the vocabulary


def spans_vocabulary(name: str, config: Mapping[str, Any] | None) -> bool:
    """`name` is the base model's own, without PEFT's prefix or layers."""
    model = architecture_of(config)
    layers = [each.rpartition(".")[0] for each in (model.embedding, model.head) if each] if model else []
    layer, _, leaf = name.rpartition(".")
    return bool(_USUAL.search(name)) or (layer in layers and leaf in ("weight", "bias"))


def stated_size(config: Mapping[str, Any] | None) -> int | None:
    size = within(config or {}, ["text_config"]).get("vocab_size", (config or {}).get("vocab_size"))
    return size if isinstance(size, int) else None


def find_start(name: object) -> StoragePath | None:
    """The model that a run started from, by the name that it was loaded by, if this machine has its config."""
    try:
        folder = LocalPath(find_model(name)) if name and isinstance(name, str) else None
        return folder if folder and read_config([folder]) else None
    except ShardwrightError:
        return None


def tokens_needed(folder: StoragePath) -> int:
    """One more than the highest id among the added tokens of the tokenizer in `folder`. 0 if there is none."""
    patterns = {
        "tokenizer.json": rb'"id":\s*(\d{1,9}),\s*"content"',
        "tokenizer_config.json": rb'"(\d{1,9})":\s*\{\s*"content"',
        "added_tokens.json": rb'":\s*(\d{1,9})\s*[,}]',
    }
    found = [
        int(number)
        for name, pattern in patterns.items()
        if (file := folder / name).is_file()
        for number in re.findall(pattern, file.read(0, min(file.size(), _TOKENIZER_START)))
    ]
    return max(found, default=-1) + 1
