"""What `history` returns. Every number is finite, and None stands for one that the files do not give."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardwright.runs.timeline import Line


@dataclass(frozen=True)
class Moved:
    """A tensor, and the L2 norm of its change. `relative` is that over the norm that it had, unless that was zero."""

    name: str
    change_norm: float
    relative: float | None


@dataclass(frozen=True)
class HistoryRow:
    """One checkpoint. Norms are L2, over the finite values of the trained weights, with tied ones counted once.

    Attributes:
        line: "current", "abandoned" if the run went back from it, or "other" if it may be another run's.
        previous: The nearest readable checkpoint that it continues, from which its change is measured.
        learning_rate: The largest of the optimizer's groups'.
        max_second_moment: The largest element of Adam's exp_avg_sq, which is in `max_second_moment_in`.
        non_finite: How many values are NaN or infinite, among the weights, the optimizer's state and the loss.
        non_finite_in: The first few of the tensors that have them.
        moved: The tensors with the largest change, the largest first.
        layers: Each layer's change, over the norm that the layer had.
        rounded: Its weights are not of the same type as the previous ones, so the change includes rounding.
        signs: What shows that the run was in trouble here. Empty for a healthy save.
        problem: Why it cannot be read.
    """

    path: str
    line: Line
    step: int | None
    previous: str | None = None
    samples: int | None = None
    loss: float | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    weight_norm: float | None = None
    change_norm: float | None = None
    max_second_moment: float | None = None
    max_second_moment_in: str | None = None
    non_finite: int | None = None
    non_finite_in: tuple[str, ...] = ()
    moved: tuple[Moved, ...] = ()
    layers: dict[str, float] = field(default_factory=dict)
    rounded: bool = False
    signs: tuple[str, ...] = ()
    problem: str | None = None


@dataclass(frozen=True)
class Spike:
    """The first save of a stretch that shows trouble, with its `signs` and the tensors that `moved` most.

    Attributes:
        last_healthy: The checkpoint before it. None if no earlier one is left.
        recovered: The first later one that shows no trouble, if there is one.
    """

    path: str
    step: int | None
    line: Line
    signs: tuple[str, ...]
    moved: tuple[Moved, ...]
    last_healthy: str | None
    recovered: str | None


@dataclass(frozen=True)
class HistoryResult:
    """A run's checkpoints by step, and its spikes in the same order. `plot` is the file that was drawn."""

    run: str
    checkpoints: tuple[HistoryRow, ...]
    spikes: tuple[Spike, ...]
    plot: str | None
    notes: tuple[str, ...]
