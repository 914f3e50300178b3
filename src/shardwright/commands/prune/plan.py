"""Decides what becomes of each checkpoint. Nothing is changed here."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from shardwright.checkpoint.conventions import ACCELERATE
from shardwright.checkpoint.findings import Finding, blocking_finding
from shardwright.checkpoint.manifest import THINNED_NAME
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState
from shardwright.commands.prune import marks
from shardwright.commands.prune.thinning import plan_thinning
from shardwright.commands.prune.weights import bytes_to_keep
from shardwright.errors import ShardwrightError
from shardwright.runs import contents
from shardwright.runs.commit import unfinished
from shardwright.runs.history import History, oldest_first, step_in
from shardwright.runs.owners import QUIET_SECONDS
from shardwright.runs.saves import Save
from shardwright.runs.validation.data import check_data
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.storage.paths import local
from shardwright.storage.scratch import require_removable
from shardwright.tensors import FP32, DType, Shape
from shardwright.text import format_size
from shardwright.transfer.executor import Progress

Action = Literal["keep", "delete", "thin"]


# What the frameworks and their example scripts call a periodic save. Any other name was somebody's choice.
_ROUTINE = re.compile(
    r"(?:(?:global_?)?(?:steps?|epoch|iter(?:ation)?|checkpoint|ckpt)[-_=]?\d+[-_]?)+(?:(?:v\d+)?\.ckpt)?",
    re.IGNORECASE,
)
#: A copy of small files writes them all within this many seconds, in any order. No job saves twice in less.
_ONE_MOMENT = 0.2


@dataclass(eq=False)
class Assessment:
    """One checkpoint, and its fate.

    Attributes:
        written: When a file of it was last written, as seen before it was judged.
        reason: Empty while it is not decided.
        counts: It is one of the newest whole ones, for whose sake the others may go.
        adds: The bytes that thinning it would write.
    """

    saves: list[Save]
    reports: list[ValidationReport] = field(init=False)
    problem: Finding | None = field(init=False)
    written: float = field(init=False)
    action: Action = "keep"
    reason: str = ""
    counts: bool = False
    adds: int = 0

    def __post_init__(self) -> None:
        self.written = contents.last_written([self.path])
        self.reports = [validate(save) for save in self.saves]
        self.problem = blocking_finding(finding for report in self.reports for finding in report.findings)

    @property
    def path(self) -> Path:
        return local(self.saves[0].path)

    def holdings(self) -> contents.Holdings:
        return contents.holdings(self.saves, self.reports[0].check)

    @cached_property
    def shards_written(self) -> float:
        return contents.last_written(local(shard) for shard in self.saves[0].shards())

    def shed(self, dtype: DType) -> list[Path]:
        """What thinning it would remove."""
        return [path for report in self.reports for path in plan_thinning(report, dtype).going]

    def has(self, *codes: str) -> bool:
        return any(finding.code in codes for report in self.reports for finding in report.findings)


def decide(
    history: History[Save], keep: int, every: int | None, thin: DType | None, abandoned: bool, progress: Progress | None
) -> list[Assessment]:
    """The fate of each checkpoint, by step. `thin` is the type of the weights, if they are to stay.

    Only with `abandoned` may those go that the run went back from.
    """
    assessed = {save: Assessment(save.models()) for save in (*history.line, *history.abandoned, *history.others)}
    items, line = [assessed[save] for save in oldest_first(assessed)], [assessed[save] for save in history.line]
    for item in items:
        item.reason = _why_not_ours(item)
    for save in history.others:
        assessed[save].reason = assessed[save].reason or (
            "thinned already" if save.thinned else "not shown to be of the same run"
        )
    for save in () if abandoned else history.abandoned:
        assessed[save].reason = assessed[save].reason or "abandoned: the run went back from it. --abandoned removes it"
    left = [assessed[save] for save in history.abandoned if not assessed[save].reason]
    routine = [item for item in reversed(line) if not item.reason]
    kept = _keep_newest(routine, keep, bool(left), progress)
    older = routine[routine.index(kept[-1]) + 1 :] if len(kept) == keep else []
    for item in routine:
        if item not in older and not item.reason:
            item.reason = _why_kept_incomplete(item, bool(kept))
    if not kept:
        for item in left:
            item.reason = "abandoned, but the line that was trained last has no whole checkpoint"
    if not kept or not (going := [*older, *left]):
        return items

    run = items[0].saves[0].run
    newest = line[line.index(kept[0]) :]
    marked = marks.named_by_the_run(run, history.line, (report for item in newest for report in item.reports))
    for item in going:
        item.reason = marked.get(item.path.name) or _why_kept_older(item, kept[0], thin) or _milestone(item, every)
        if thin and not item.reason and not item.has("thinned"):
            item.adds = _bytes_added(item, thin)
            item.reason = _why_no_gain(item, thin)
    _keep_the_doubtful([item for item in older if not item.reason and not item.has("thinned")], kept[0], keep)
    while True:  # a checkpoint that a link keeps may hold links itself
        targets = marks.link_targets(local(run), [item.path for item in items if item.reason])
        linked = {item: link for item in going if not item.reason and (link := _link_into(item, targets))}
        if not linked:
            break
        for item, link in linked.items():
            item.reason = f"{link} links to it"
    for item in going:
        if not item.reason:
            item.action, age = "thin" if thin else "delete", "abandoned" if item in left else "older"
            item.reason = f"{age}, and not whole: {item.problem.code}" if item.problem and not thin else age
            if thin and thin != FP32 and plan_thinning(item.reports[0], thin).how == "drop":
                item.reason += "; the files of its weights stay as they are"
    return items


def _bytes_added(item: Assessment, dtype: DType) -> int:
    added = 0
    for report in item.reports:
        thinning, save = plan_thinning(report, dtype), report.save
        if thinning.going and thinning.how != "drop":
            with contextlib.suppress(ShardwrightError):  # thinning will meet it too, and say so
                added += bytes_to_keep(save, len(item.saves) == 1, dtype)
    return added


def _why_no_gain(item: Assessment, dtype: DType) -> str:
    """With LoRA the optimizer's state is small, and the file of the weights would repeat the frozen ones."""
    removed = contents.size_of(item.shed(dtype))
    if removed and item.adds >= removed:
        return f"thinning would write {format_size(item.adds)} to remove {format_size(removed)}"
    return ""


