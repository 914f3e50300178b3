"""What can be asked of a parameter without importing DeepSpeed."""

from __future__ import annotations

from typing import Any


def is_partitioned(parameter: Any) -> bool:
    """Whether ZeRO-3 has left only a placeholder of it on this rank."""
    return hasattr(parameter, "ds_id")
