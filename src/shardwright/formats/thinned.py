"""A folder from which `prune --thin` has taken every shard. `runs` reads its weights, by the note that is left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from shardwright.checkpoint.format import FileRole, Format, ShardReport
from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.formats.state_dicts.folders import FolderFormat
from shardwright.serialization.inert import dig
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath

if TYPE_CHECKING:
    from shardwright.checkpoint.write_plan import WritePlan, WriteRequest


class ThinnedFormat(FolderFormat):
    """It may have been in any of the formats `before`, whose optimizer's files an interrupted prune can leave."""

    name = "thinned"

    def __init__(self, before: Sequence[Format]) -> None:
        self._before = before

    def detect(self, names: Iterable[str]) -> bool:
        return THINNED_NAME in names

    def role_of(self, name: str) -> FileRole | None:
        return next((role for each in self._before if (role := each.role_of(name)) and role.optimizer), None)

    def recorded_step(self, folder: StoragePath) -> int | None:
        with contextlib.suppress(ShardwrightError):
            step = dig(parse_json((folder / THINNED_NAME).read_bytes(), folder), "step")
            return step if type(step) is int else None
        return None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        raise DamagedError("holds no shards", file=folder, code="shards-missing")

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        raise UnsupportedError("cannot be written as a thinned save", file=source.folder)
