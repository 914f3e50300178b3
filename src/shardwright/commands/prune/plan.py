"""Decides what becomes of each checkpoint. Nothing is changed here."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shardwright.checkpoint.findings import Finding, blocking_finding
from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.commands.prune import contents, marks
from shardwright.commands.verify import with_data
from shardwright.runs.commit import unfinished
from shardwright.runs.saves import Save
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.storage.paths import local
from shardwright.transfer.executor import Progress

Action = Literal["keep", "delete", "thin"]

#: An incomplete checkpoint with a file younger than this may still be being written.
QUIET_SECONDS = 15 * 60

# What the frameworks and their example scripts call a periodic save. Any other name was somebody's choice.
_ROUTINE = re.compile(
    r"(?:(?:global_?)?(?:steps?|epoch|iter(?:ation)?|checkpoint|ckpt)[-_=]?\d+[-_]?)+(?:\.ckpt)?|\d+"
    r"|.*(?:epoch|step)=\d+.*\.ckpt",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Assessment:
    """One checkpoint, and its fate.

    Attributes:
        written: When a file of it was last written, as seen before it was judged.
        reason: Empty while it is not decided.
        newest: It is the newest whole one, for whose sake the others may go.
    """

    saves: list[Save]
    reports: list[ValidationReport] = field(init=False)
    problem: Finding | None = field(init=False)
    written: float = field(init=False)
    action: Action = "keep"
    reason: str = ""
    newest: bool = False

    def __post_init__(self) -> None:
        self.written = contents.last_written([self.path])
        self.reports = [validate(save) for save in self.saves]
        self.problem = blocking_finding(finding for report in self.reports for finding in report.findings)

    @property
    def path(self) -> Path:
        return local(self.saves[0].path)

    def holdings(self) -> contents.Holdings:
        return contents.holdings(self.saves, [name for s in self.reports if s.manifest for name in s.manifest.beside])

    def has(self, *codes: str) -> bool:
        return any(finding.code in codes for report in self.reports for finding in report.findings)


def decide(checkpoints: list[list[Save]], keep: int, thin: bool, progress: Progress | None) -> list[Assessment]:
    """`checkpoints` are oldest first, and so is the result."""
    items = [Assessment(saves) for saves in checkpoints]
    for item in items:
        item.reason = _why_not_ours(item)
    routine = [item for item in reversed(items) if not item.reason]
    kept = _keep_newest(routine, keep, progress)
    older = routine[routine.index(kept[-1]) + 1 :] if len(kept) == keep else []
    for item in routine:
        if item not in older and not item.reason:
            item.reason = _why_kept_incomplete(item, bool(kept))
    if not older:
        return items

    run = items[0].saves[0].run
    marked = marks.named_by_the_run(run, (s for item in items[items.index(kept[0]) :] for s in item.reports))
    for item in older:
        item.reason = marked.get(item.path.name) or _why_kept_older(item, kept[0], thin)
    while True:  # a checkpoint that a link keeps may hold links itself
        targets = marks.link_targets(local(run), [item.path for item in items if item.reason])
        linked = {item: link for item in older if not item.reason and (link := _link_into(item, targets))}
        if not linked:
            break
        for item, link in linked.items():
            item.reason = f"{link} links to it"
    for item in older:
        if not item.reason:
            item.action = "thin" if thin else "delete"
            item.reason = f"older, and not whole: {item.problem.code}" if item.problem and not thin else "older"
    return items


def _why_not_ours(item: Assessment) -> str:
    if any(os.path.islink(str(path)) for save in item.saves for path in (save.path, save.folder)):
        return "a link"
    if not _ROUTINE.fullmatch(item.path.name):
        return "not named like a periodic save"
    return ""


def _keep_newest(newest_first: list[Assessment], keep: int, progress: Progress | None) -> list[Assessment]:
    """Before anything may go, every byte of the newest one that stays is checked."""
    kept: list[Assessment] = []
    for position, item in enumerate(newest_first):
        if not item.problem and not kept and len(newest_first) - position > keep:
            item.problem = blocking_finding(
                finding for report in item.reports for finding in with_data(report, progress)[0]
            )
        if not item.problem:
            item.reason = f"one of the newest {keep}" if kept else "the newest whole checkpoint"
            item.newest = not kept
            kept.append(item)
        if len(kept) == keep:
            break
    return kept


def _why_kept_incomplete(item: Assessment, any_whole: bool) -> str:
    if item.has("thinned"):
        return "thinned already"
    code = item.problem.code if item.problem else ""
    if code == "shards-missing":
        return "not whole here: it may be being written, or have its other shards on other nodes"
    return f"not whole ({code}), but {'too recent to remove' if any_whole else 'no other is whole either'}"


def _why_kept_older(item: Assessment, newest: Assessment, thin: bool) -> str:
    save = item.saves[0]
    if item.has("thinned"):
        note = local(save.folder) / THINNED_NAME
        left = contents.optimizer_shards(item.saves)
        interrupted = thin and left and contents.last_written(left) <= contents.last_written([note])
        return "" if interrupted else "thinned already"
    if item.has("unsupported", "over-limit", "unreadable"):
        return "Shardwright cannot read it"
    if item.has("save-only-model"):
        return "holds weights only"
    if save.path == save.root and unfinished(save.root):
        return "a save into it is unfinished"
    if item.problem:
        # A run that was rolled back writes low steps again. The newest save's time guards against a wrong clock.
        since = min(time.time() - QUIET_SECONDS, newest.written)
        if item.written > since:
            return "not whole, and written lately: it may still be being written"
        if thin:
            return f"not whole ({item.problem.code}), so its weights cannot be exported"
        if save.unstarted:
            return "holds no shards"
    if thin and not contents.optimizer_shards(item.saves):
        return "has no optimizer shards"
    return "" if item.holdings().ours else "holds nothing that Shardwright recognises"


def _link_into(item: Assessment, targets: dict[Path, Path]) -> Path | None:
    real = Path(os.path.realpath(item.path))
    return next((link for target, link in targets.items() if target.is_relative_to(real)), None)
