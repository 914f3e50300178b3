"""How much memory a transfer may take."""

from __future__ import annotations

import os

from shardwright.errors import UsageError
from shardwright.text import parse_size

VARIABLE = "SHARDWRIGHT_MEMORY"

_NEAR, _DISTANT = 64 << 20, 192 << 20


def memory_budget(*, distant: bool) -> int:
    """Bytes for a transfer's buffers. On distant storage, speed follows the bytes in flight."""
    text = os.environ.get(VARIABLE, "").strip()
    try:
        return parse_size(text) if text else _DISTANT if distant else _NEAR
    except UsageError as error:
        raise UsageError(f"{VARIABLE}: {error.cause}", advice=error.advice) from None
