"""Which parameters, or parts of them, each rank of a new job holds. Every way of splitting a model has a subclass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.checkpoint.degrees import Parallel
from shardwright.formats.deepspeed.contents import Kind, ZeroContents
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.target import TargetJob

#: The advice where the files leave open how the new job will be laid out.
ATTACH = "Resume the save as it is in a job that calls shardwright.attach, which goes by name."


@dataclass(frozen=True)
class PlacedGroup:
    """The parameters of optimizer group `number`, or some of them, among the data-parallel ranks.

    Attributes:
        shares: What different ranks hold under the same names and shapes: one for each expert-parallel rank.
        ranks: How many ranks cut each share among them.
        data_first: Neighbouring ranks cut one share, instead of each holding another.
    """

    number: int
    shares: Sequence[ParameterGroup]
    ranks: int
    data_first: bool = False

    def place(self, rank: int) -> tuple[int, int]:
        """A data-parallel rank's share, and its partition of that."""
        return divmod(rank, self.ranks) if self.data_first else (rank % len(self.shares), rank // len(self.shares))


class Placement:
    """Plain ZeRO: there is one "mp" rank, and all data-parallel ranks cut the whole model among them.

    Attributes:
        kinds: With `parallel`, what a reader must find the result to be.
        groups: The optimizer's groups of whole tensors, as a reader must find them.
        keep: Settings that the new job must have.
        origins: For each group, the saved one whose schedule it follows.
        own_model_files: At stage 3, `model_file` gives each rank another.
    """

    kinds: tuple[Kind, ...] = ()
    own_model_files = False

    def __init__(
        self, contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, parallel: Parallel
    ) -> None:
        self.contents, self.groups, self.job, self.parallel = contents, groups, job, parallel
        self.keep: list[str] = []
        self.origins = [*range(len(groups))]

    def held(self, mp_rank: int) -> tuple[ZeroContents, list[PlacedGroup]]:
        """The model whose state dict this "mp" rank saves, and its groups in the order of their flat buffers."""
        return self.contents, self.undivided(self.groups)

    def undivided(self, groups: Sequence[ParameterGroup]) -> list[PlacedGroup]:
        """Groups that all data-parallel ranks cut among them."""
        return [PlacedGroup(number, [group], self.job.world_size) for number, group in enumerate(groups)]

    def model_file(self, mp_rank: int, rank: int, state: dict[Any, Any]) -> dict[Any, Any]:
        """What to pickle in a model file, given what plain ZeRO would."""
        return state

    def optimizer_file(self, mp_rank: int, rank: int, state: dict[str, Any]) -> dict[str, Any]:
        """Likewise for an optimizer file."""
        return state

    def sub_group_entries(self, sub_groups: Sequence[PlacedGroup], rank: int) -> dict[str, Any]:
        """What a rank's optimizer saves at stage 3 about its flat buffers, given the group of each."""
        return {}

    def other_files(self, mp_rank: int, module: Mapping[str, Any]) -> dict[str, Any]:
        """What to pickle in the files of layers or experts, by name. `module` is the "mp" rank's state dict."""
        return {}
