"""A run's checkpoints in the order of training, each with the one that it continues. Thinned ones are among them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from shardwright.runs.history import History, likely_step, number_in, oldest_first, trace
from shardwright.runs.saves import Save
from shardwright.runs.thinned import read_thinned

Line = Literal["current", "abandoned", "other"]
_LAST = re.compile(r"last(-v\d+)?\.ckpt")


@dataclass(frozen=True)
class Entry:
    """One checkpoint.

    Attributes:
        line: "current" for the newest save and those that it continues, "abandoned" if the run went back from it,
            and "other" if it cannot be shown to be of this run.
        parent: The nearest one that it continues.
    """

    save: Save
    line: Line
    parent: Save | None


def timeline(history: History[Save]) -> list[Entry]:
    """Each entry comes after its parent. A second name for a step's save, such as last.ckpt, is left out."""
    tip = history.line[-1]
    thinned = [save for save in (*history.others, *history.abandoned) if save.thinned and _precedes(save, tip)]
    line = _without_second_names([*oldest_first([*history.line[:-1], *thinned]), tip])
    entries = [Entry(save, "current", parent) for parent, save in zip([None, *line], line, strict=False)]
    rest = [save for save in (*history.abandoned, *history.others) if save not in thinned]
    for save in oldest_first(rest):
        before = trace([*(entry.save for entry in entries), save], tip=save).line[:-1]
        before += [each for each in thinned if save.lineage and _precedes(each, save)]
        standing: Line = "abandoned" if save in history.abandoned else "other"
        entries.append(Entry(save, standing, oldest_first(before)[-1] if before else None))
    return entries


def _precedes(thinned: Save, later: Save) -> bool:
    """A thinned save has lost its manifest. Its note has its keys, unless release 0.1 wrote it."""
    note = read_thinned(thinned)
    if note and note.keys and later.lineage:
        return not {*note.keys, *thinned.keys}.isdisjoint(later.lineage.follows)
    return likely_step(thinned) < likely_step(later)


def _without_second_names(line: list[Save]) -> list[Save]:
    def is_alias(save: Save) -> bool:
        return bool(_LAST.fullmatch(save.path.name)) or number_in(save.name) is None

    steps = {save.step for save in line if not is_alias(save)} - {None}
    return [save for save in line if not (is_alias(save) and save.step in steps)]