def _milestone(item: Assessment, every: int | None) -> str:
    """A framework may count other steps than its engine does. The one in the name is the one that a user sees."""
    if every is None:
        return ""
    steps = {item.reports[0].step, step_in(item.path.name)} - {None}
    if not steps:
        return "its step is not known"
    return f"its step is a multiple of {every}" if any(step % every == 0 for step in steps if step is not None) else ""


def _keep_the_doubtful(older: list[Assessment], newest: Assessment, keep: int) -> None:
    """Where no manifest records that the newest save continues an older one, their contents must bear it out."""
    tip, number = newest.saves[0], ACCELERATE.number_of(newest.path.name)
    follows = tip.lineage.follows if tip.lineage else ()
    inferred = [item for item in older if not (item.saves[0].lineage and item.saves[0].keys.intersection(follows))]
    for item in inferred:
        report, theirs = item.reports[0], newest.reports[0]
        if item.saves[0].format is not tip.format and item.saves[0].keys.isdisjoint(follows):
            item.reason = f"in another format than {newest.path.name}, so it may be of another run"
        elif report.state and theirs.state and _shapes(report.state) != _shapes(theirs.state):
            item.reason = f"of another model than {newest.path.name}"
        elif not _named_alike(item.path.name, newest.path.name):
            item.reason = f"named unlike {newest.path.name}, so it may be of another run"
        elif (
            report.framework is ACCELERATE
            and number is not None
            and (ACCELERATE.number_of(item.path.name) or 0) > number
        ):
            item.reason = f"numbered after {newest.path.name}: the run may have gone back"
        elif report.step is not None and report.step == theirs.step and item.saves[0].keys != tip.keys:
            item.reason = f"at the same step as {newest.path.name}, so it may be of another run"
    # A run without manifests that went back looks like this. So does a slow copy, and keeping more is the safe error.
    untimed = [
        item
        for item in inferred
        if not item.reason and not item.saves[0].created and item.saves[0].keys.isdisjoint(follows)
    ]
    later = [item for item in untimed if item.shards_written > newest.shards_written + _ONE_MOMENT]
    for item in sorted(later, key=lambda item: item.shards_written)[-keep:]:
        item.reason = f"its files are newer than those of {newest.path.name}: the run may have gone back"


def _named_alike(name: str, other: str) -> bool:
    usual = all(_ROUTINE.fullmatch(each) or each.isdigit() for each in (name, other))
    return usual or marks.name_pattern(name) == marks.name_pattern(other)


def _shapes(state: CheckpointState) -> dict[str, Shape]:
    names = own_names(state)
    return {names[name]: tensor.shape for name, tensor in state.weights.tensors.items()}


def _why_not_ours(item: Assessment) -> str:
    if any(os.path.islink(str(path)) for save in item.saves for path in (save.path, save.folder)):
        return "a link"
    name, report = item.path.name, item.reports[0]
    if not (
        _ROUTINE.fullmatch(name)
        or (name == str(report.step) and name == item.saves[0].tag)
        or marks.has_lightnings_pattern(name, report)
    ):
        return "not named like a periodic save"
    return ""


def _keep_newest(
    newest_first: list[Assessment], keep: int, others_go: bool, progress: Progress | None
) -> list[Assessment]:
    """Before anything may go, every byte of each one that counts is checked."""
    kept: list[Assessment] = []
    for position, item in enumerate(newest_first):
        if not item.problem and (others_go or len(newest_first) - position > keep - len(kept)):
            item.problem = blocking_finding(
                finding for report in item.reports for finding in check_data(report, progress).findings
            )
        if not item.problem:
            item.reason = f"one of the newest {keep}" if kept else "the newest whole checkpoint"
            item.counts = True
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


def _why_kept_older(item: Assessment, newest: Assessment, thin: DType | None) -> str:
    save = item.saves[0]
    if item.has("thinned"):
        note = local(save.folder) / THINNED_NAME
        left = item.shed(thin) if thin else []
        interrupted = left and contents.last_written(left) <= contents.last_written([note])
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
    if thin and not item.shed(thin):
        return "has no optimizer state that can be dropped alone"
    try:
        require_removable(item.path)
    except OSError as error:
        return f"cannot be removed: {error.strerror}"
    return "" if item.holdings().ours else "holds nothing that Shardwright recognises"


def _link_into(item: Assessment, targets: dict[Path, Path]) -> Path | None:
    real = Path(os.path.realpath(item.path))
    return next((link for target, link in targets.items() if target.is_relative_to(real)), None)
