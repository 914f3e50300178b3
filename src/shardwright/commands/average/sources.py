"""What is averaged, and how much each source counts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.commands.export.files import FILE_SUFFIXES
from shardwright.commands.export.source import ExportSource, open_chosen, open_source, open_weights_file
from shardwright.errors import NotFoundError, UsageError
from shardwright.runs.history import History
from shardwright.runs.saves import Save, save_in_file
from shardwright.runs.selection import Choice, is_unfinished, names_a_save
from shardwright.runs.timeline import timeline
from shardwright.storage.paths import StoragePath
from shardwright.text import command, pluralize


def coefficients_for(count: int, given: Sequence[float] | None, decay: float | None) -> list[float]:
    """One for each source, the oldest first. They are not normalised, so that whole numbers stay exact."""
    if decay is not None:
        if given is not None:
            raise UsageError("--coefficients and --ema exclude each other", advice="Give one of them.")
        if not 0 <= decay < 1:
            raise UsageError(f"{decay} is not a decay", advice="Give a number from 0 up to, but not including, 1.")
        return [decay ** (count - 1 - index) * (1 - decay if index else 1) for index in range(count)]
    if given is None:
        return [1.0] * count
    if len(given) != count:
        cause = f"there are {pluralize(count, 'source')} and {pluralize(len(given), 'coefficient')}"
        raise UsageError(cause, advice="Give one for each. With --last, the oldest save's comes first.")
    if not all(each >= 0 for each in given) or not 0 < sum(given) < math.inf:
        cause = f"{', '.join(map(str, given))} are not coefficients of a mean"
        raise UsageError(cause, advice="Give finite numbers, none negative and not all zero.")
    return [float(each) for each in given]


def open_path(path: StoragePath, tag: str | None, tolerate_defects: bool) -> ExportSource:
    """Whatever `export` reads, or a weights file."""
    weights = path.name.lower().endswith(FILE_SUFFIXES) and path.is_file()
    if weights and not names_a_save(path.name) and not save_in_file(path):
        return open_weights_file(path)
    return open_source(path, tag, tolerate_defects=tolerate_defects)


def open_last(
    run: StoragePath, history: History[Save], count: int, tag: str | None, tolerate_defects: bool
) -> tuple[list[ExportSource], list[str]]:
    """The newest saves of the line that was trained last, oldest first, and notes. A damaged one is an error."""
    line, notes = [entry.save for entry in timeline(history) if entry.line == "current"], []
    while line[1:] and is_unfinished(line[-1], line):
        notes.append(f"Passed over {line.pop().path}, which is unfinished.")
    if len(line) < count:
        cause = f"has {pluralize(len(line), 'checkpoint')} on the line that was trained last, and not {count}"
        raise NotFoundError(cause, file=run, advice=f"Give a smaller --last. To see them: {command('history', run)}")
    sources = [
        open_source(save.path, tag, tolerate_defects=tolerate_defects)
        if tag
        else open_chosen(run, None, Choice(save, f"one of the last {count}"), tolerate_defects=tolerate_defects)
        for save in line[-count:]
    ]
    return sources, notes
