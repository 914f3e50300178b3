"""The model as a folder that `from_pretrained` loads, written by all ranks at once."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from shardwright.errors import UsageError
from shardwright.tensors import parse_precision
from shardwright.text import parse_size

__all__ = ["write_model"]


def write_model(
    engine: Any,
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    strip_prefix: str | None = None,
    max_shard_size: int | str = "5GB",
    allow_nonfinite: bool = False,
    tokenizer: Any = None,
) -> Path:
    """Collective. A model that `out` holds already is replaced, and its other files stay. Returns `out`."""
    from shardwright.training.final_model.plan import Request
    from shardwright.training.final_model.staging import staged_model

    if "://" in os.fspath(out) or not os.fspath(out):
        raise UsageError(f"{out!r} is not a local folder", advice="Write to a folder, and upload that.")
    folder = Path(out).expanduser()
    precision = None if dtype is None else parse_precision(dtype, "save")
    request = Request(parse_size(max_shard_size), precision, strip_prefix, allow_nonfinite)
    with staged_model(engine, folder, request, tokenizer):
        return folder
