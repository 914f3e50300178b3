"""What `attach` was asked for, and the handle that it returns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.manifest import Lineage, Manifest
from shardwright.checkpoint.position import UNCOUNTED, Position
from shardwright.distributed import job, pending
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import DEFAULT_TIMEOUT, Disks
from shardwright.errors import UsageError
from shardwright.transfer.budget import check_budget


@dataclass(frozen=True)
class Options:
    """The keywords of `attach`, which describes them."""

    background: bool = False
    after_save: Callable[[Path], object] | None = None
    save_on_signal: bool | str | os.PathLike[str] = False
    fresh_state: bool = False
    replicas: int = 1
    mirror: str | None = None
    log_dir: str | os.PathLike[str] | None = None
    log_each_rank: bool = False
    hang_report: float = 20.0
    timeout: float = DEFAULT_TIMEOUT
    total_steps: int | None = None
    restart_epoch: bool = False

    def __post_init__(self) -> None:
        if self.after_save is not None and not callable(self.after_save):
            raise UsageError(f"after_save is {self.after_save!r}", advice="Give a function that takes a path.")
        if not isinstance(self.replicas, int) or self.replicas < 1:
            raise UsageError(f"replicas is {self.replicas!r}", advice="Give the number of copies: 1 or more.")
        if self.total_steps is not None and (not isinstance(self.total_steps, int) or self.total_steps < 1):
            raise UsageError(f"total_steps is {self.total_steps!r}", advice="Give a number of steps: 1 or more.")
        for name in ("hang_report", "timeout"):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
                raise UsageError(f"{name} is {seconds!r}", advice="Give a number of seconds above 0.")

    def updated(self, other: Options) -> Options:
        """These options, with those that `other` changes from their defaults."""
        given = {field.name: getattr(other, field.name) for field in fields(other)}
        changed = {name: value for name, value in given.items() if value != getattr(Options, name)}
        if other.timeout is not DEFAULT_TIMEOUT:
            changed["timeout"] = other.timeout
        return replace(self, **changed)


class Committed(NamedTuple):
    """A save that is whole and durable on every disk.

    Attributes:
        root: The folder that `save_checkpoint` was given, with `latest` and the framework's files.
        folder: The tag folder, with the shards and the manifest.
        path: Whichever of the two the framework calls a checkpoint.
        manifest: Whole on the leader of each disk. On another rank it lists that rank's files alone.
        disks: Which ranks see the same `root`.
    """

    root: Path
    folder: Path
    path: Path
    manifest: Manifest
    disks: Disks


class Tracker(Protocol):
    """Follows a job through its data. Both methods give None before it has an engine or has begun."""

    def position(self) -> Position | None: ...

    def record(self) -> Position | None:
        """The position with all that a save keeps of it."""


class Attachment:
    """Shardwright's hold on one engine, Trainer or Accelerator. Only `wait` and `samples_seen` are public."""

    def __init__(self, options: Options, framework: Framework) -> None:
        check_budget()
        self.options = options
        self.framework = framework
        self.target: Any = None
        #: The newest engine that trains, or else the newest.
        self.engine: Any = None
        #: Run on every rank by the thread that wrote the save, before older saves are rotated away.
        self.on_commit: list[Callable[[Committed], None]] = []
        #: By topic: called with the engine on every rank as a save begins, and makes no collective call but through
        #: `main_channel`. Rank 0's result goes into the manifest's `recorded`, unless it is None. It must be JSON data.
        self.recorders: dict[str, Callable[[Any], Any]] = {}
        #: Set by the framework's adapter, or else with the first engine.
        self.tracker: Tracker | None = None
        #: Run with each engine once it is hooked.
        self.on_engine: list[Callable[[Any], None]] = []
        #: The checkpoint that was last saved or loaded, and the engine's step then.
        self.last_used: tuple[Path, int] | None = None
        #: The step that was last saved or loaded, and which ranks share its disk.
        self.saved_step: int | None = None
        self.disks: Disks | None = None
        #: That of the next save, and the engine's step if it was loaded out of our sight.
        self.lineage = Lineage()
        self.loaded_step: int | None = None
        #: The run folders whose earlier saves it accounts for.
        self.surveyed: set[Path] = set()
        #: Run by `wait`, for work that outlasts a save.
        self.on_wait: list[Callable[[], None]] = []

    @property
    def samples_seen(self) -> int | None:
        """The run's position as of the last optimizer step, in samples over all ranks and epochs.

        None for a run that came from an FSDP save which showed no batch.
        """
        if UNCOUNTED in self.recorders:
            return None
        position = self.tracker.position() if self.tracker else None
        return position.samples if position else 0

    def wait(self) -> None:
        """Return once every save so far is durable, or raise the error that stopped one. Any rank may call it."""
        pending.wait()
        for finish in self.on_wait:
            finish()


def main_channel(attachment: Attachment) -> Channel:
    """The training thread's channel, with the attachment's timeout."""
    return job.current().channel("main", attachment.options.timeout)


def wait_together(attachment: Attachment) -> None:
    """Collective: `wait`, with one rank's error raised on all."""
    main_channel(attachment).together(attachment.wait, "waiting for the last save")
