"""MiCS, which DeepSpeed 0.16 to 0.18 can save but not load."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def loadable(optimizer: Any) -> Iterator[None]:
    """MiCS's `load_state_dict` only calls ZeRO-3's, and lacks an argument that the engine passes. Go straight there."""
    if type(optimizer).__name__ != "MiCS_Optimizer":
        yield
        return
    optimizer.load_state_dict = super(type(optimizer), optimizer).load_state_dict
    try:
        yield
    finally:
        del optimizer.load_state_dict
