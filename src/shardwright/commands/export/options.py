"""What the user asked of an export."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardwright.commands.export.selection import Patterns
from shardwright.errors import UsageError
from shardwright.tensors import FP32, DType


@dataclass(frozen=True)
class ExportOptions:
    """`export`'s options. `suffix` is None for a folder."""

    suffix: str | None = None
    precision: DType = FP32
    max_bytes: int = 2**62
    patterns: Patterns = field(default_factory=lambda: Patterns((), (), None))
    tied: str | None = None
    optimizer: bool = False
    allow_missing: bool = False
    adapter: bool = False
    merge_lora: bool = False
    base: str | None = None
    weights: str | None = None
    allow_nonfinite: bool = False

    def __post_init__(self) -> None:
        if self.weights not in (None, "masters", "working"):
            raise UsageError(f"{self.weights!r} is not a version of the weights", advice="Choose masters or working.")
        if self.tied not in (None, "copy", "drop"):
            raise UsageError(f"{self.tied!r} is not a way to treat tied weights", advice="Choose copy or drop.")
        if self.adapter and self.merge_lora:
            raise UsageError("--adapter and --merge-lora exclude each other", advice="Export twice for both.")
        if self.adapter and self.suffix:
            advice = f"Give a name that does not end in {self.suffix}."
            raise UsageError("an adapter is a folder, with its config beside its weights", advice=advice)
