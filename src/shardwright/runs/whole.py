"""The one cheap test of whether a job can resume from a save."""

from __future__ import annotations

from collections.abc import Collection

from shardwright.errors import DamagedError
from shardwright.runs.health.findings import obstacle
from shardwright.runs.health.survey import Survey
from shardwright.runs.saves import Save


def why_not_whole(save: Save, ignoring: Collection[str] = ()) -> DamagedError | None:
    """None if every shard and every file that the framework needs is there and fits. Reads no tensor data.

    `ignoring` has the codes of findings that the caller can make good, such as "latest-missing".
    """
    found = obstacle(each for each in Survey(save).findings if each.code not in ignoring)
    return DamagedError(found.cause, file=found.file, advice=found.advice, code=found.code) if found else None
