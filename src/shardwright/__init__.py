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
    from shardwright.frameworks.attach import Attachment, attach, save_model, wait
    from shardwright.operations.diff import DiffResult, diff
    from shardwright.operations.export import ExportResult, export
    from shardwright.operations.gather import GatherResult, gather
    from shardwright.operations.inspect import InspectResult, inspect
    from shardwright.operations.latest import LatestResult, latest
    from shardwright.operations.load_into import LoadResult, load_into
    from shardwright.operations.prune import PruneResult, prune
    from shardwright.operations.reshard import ReshardResult, reshard
    from shardwright.operations.verify import VerifyResult, verify
    from shardwright.preflight.doctor import DoctorResult, doctor
    from shardwright.preflight.status import StatusResult, status

__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "Checkpoint",
    "DamagedError",
    "DiffResult",
    "DoctorResult",
    "ExportResult",
    "GatherResult",
    "InspectResult",
    "LatestResult",
    "LazyTensor",
    "LoadResult",
    "PruneResult",
    "ReshardResult",
    "ShardwrightError",
    "StatusResult",
    "UnsupportedError",
    "VerifyResult",
    "attach",
    "diff",
    "doctor",
    "export",
    "gather",
    "inspect",
    "latest",
    "load_into",
    "open_checkpoint",
    "prune",
    "reshard",
    "save_model",
    "status",
    "verify",
    "wait",
]

_HOMES = {
    "checkpoint.handle": ("Checkpoint", "open_checkpoint"),
    "checkpoint.lazy": ("LazyTensor",),
    "errors": ("DamagedError", "ShardwrightError", "UnsupportedError"),
    "frameworks.attach": ("Attachment", "attach", "save_model", "wait"),
    "operations.diff": ("DiffResult", "diff"),
    "operations.export": ("ExportResult", "export"),
    "operations.gather": ("GatherResult", "gather"),
    "operations.inspect": ("InspectResult", "inspect"),
    "operations.latest": ("LatestResult", "latest"),
    "operations.load_into": ("LoadResult", "load_into"),
    "operations.prune": ("PruneResult", "prune"),
    "operations.reshard": ("ReshardResult", "reshard"),
    "operations.verify": ("VerifyResult", "verify"),
    "preflight.doctor": ("DoctorResult", "doctor"),
    "preflight.status": ("StatusResult", "status"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
