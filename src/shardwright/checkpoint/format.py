"""The `Format` protocol: all that the commands and a job ask of one way of storing checkpoints."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.findings import Finding, GoodFor
from shardwright.checkpoint.state import CheckpointState, Header, Partitioning
from shardwright.errors import ShardwrightError
from shardwright.storage.paths import StoragePath
from shardwright.transfer.verifier import Record

if TYPE_CHECKING:  # a command that only reads starts sooner without these
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class FileRole(NamedTuple):
    """What a file or folder is to the save whose folder it lies in.

    Attributes:
        shard: It is one of the files by which the format is recognised. In a tag folder, these lie at the top.
        optimizer: It holds optimizer state and masters, and no other weights.
        rank: The rank that writes it, if each has its own.
    """

    shard: bool
    optimizer: bool = False
    rank: int | None = None


class Depth(IntEnum):
    """How far a validation looks, short of tensor data. Each level includes those before it."""

    HEADER = 1
    LISTING = 2  # every rank's files are there
    TENSORS = 3  # every tensor can be found
    FILES = 4  # every file opens, and every fault is listed, not only the first


@dataclass(frozen=True)
class RankMap:
    """One kind of file, with a character for each rank: "#" is there, "." is missing, and "x" is damaged."""

    files: str
    ranks: str


class MissingRanks(NamedTuple):
    """A gap in the ranks' files. `example` is the name of one that is absent, if it is known."""

    finding: Finding
    present: set[int]
    example: str | None


@dataclass
class ShardReport:
    """What a format found in a save's folder. A finding's `command` may be empty, for the caller to fill.

    Attributes:
        state: None if the tensors were not looked for, or cannot be found.
        faults: What reading the save raised, or went on despite.
        findings: What is wrong with single files. These are more exact than `faults`.
        doubts: Warnings about a save that can be read.
        records: What each file that opened stores.
        reported: The names of the files that `findings` account for.
        files_by_rank: For each kind of file, its name for each rank, or None where that is absent.
        weights_apart: Whether the weights can be had without the optimizer's files.
        weights_alone: Whether they are then the very same, so that those files can just be deleted.
        unchecked: Files in which only some of the data has checksums.
    """

    header: Header | None = None
    state: CheckpointState | None = None
    partitioning: Partitioning = field(default_factory=Partitioning)
    processes: int = 0
    faults: list[ShardwrightError] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gaps: list[MissingRanks] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    records: dict[StoragePath, Sequence[Record]] = field(default_factory=dict)
    reported: set[str] = field(default_factory=set)
    files_by_rank: dict[str, list[str | None]] = field(default_factory=dict)
    weights_apart: bool = False
    weights_alone: bool = False
    unchecked: set[str] = field(default_factory=set)

    def left_without(self, role: FileRole | None) -> GoodFor:
        """What the save is still good for when a file of this role is damaged."""
        return "weights" if self.weights_apart and role and role.optimizer else "nothing"


class Writing(NamedTuple):
    """What a format's files hold, and so what a request to write them may say.

    Attributes:
        sized: They are for one number of ranks. A save can be rewritten in its own format if `recuts`.
        zero: They are for DeepSpeed's engine, and have its stage and config.
        continues: A framework resumes from them, so its own files and the place in the data go with them.
        manifest: A manifest goes with them.
    """

    sized: bool = False
    recuts: bool = False
    zero: bool = False
    continues: bool = False
    manifest: bool = False


class Format(Protocol):
    """One way of storing a checkpoint. Every method takes the folder that holds the shards.

    Attributes:
        tagged: Whether that is a tag folder, which has `latest` and a framework's files beside it, and a run's other
            saves nearby. Otherwise the folder is the whole checkpoint, and shards may lie in folders inside it.
            This is for `runs`, which finds a save's files for the commands.
    """

    name: str
    tagged: bool
    writing: Writing

    def tag_for(self, framework: Framework, step: int | None) -> str:
        """The name of a new save's folder inside its checkpoint's. Empty if those are one."""

    def detect(self, names: Iterable[str]) -> bool:
        """Whether a folder with these entries is one of this format's saves, whole or not."""

    def role_of(self, name: str) -> FileRole | None:
        """What a relative path is to a save. None if the format writes no such file."""

    def list_files(self, folder: StoragePath) -> list[StoragePath]:
        """The entries of `folder` that belong to the save. No file is opened."""

    def identify(self, shard: StoragePath) -> Hashable:
        """A value that is equal for two copies of a shard only if they are of one save. Raises if it is not whole."""

    def read_header(self, folder: StoragePath) -> Header | None:
        """None if no file that has it can be read."""

    def read(self, folder: StoragePath) -> CheckpointState:
        """Find every tensor, or raise at the first fault. A layout that is not known is refused by name."""

    def validate(self, folder: StoragePath, depth: Depth, *, match_by_value: bool) -> ShardReport:
        """Report damage instead of raising it. Only `match_by_value` may read whole tensors, to find their names."""

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        """Lay out a state from any format in this one."""
