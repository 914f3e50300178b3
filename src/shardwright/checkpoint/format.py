"""What either kind of output consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardwright.checkpoint.batches import Batch
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source


@dataclass
class WritePlan:
    """Nothing has been written yet.

    Attributes:
        files: By relative path. The same arguments give the same bytes.
        prove: Raises unless the folder that it is shown holds the result.
        watch: Sees each file on its way out, and `last` then gives the files that depend on that.
    """

    files: dict[str, Callable[[], Source]]
    prove: Callable[[StoragePath], None]
    notes: list[str]
    job: TargetJob | None = None
    keep: list[str] = field(default_factory=list)
    batch: Batch | None = None
    new_batch: Batch | None = None
    watch: Callable[[str, Source], Source] = field(default=lambda _name, source: source)
    last: Callable[[], Mapping[str, Source]] = dict
