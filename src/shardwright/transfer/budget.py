"""How much memory a transfer may take."""

from __future__ import annotations

import os

from shardwright.errors import UsageError
from shardwright.text import parse_size

VARIABLE = "SHARDWRIGHT_MEMORY"

_NEAR, _DISTANT = 64 << 20, 192 << 20


class SettingError(UsageError):
    """The variable holds no size. That says nothing about any file."""


def memory_budget(*, distant: bool) -> int:
    """Bytes for a transfer's buffers. On distant storage, speed follows the bytes in flight."""
    text = os.environ.get(VARIABLE, "").strip()
    try:
        budget = parse_size(text) if text else _DISTANT if distant else _NEAR
    except UsageError as error:
        raise SettingError(f"{VARIABLE}: {error.cause}", advice=error.advice) from None
    if text.isdigit() and budget < 1 << 20:
        raise SettingError(f"{VARIABLE}: {text} is a number of bytes", advice=f"Add a unit, as in {text}MiB.")
    return budget


def check_budget() -> None:
    """Refuse a mistyped one before any work, so that no checkpoint is blamed for it."""
    memory_budget(distant=False)
