"""From a user's path to the tensors of a save that has passed validation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright.checkpoint import conventions
from shardwright.checkpoint.format import Depth
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.errors import DamagedError, NotFoundError, ShardwrightError
from shardwright.runs.history import trace
from shardwright.runs.saves import Save, list_saves
from shardwright.runs.selection import Choice, choose_save, names_one_model
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.storage.addresses import Where, locate_once
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate


@dataclass(frozen=True)
class Opened:
    """A save that can be read. `given` is the user's path, and `reason` says why it means this one."""

    given: StoragePath
    reason: str
    report: ValidationReport
    state: CheckpointState

    @property
    def save(self) -> Save:
        return self.report.save


def open_save(
    where: Where,
    tag: str | None = None,
    *,
    also: Sequence[Where] = (),
    tolerate_defects: bool = False,
    auxiliary: bool = False,
    any_model: bool = False,
    thinned: bool = False,
) -> Opened:
    """Open the save that a path means. If it is damaged, fail: another is named, never taken in its place.

    Args:
        tolerate_defects: Go on if there are usable weights, and no shard is at odds with the manifest.
        auxiliary: The framework's files must be whole too.
        any_model: The caller deals with all the engines that were saved together, so the path need not pick one.
        thinned: The weights will do, if they are all that `prune --thin` has left.
    """
    given = locate_once(where, also)
    with naming_a_whole_save(given):
        choice = choose_save(given, tag)
    return open_choice(
        given, tag, choice, tolerate_defects=tolerate_defects, auxiliary=auxiliary, any_model=any_model, thinned=thinned
    )


def open_choice(
    given: StoragePath,
    tag: str | None,
    choice: Choice,
    *,
    tolerate_defects: bool = False,
    auxiliary: bool = False,
    any_model: bool = False,
    thinned: bool = False,
) -> Opened:
    """As `open_save`, once the save is chosen."""
    save, reason = choice
    if not any_model and not names_one_model(given, tag, save) and (models := save.models())[1:]:
        cause = f"holds several models: {abbreviate([each.tag for each in models], 8)}"
        raise NotFoundError(
            cause,
            file=save.root,
            advice=f"Choose one with --tag, or by its path: {models[0].folder}.",
            code="several-models",
        )
    with naming_a_whole_save(given, save):
        report = validate(save, Depth.TENSORS, match_by_value=True, auxiliary=auxiliary)
        tolerated = tolerate_defects and report.state and not report.check.mismatches
        found = report.obstacle()
        if thinned and report.thinned and found and found.code == "thinned":
            header, stage = report.header or Header(save.folder), report.shards.partitioning.stage
            return Opened(given, reason, report, report.thinned.state(report.save, header, stage, report.remains))
        if found and not tolerated:
            raise found.as_error()
        if report.state is None:
            raise report.shards.faults[0]
    return Opened(given, reason, report, report.state)


@contextlib.contextmanager
def naming_a_whole_save(given: StoragePath, damaged: Save | None = None) -> Iterator[None]:
    """Add to the advice for any damage found in the block the newest save nearby whose structure is whole."""
    try:
        yield
    except DamagedError as error:
        with contextlib.suppress(ShardwrightError):
            history = trace(list_saves(_around(given, damaged)))
            for save in reversed([*history.others, *history.line]):
                if save != damaged and _looks_whole(save):
                    error.advice += f" The newest save that looks whole is {save.folder}."
                    break
        raise


def _around(given: StoragePath, damaged: Save | None) -> StoragePath:
    if damaged is None or str(damaged.root.parent).startswith(str(given)):
        return given
    return damaged.root.parent if conventions.is_checkpoint_folder(damaged.root.name) else damaged.root


def _looks_whole(save: Save) -> bool:
    report = validate(save, Depth.TENSORS, auxiliary=False)
    return report.state is not None and report.obstacle() is None
