"""Where a run went wrong. Each save is held against the last few healthy ones that it continues."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import mul
from statistics import median

from shardwright.commands.history.results import HistoryRow, Spike
from shardwright.text import abbreviate, pluralize

_RECENT = 3  # healthy saves that show what is usual
_LOSS, _CHANGE, _MOMENT, _SCALE = 1.5, 4, 10, 64  # times the usual, from where a figure is a sign
_ROUNDING = 2**-8  # of their norm: the most that rounding to 16 bits moves weights


def with_signs(rows: Sequence[HistoryRow]) -> list[HistoryRow]:
    """`rows` are in an order in which each comes after its `previous`."""
    judged: dict[str, HistoryRow] = {}
    for row in rows:
        healthy, earlier = [], row
        while earlier.previous in judged:
            earlier = judged[str(earlier.previous)]
            healthy += [] if earlier.signs else [earlier]
        healthy.reverse()
        signs = (*_non_finite(row), *_loss(row, healthy), *_change(row, healthy, judged), *_optimizer(row, healthy))
        judged[row.path] = replace(row, signs=signs)
    return list(judged.values())


def find_spikes(rows: Sequence[HistoryRow]) -> Iterator[Spike]:
    by_path = {row.path: row for row in rows}
    for row in rows:
        before = by_path.get(row.previous or "")
        if row.signs and not (before and before.signs):
            later: HistoryRow | None = row
            while later and later.signs:
                later = next((each for each in rows if each.previous == later.path), None)
            yield Spike(row.path, row.step, row.line, row.signs, row.moved, row.previous, later.path if later else None)


def _non_finite(row: HistoryRow) -> Iterator[str]:
    if row.non_finite:
        yield f"NaN or infinity in {pluralize(row.non_finite, 'value')}, first in {abbreviate(row.non_finite_in[:1])}"


def _loss(row: HistoryRow, healthy: Sequence[HistoryRow]) -> Iterator[str]:
    """One batch's loss is noisy, most of all near zero. A spike also stands out from the rises that came before."""
    losses = [each.loss for each in healthy if each.loss is not None]
    if row.loss is not None and losses:
        usual = median(losses[-_RECENT:])
        noise = max((after - before for before, after in pairwise(losses)), default=0)
        if row.loss - usual > max((_LOSS - 1) * abs(usual), 3 * noise, max(map(abs, losses)) / 10) > 0:
            yield f"the loss rose from {losses[-1]:.4g} to {row.loss:.4g}"


def _change(row: HistoryRow, healthy: Sequence[HistoryRow], rows: dict[str, HistoryRow]) -> Iterator[str]:
    """A longer gap between saves explains a larger change. A shorter one need not give a smaller."""

    def steps(each: HistoryRow) -> int:
        before = rows[str(each.previous)].step
        return max(each.step - before, 1) if each.step is not None and before is not None else 1

    recent = [each for each in healthy if each.change_norm][-_RECENT:]
    if row.change_norm and recent:
        changes = [each.change_norm or 0 for each in recent]
        allowances = [max(steps(row) / steps(each), 1) * _warming(row, each) for each in recent]
        expected = max(map(mul, changes, allowances))
        if row.change_norm > _CHANGE * expected + row.rounded * _ROUNDING * (row.weight_norm or 0):
            yield f"the weights moved by {row.change_norm:.3g}, where {median(changes):.3g} was usual"


def _warming(row: HistoryRow, earlier: HistoryRow) -> float:
    """How much larger a warm-up from zero could have made the steps since an earlier save."""
    if row.step and earlier.step and row.learning_rate and earlier.learning_rate:
        return max(min(row.step / earlier.step, row.learning_rate / earlier.learning_rate), 1)
    return 1


def _optimizer(row: HistoryRow, healthy: Sequence[HistoryRow]) -> Iterator[str]:
    """The second moment starts at zero and grows with the steps. The loss scale starts high and falls."""
    stepped = [each for each in healthy if each.step]
    moments = [(each.max_second_moment, each.step or 1) for each in stepped if each.max_second_moment][-_RECENT:]
    if row.max_second_moment and moments:
        usual, step = max(moments)
        if row.max_second_moment > _MOMENT * usual * max((row.step or 1) / step, 1):
            yield f"the largest second moment rose from {usual:.3g} to {row.max_second_moment:.3g}"
    scales = [each.loss_scale for each in stepped[1:] if each.loss_scale][-_RECENT:]
    if row.loss_scale and scales and row.loss_scale * _SCALE <= min(scales):
        yield f"the loss scale fell from {min(scales):g} to {row.loss_scale:g}"
