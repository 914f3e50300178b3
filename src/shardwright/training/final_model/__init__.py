"""The final model."""

from __future__ import annotations

from typing import Any


def write_model(engine: Any, out: Any, **options: Any) -> Any:
    raise NotImplementedError
