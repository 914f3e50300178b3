"""Export, check, reshard and resume DeepSpeed ZeRO checkpoints.

The names in `__all__` are the whole public API. They load on first use, so importing the package costs nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.checkpoint.handle import Checkpoint, open_checkpoint
    from shardwright.checkpoint.lazy import LazyTensor
    from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
    from shardwright.operations.export import ExportResult, export
    from shardwright.operations.load_into import LoadResult, load_into

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "DamagedError",
    "ExportResult",
    "LazyTensor",
    "LoadResult",
    "ShardwrightError",
    "UnsupportedError",
    "export",
    "load_into",
    "open_checkpoint",
]

_HOMES = {
    "checkpoint.handle": ("Checkpoint", "open_checkpoint"),
    "checkpoint.lazy": ("LazyTensor",),
    "errors": ("DamagedError", "ShardwrightError", "UnsupportedError"),
    "operations.export": ("ExportResult", "export"),
    "operations.load_into": ("LoadResult", "load_into"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
