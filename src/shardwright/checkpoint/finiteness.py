"""What a job recorded of whether its weights were finite when it saved."""

from __future__ import annotations

from typing import Any

from shardwright.checkpoint.manifest import Manifest
from shardwright.serialization.inert import dig

TOPIC = "values"


def encode(finite: bool) -> dict[str, Any]:
    return {"version": 1, "finite": finite}


def recorded_finite(manifest: Manifest | None) -> bool | None:
    """None if the job did not say."""
    finite = dig(manifest.recorded, TOPIC, "finite") if manifest else None
    return finite if isinstance(finite, bool) else None
