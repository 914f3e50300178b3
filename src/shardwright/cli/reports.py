"""Findings and tables as lines of text, for the commands that report on checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shardwright.checkpoint.findings import Finding, GoodFor
from shardwright.text import printable

VERDICTS: dict[GoodFor, str] = {
    "resuming": "good for resuming",
    "weights": "good for weights only",
    "nothing": "good for nothing as it is",
}
_MAX_OF_A_KIND = 20


def finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    """Advice that several findings share is given once, after the last of them."""
    findings = list(findings)
    shown: Counter[str] = Counter()
    for each, following in zip(findings, [*findings[1:], None], strict=False):
        shown[each.code] += 1
        if shown[each.code] <= _MAX_OF_A_KIND:
            yield f"{each.severity} [{each.code}] {each.summary}"
        if following is None or (following.code, following.advice) != (each.code, each.advice):
            if shown[each.code] > _MAX_OF_A_KIND:
                yield f"  ... {shown[each.code] - _MAX_OF_A_KIND:,} more of this kind so far; --json lists all"
            yield f"  {each.advice}"
            yield f"  Try: {each.command}"


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """None is shown as a question mark."""
    cells = [["?" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
