"""Export, check, reshard and resume DeepSpeed ZeRO and FSDP checkpoints.

The names in `__all__` are the whole public API. They load on first use, so importing the package costs nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.commands.average import AverageResult, average
    from shardwright.commands.diff import DiffResult, diff
    from shardwright.commands.doctor import DoctorResult, doctor
    from shardwright.commands.export import ExportResult, export
    from shardwright.commands.follow import follow
    from shardwright.commands.gather import GatherResult, gather
    from shardwright.commands.history import HistoryResult, history
    from shardwright.commands.inspect import InspectResult, inspect
    from shardwright.commands.latest import LatestResult, latest
    from shardwright.commands.load_into import LoadResult, load_into
    from shardwright.commands.open_checkpoint import Checkpoint, LazyTensor, open_checkpoint
    from shardwright.commands.prune import PruneResult, prune
    from shardwright.commands.reshard import ReshardResult, reshard
    from shardwright.commands.status import StatusResult, status
    from shardwright.commands.verify import VerifyResult, verify
    from shardwright.distributed.attachment import Attachment
    from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
    from shardwright.integrations.attach import attach, save_model, wait

__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "AverageResult",
    "Checkpoint",
    "DamagedError",
    "DiffResult",
    "DoctorResult",
    "ExportResult",
    "GatherResult",
    "HistoryResult",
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
    "average",
    "diff",
    "doctor",
    "export",
    "follow",
    "gather",
    "history",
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
    "commands.open_checkpoint": ("Checkpoint", "LazyTensor", "open_checkpoint"),
    "errors": ("DamagedError", "ShardwrightError", "UnsupportedError"),
    "integrations.attach": ("Attachment", "attach", "save_model", "wait"),
    "commands.average": ("AverageResult", "average"),
    "commands.diff": ("DiffResult", "diff"),
    "commands.export": ("ExportResult", "export"),
    "commands.gather": ("GatherResult", "gather"),
    "commands.follow": ("follow",),
    "commands.history": ("HistoryResult", "history"),
    "commands.inspect": ("InspectResult", "inspect"),
    "commands.latest": ("LatestResult", "latest"),
    "commands.load_into": ("LoadResult", "load_into"),
    "commands.prune": ("PruneResult", "prune"),
    "commands.reshard": ("ReshardResult", "reshard"),
    "commands.verify": ("VerifyResult", "verify"),
    "commands.doctor": ("DoctorResult", "doctor"),
    "commands.status": ("StatusResult", "status"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
