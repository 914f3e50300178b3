"""The manual's chart: each job's time beside the stock tool's."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.support.report import Pair

_GREY, _BLUE = "#9aa0a6", "#1a63c4"


def draw(pairs: Sequence[Pair], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.62 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    for row, pair in enumerate(pairs):
        bars = axes.barh([row - 0.2, row + 0.2], [pair.stock_seconds, pair.seconds], 0.38, color=[_GREY, _BLUE])
        labels = [f"{pair.stock_seconds:.2f} s  {pair.stock.replace('`', '')}", f"{pair.seconds:.2f} s  Shardwright"]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(pairs)), [pair.job for pair in pairs])
    axes.set(title=title, xlabel="seconds (shorter is better)")
    axes.margins(x=0.55, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
