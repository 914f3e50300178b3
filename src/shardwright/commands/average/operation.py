"""`average` from start to end."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.commands.average.plan import plan_average
from shardwright.commands.average.sources import coefficients_for, open_last, open_path
from shardwright.commands.export.output import destination, write
from shardwright.commands.export.source import ExportSource
from shardwright.errors import UsageError
from shardwright.runs.selection import Paths, following_a_job, run_history
from shardwright.storage.addresses import locate_once
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class Averaged:
    """One source: the folder or file that was read. The coefficients of all add up to 1."""

    path: str
    step: int | None
    coefficient: float


@dataclass(frozen=True)
class AverageResult:
    """What was averaged, in order, and what was written. But for `sources`, the fields are those of `ExportResult`."""

    sources: tuple[Averaged, ...]
    output: str
    kind: str
    files: tuple[str, ...]
    dtype: str
    tensors: int
    parameters: int
    bytes: int
    missing: tuple[str, ...]
    unchecked: tuple[str, ...]
    notes: tuple[str, ...]


def average(
    sources: str | os.PathLike[str] | Paths,
    out: str | os.PathLike[str],
    *,
    last: int | None = None,
    coefficients: Sequence[float] | None = None,
    ema: float | None = None,
    tag: str | None = None,
    also: Paths = (),
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    max_shard_size: int | str = "5GB",
    strip_prefix: str | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    tied: Literal["copy", "drop"] | None = None,
    allow_missing: bool = False,
    merge_lora: bool = False,
    base: str | os.PathLike[str] | None = None,
    weights: Literal["masters", "working"] | None = None,
    allow_nonfinite: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> AverageResult:
    """Write the mean of the weights of checkpoints, model folders and weights files to `out`, whole or not at all.

    With `last`, the one source is a run, and its newest checkpoints are taken, oldest first. `coefficients` are
    normalised. `ema` gives the moving average that starts at the first source and keeps that share of itself at each
    later one. The sum is in float64 and is rounded once; integers are the last source's. The rest is as for `export`.
    """
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    _check_sources(len(paths), last, bool(also))
    factors = coefficients_for(last or len(paths), coefficients, ema)
    to = destination(
        out, dtype=dtype, max_shard_size=max_shard_size, strip_prefix=strip_prefix, include=include, exclude=exclude,
        tied=tied, allow_missing=allow_missing, merge_lora=merge_lora, base=base, weights=weights,
        allow_nonfinite=allow_nonfinite, force=force,
    )  # fmt: skip

    def attempt(opened: Sequence[ExportSource], notes: Sequence[str] = ()) -> AverageResult:
        plan = plan_average(to.options, opened, factors)
        written = write(replace(plan, selection=plan.selection.noted(*notes)), to, opened, progress)
        shares = (each / math.fsum(factors) for each in factors)
        read = (Averaged(str(s.state.folder), s.state.step, share) for s, share in zip(opened, shares, strict=True))
        return AverageResult(tuple(read), **written)

    if last is None:
        return attempt([open_path(locate_once(path), tag, allow_missing) for path in paths])
    run = locate_once(paths[0], also)
    return following_a_job(
        run,
        lambda: run_history(run),
        lambda history: history.line,
        lambda history: attempt(*open_last(run, history, last, tag, allow_missing)),
    )


def _check_sources(count: int, last: int | None, also: bool) -> None:
    if last is None and count < 2:
        raise UsageError("an average needs several sources", advice="Name two or more, or one run with --last N.")
    if last is None and also:
        raise UsageError("--also does not say which source it adds to", advice="Use it with one run and --last N.")
    if last is not None and count != 1:
        raise UsageError("--last takes the checkpoints of one run", advice="Name the run's folder and the output.")
    if last is not None and last < 1:
        raise UsageError(f"cannot average the last {last} checkpoints", advice="Give 1 or more.")
