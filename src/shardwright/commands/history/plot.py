"""The picture of a run: a curve for each figure, and below them each layer's change as a heat map."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from shardwright.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from shardwright.commands.history.results import HistoryResult, HistoryRow

_FIGURES = {
    "loss": "Loss",
    "learning_rate": "Learning rate",
    "loss_scale": "Loss scale",
    "weight_norm": "Norm of\nthe weights",
    "change_norm": "Norm of\ntheir change",
    "max_second_moment": "Largest\nsecond moment",
}
_BLUE, _GREY, _RED, _GREEN, _PALE = "#1a63c4", "#9aa0a6", "#d93025", "#188038", "#dadce0"
_MAX_LABELS = 48
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "history",
    "text.parse_math": False,  # names are the user's, and may have dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:.4g}")


def draw(result: HistoryResult, losses: Sequence[tuple[int, float]], kind: str) -> bytes:
    """`losses` are those that were logged between the saves, and `kind` is "svg" or "png"."""
    rows = result.checkpoints
    stepped = all(row.step is not None for row in rows if not row.problem)
    places = {row.path: row.step if stepped else index for index, row in enumerate(rows)}
    at = {path: place for path, place in places.items() if place is not None}
    rows = tuple(row for row in rows if row.path in at)
    figures = [name for name in _FIGURES if any(getattr(row, name) is not None for row in rows)]
    mapped = [row for row in rows if row.line == "current" and row.previous in at]
    layers = list(dict.fromkeys(layer for row in mapped for layer in row.layers))
    heights = [1.1] * len(figures) + ([min(max(0.17 * len(layers), 1.3), 8)] if layers else []) or [1.1]
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of letters that the font lacks, which the viewer's may have
        figure = Figure(figsize=(10, sum(heights) + 1.4), layout="constrained")
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, name in zip(panels, figures, strict=False):
            _curve(axes, rows, at, name, losses if stepped and name == "loss" else ())
        if layers:
            _heat_map(panels[-1], mapped, at, layers)
        legend = _marks(panels, result, at)
        panels[-1].set_xlabel("Step" if stepped else "Checkpoint")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        figure.suptitle(printable(os.path.basename(result.run) or result.run), fontsize=12)
        figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(data := io.BytesIO(), format=kind, dpi=130, metadata={"Date": None})
    return data.getvalue()


def _curve(
    axes: Axes, rows: Sequence[HistoryRow], at: dict[str, int], name: str, logged: Sequence[tuple[int, float]]
) -> None:
    """Each save is joined to the nearest one that it continues and that has this figure, so a line can fork."""
    values = {row.path: value for row in rows if (value := getattr(row, name)) is not None}
    previous = {row.path: row.previous for row in rows}
    logged = [(step, value) for step, value in logged if math.isfinite(value)]
    if logged:
        axes.plot(*zip(*logged, strict=True), color=_BLUE, alpha=0.3, linewidth=0.8)
    for row in (row for row in rows if row.path in values):
        colour, style = (_BLUE, "-") if row.line == "current" else (_GREY, "--")
        start = row.previous
        while start and start not in values:
            start = previous.get(start)
        if start:
            axes.plot([at[start], at[row.path]], [values[start], values[row.path]], style, color=colour, linewidth=1.3)
        dot = _RED if row.signs else colour
        axes.plot(at[row.path], values[row.path], "o", color=dot, markersize=3.5, zorder=3, clip_on=False)
    shown = [*values.values(), *(value for _, value in logged)]
    if min(shown) > 0 and max(shown) > 30 * min(shown):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.set_ylabel(_FIGURES[name], rotation=0, ha="right", va="center")
    axes.margins(x=0.02, y=0.12)
    axes.grid(color=_PALE, linewidth=0.5)


def _heat_map(axes: Axes, rows: Sequence[HistoryRow], at: dict[str, int], layers: list[str]) -> None:
    """A column reaches from the save before to its own. A layer that has no finite change is grey."""
    changes = np.array([[row.layers.get(layer, np.nan) for row in rows] for layer in layers])
    positive = changes[changes > 0]
    low, high = (positive.min(), positive.max()) if positive.size else (1, 1)
    edges = [at[str(rows[0].previous)], *(at[row.path] for row in rows)]
    mesh = axes.pcolormesh(
        edges,
        np.arange(len(layers) + 1) - 0.5,
        np.maximum(changes, low),
        cmap=colormaps["viridis"].with_extremes(bad=_PALE),
        norm=LogNorm(low, max(high, 10 * low)),
        rasterized=changes.size > 5000,
        edgecolors="face",
    )
    labelled = range(0, len(layers), math.ceil(len(layers) / _MAX_LABELS))
    axes.set_yticks(labelled, [_shortened(printable(layers[index])) for index in labelled], fontsize=8)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.02, y=0)
    axes.set_title("Each layer's change since the save before, over its norm", loc="left", fontsize=9)
    bar = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.01, 0, 0.015, 1)), format=_PLAIN)
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _shortened(name: str) -> str:
    return name if len(name) <= 32 else f"...{name[-29:]}"


def _marks(panels: Any, result: HistoryResult, at: dict[str, int]) -> list[Line2D]:
    """Lines across all panels, and the legend's entries."""
    rows = [row for row in result.checkpoints if row.path in at]
    healthy = [spike.last_healthy for spike in result.spikes if spike.last_healthy in at]
    name = f": {_shortened(printable(os.path.basename(str(healthy[0]))))}" if len(healthy) == 1 else ""
    kinds: list[tuple[str, str, Any, Sequence[str | None]]] = [
        (f"last healthy save{name}", _GREEN, "-", healthy),
        ("NaN or infinity", _RED, ":", [row.path for row in rows if row.non_finite]),
        ("cannot be read", _GREY, ":", [row.path for row in rows if row.problem]),
    ]
    legend = [Line2D([], [], color=_BLUE, marker="o", markersize=3.5, label="checkpoint")]
    if any(row.signs for row in rows):
        legend.append(Line2D([], [], color=_RED, marker="o", markersize=3.5, linestyle="", label="signs of trouble"))
    if any(row.line != "current" for row in rows):
        legend.append(Line2D([], [], color=_GREY, linestyle="--", label="abandoned, or of another run"))
    for label, colour, style, paths in kinds:
        for axes in panels:
            for path in paths:
                axes.axvline(at[str(path)], color=colour, linestyle=style, linewidth=1.2)
        legend += [Line2D([], [], color=colour, linestyle=style, label=label)] if paths else []
    return legend
