"""`history` from start to end."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from importlib.util import find_spec
from operator import and_

from shardwright.commands.export.source import open_chosen
from shardwright.commands.history.measuring import Trained, measure
from shardwright.commands.history.results import HistoryResult, HistoryRow
from shardwright.commands.history.spikes import find_spikes, with_signs
from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.runs.best import trainer_state
from shardwright.runs.history import likely_step
from shardwright.runs.metrics import logged
from shardwright.runs.saves import Save
from shardwright.runs.selection import Choice, Paths, run_history
from shardwright.runs.timeline import Entry, timeline
from shardwright.storage.addresses import Target, locate_once, target
from shardwright.storage.commit import check_output
from shardwright.storage.paths import UnreachableError
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import write_outputs
from shardwright.transfer.sources import Raw

_PLOTS = (".svg", ".png")


def history(
    run: str | os.PathLike[str],
    *,
    plot: str | os.PathLike[str] | None = None,
    also: Paths = (),
    force: bool = False,
    progress: Progress | None = None,
) -> HistoryResult:
    """Measure each checkpoint under `run`, and find where the run went wrong. One that cannot be read gets a `problem`.

    `plot` is an .svg or .png file to draw it in, which `force` may replace. That needs matplotlib.
    """
    picture = None if plot is None else _picture(plot, force)
    saves = run_history(locate_once(run, also))
    entries, tip = timeline(saves), saves.line[-1]
    rows = with_signs(list(_rows(entries, progress)))
    order = {str(entry.save.path): likely_step(entry.save) for entry in entries}
    rows.sort(key=lambda row: order[row.path])
    result = HistoryResult(str(tip.run), tuple(rows), tuple(find_spikes(rows)), None, tuple(_notes(rows, tip)))
    if picture is None:
        return result
    from shardwright.commands.history.plot import draw

    states = (trainer_state(entry.save.root) for entry in reversed(entries) if entry.line == "current")
    data = draw(result, logged(next(filter(None, states), {}), "loss"), picture.name[-3:].lower())
    write_outputs({picture: Raw(data)}, force=force, mode=reduce(and_, (entry.save.mode() for entry in entries)))
    return replace(result, plot=str(picture))


def _picture(plot: str | os.PathLike[str], force: bool) -> Target:
    """Whatever would stop the drawing is found before the long pass."""
    picture = target(plot)
    if not picture.name.lower().endswith(_PLOTS):
        raise UsageError("is not a name for a plot", file=picture, advice=f"End it in {' or '.join(_PLOTS)}.")
    if find_spec("matplotlib") is None:
        raise ShardwrightError("a plot needs matplotlib", advice="Install it, or Shardwright's plot extra.")
    check_output(picture, folder=False, force=force)
    return picture


def _open(save: Save, names: Sequence[str] = ()) -> Trained:
    return Trained.of(open_chosen(save.folder, None, Choice(save, "one of the run's"), tolerate_defects=True), names)


def _rows(entries: Sequence[Entry], progress: Progress | None) -> Iterator[HistoryRow]:
    """Only two saves are open at a time."""
    names, bar = _trained_names(entries), _Overall(len(entries), progress)
    readable: dict[Save | None, Save | None] = {}  # for each save: itself, or the nearest before it that could be read
    last: Trained | None = None
    for entry in entries:
        step = likely_step(entry.save)
        row = HistoryRow(str(entry.save.path), entry.line, int(step) if step < math.inf else None)
        parent = readable[entry.save] = readable.get(entry.parent)
        try:
            now = _open(entry.save, names)
            try:
                before = last if last and last.save == parent else _open(parent, names) if parent else None
                row = measure(row, now, before, bar)
            except DamagedError as error:
                if not parent or not any(_lies_in(error.file, folder) for folder in parent.path.layers):
                    raise
                row = measure(row, now, None, bar)  # a job has just rotated that one out
            readable[entry.save], last = entry.save, now
            row = replace(row, problem=next((defect.summary for defect in now.state.defects), None))
        except UnreachableError:
            raise
        except ShardwrightError as error:
            row = replace(row, problem=error.summary)
        bar.advance()
        yield row


def _lies_in(file: str | None, folder: object) -> bool:
    return f"{file}/".startswith(f"{folder}/")


def _trained_names(entries: Sequence[Entry]) -> list[str]:
    """By the newest save that can be read. Those of weights alone may not say what was trained."""
    for entry in reversed([entry for entry in entries if entry.line == "current"]):
        with contextlib.suppress(ShardwrightError):
            trained = _open(entry.save)
            return list(trained.weights) if trained.known else []
    return []


class _Overall:
    """Progress through all the saves, if each of those that are left is as large as the present one."""

    def __init__(self, count: int, progress: Progress | None) -> None:
        self._left, self._progress = count, progress
        self._before = self._size = 0

    def __call__(self, done: int, total: int) -> None:
        self._size = total
        if self._progress:
            self._progress(self._before + done, self._before + total * self._left)

    def advance(self) -> None:
        self._before, self._size, self._left = self._before + self._size, 0, self._left - 1


def _notes(rows: Sequence[HistoryRow], tip: Save) -> Iterator[str]:
    if all(row.loss is None for row in rows):
        yield 'No save records a loss. Trainer\'s do once it has logged one, and so does a client state with "loss".'
    if any(row.rounded for row in rows):
        yield "Where a save's weights are not of the same type as those before it, its change includes the rounding."
    if tip.models()[1:]:
        yield f"Each checkpoint holds several models. These figures are of {tip.tag}."
