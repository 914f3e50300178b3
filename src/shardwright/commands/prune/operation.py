"""`prune` from start to end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from shardwright.commands.prune import removal
from shardwright.commands.prune.plan import Action, Assessment, decide
from shardwright.errors import DamagedError, OutputError, UsageError
from shardwright.runs import contents
from shardwright.runs.selection import run_history
from shardwright.storage.addresses import locate
from shardwright.storage.paths import LocalPath, local
from shardwright.storage.scratch import empty_trash
from shardwright.storage.sinks import writing
from shardwright.tensors import DType, parse_precision
from shardwright.text import abbreviate
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class Decision:
    """What becomes of one checkpoint.

    Attributes:
        bytes: The size of what goes.
        left: The files in the folder that are not the checkpoint's.
        freed: `bytes`, less what thinning writes. In a plan, that is an estimate.
    """

    path: str
    step: int | None
    action: Action
    reason: str
    bytes: int
    left: tuple[str, ...]
    freed: int


@dataclass(frozen=True)
class PruneResult:
    """What became of each checkpoint, by step.

    Attributes:
        done: False if this is only the plan.
        bytes: The size of all that goes, and `freed` is that less what thinning writes.
    """

    run: str
    done: bool
    checkpoints: tuple[Decision, ...]
    bytes: int
    freed: int

    @property
    def changes(self) -> tuple[Decision, ...]:
        return tuple(each for each in self.checkpoints if each.action != "keep")


def prune(
    run: str | os.PathLike[str],
    *,
    keep: int,
    keep_every: int | None = None,
    thin: bool = False,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    abandoned: bool = False,
    dry_run: bool = False,
    confirm: Callable[[PruneResult], bool] | None = None,
    progress: Progress | None = None,
) -> PruneResult:
    """Delete the checkpoints under `run` that are older than the newest `keep` whole ones.

    They are counted along the line that was trained last. Saves that the run went back from go only with `abandoned`,
    and another run's never. Those whose step is a multiple of `keep_every` stay whole. With `thin` the others are
    reduced to their weights instead, which `dtype` rounds. `confirm` is shown the plan if that changes anything, and
    stops it by returning False.
    """
    if keep < 1:
        raise UsageError(f"cannot keep {keep} checkpoints", advice="The newest whole one always stays: give 1 or more.")
    if keep_every is not None and keep_every < 1:
        raise UsageError(f"{keep_every} is not a number of steps", advice="Give --keep-every 1 or more.")
    if dtype is not None and not thin:
        raise UsageError(
            "--dtype is for the weights that --thin keeps", advice="Add --thin. Without it they are deleted."
        )
    precision = parse_precision("fp32" if dtype is None else dtype, "keep weights")
    path = locate(run)
    if not isinstance(path, LocalPath):
        raise UsageError("is not on this machine", file=path, advice="Run prune where the disk is mounted.")
    history = run_history(path)
    folder = local(history.line[0].run)
    if not Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(path.path)):
        raise UsageError("is one checkpoint, not a run", file=path, advice=f"Name the folder that holds it: {folder}")
    items = decide(history, keep, keep_every, precision if thin else None, abandoned, progress)
    decisions = {item: _describe(item, precision) for item in items}
    plan = _result(folder, decisions, done=False)
    if dry_run or (plan.changes and confirm and not confirm(plan)):
        return plan

    _check_unchanged([item for item in items if item.counts and plan.changes])
    with writing(folder):
        empty_trash(folder)
    bar = _Overall(plan.bytes, progress)
    for item in items:
        if item.action != "keep":
            with bar.part(decisions[item].bytes):
                decisions[item] = _carry_out(item, decisions[item], precision, bar)
    return _result(folder, decisions, done=True)


class _Overall:
    """Progress through all that goes. Writing a checkpoint's weights is half of its part, and reading them the rest."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress = total, progress or (lambda _done, _total: None)
        self._before = self._size = 0
        self._passes, self._share = 0, 0.0

    @contextlib.contextmanager
    def part(self, size: int) -> Iterator[None]:
        self._size, self._passes, self._share = size, 0, 0.0
        yield
        self._before += size
        self._progress(self._before, self._total)

    def __call__(self, done: int, total: int) -> None:
        share = done / total if total else 1.0
        self._passes, self._share = self._passes + (share < self._share), share
        self._progress(self._before + int(self._size * min((self._passes + share) / 2, 1)), self._total)


def _carry_out(item: Assessment, planned: Decision, precision: DType, progress: Progress | None) -> Decision:
    kept = replace(planned, action="keep", bytes=0, freed=0)
    if _is_rewritten(item, precision):
        return replace(kept, reason="written to since the plan")
    before = contents.size_of([item.path])
    try:
        removal.delete(item) if item.action == "delete" else removal.thin(item, precision, progress)
    except (DamagedError, OutputError) as error:
        return replace(kept, reason=error.summary)
    return replace(planned, freed=before - contents.size_of([item.path]))


def _describe(item: Assessment, precision: DType) -> Decision:
    held = item.holdings() if item.action == "delete" else contents.Holdings([], [])
    going = item.shed(precision) if item.action == "thin" else held.ours
    left, size = tuple(map(str, held.foreign)), contents.size_of(going)
    freed = size - item.adds if item.action == "thin" else size
    return Decision(str(item.path), item.reports[0].step, item.action, item.reason, size, left, freed)


def _is_rewritten(item: Assessment, precision: DType) -> bool:
    """Another prune may be writing the weights of one that is to be thinned."""
    return contents.last_written(item.shed(precision) if item.action == "thin" else [item.path]) > item.written


def _result(folder: Path, decisions: dict[Assessment, Decision], done: bool) -> PruneResult:
    each = tuple(decisions.values())
    return PruneResult(str(folder), done, each, sum(one.bytes for one in each), sum(one.freed for one in each))


def _check_unchanged(newest: list[Assessment]) -> None:
    """A question can wait for hours. What was to stay must still be there."""
    if gone := [str(file) for item in newest for s in item.reports for file in s.shards.records if not file.is_file()]:
        advice = "Nothing was removed. Prune again."
        raise DamagedError(
            f"{abbreviate(gone, 1)} went away after the plan was made", advice=advice, code="file-changed"
        )
