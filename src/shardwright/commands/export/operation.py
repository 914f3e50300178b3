"""`export` from start to end."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.commands.export.output import destination, write
from shardwright.commands.export.plan import plan_export
from shardwright.commands.export.source import choose_source, open_chosen
from shardwright.errors import UsageError
from shardwright.runs.best import choose_best, find_best
from shardwright.runs.opening import naming_a_whole_save
from shardwright.runs.selection import Choice, following_a_job
from shardwright.storage.addresses import locate_once
from shardwright.transfer.executor import Progress


@dataclass(frozen=True)
class ExportResult:
    """What was written.

    Attributes:
        source: The tag folder that was read, and `chosen` says why that one.
        kind: "model", "adapter", or "merged" for a model with its LoRA merged in.
        files: Every file written.
        parameters: Elements in the exported weights, with tied ones counted once.
        missing: Names that were left out under `allow_missing`.
        unchecked: Source files that gave bytes which no checksum could vouch for.
        notes: What the user should know: things left out, taken from elsewhere, or worth another flag.
    """

    source: str
    chosen: str
    stage: int | None
    world_size: int | None
    step: int | None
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


def export(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    tag: str | None = None,
    best: bool = False,
    also: Sequence[str | os.PathLike[str]] = (),
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    max_shard_size: int | str = "5GB",
    strip_prefix: str | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    tied: Literal["copy", "drop"] | None = None,
    optimizer: bool = False,
    allow_missing: bool = False,
    adapter: bool = False,
    merge_lora: bool = False,
    base: str | os.PathLike[str] | None = None,
    weights: Literal["masters", "working"] | None = None,
    allow_nonfinite: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ExportResult:
    """Write the weights of the checkpoint at `path` to `out`, whole or not at all.

    `out` is one file if it ends in .safetensors, .bin, .pt, .pth or .ckpt, and otherwise a folder for
    `from_pretrained`: for a PEFT run, the adapter's. `best` takes the checkpoint that Trainer or Lightning recorded as
    the run's best. The options are those of `shardwright export`. `progress` is called
    with the bytes written and the bytes in all.
    """
    if best and tag is not None:
        raise UsageError("--best and --tag exclude each other", advice="Give one of them.")
    to = destination(
        out, dtype=dtype, max_shard_size=max_shard_size, strip_prefix=strip_prefix, include=include, exclude=exclude,
        tied=tied, optimizer=optimizer, allow_missing=allow_missing, adapter=adapter, merge_lora=merge_lora, base=base,
        weights=weights, allow_nonfinite=allow_nonfinite, force=force,
    )  # fmt: skip
    given = locate_once(path, also)

    def attempt(choice: Choice) -> ExportResult:
        source = open_chosen(given, tag, choice, tolerate_defects=allow_missing)
        save, state = source.save, source.state
        with naming_a_whole_save(given, save):
            plan = plan_export(to.options, source)
            if not best and (other := find_best(save, state.header)) and other.save.path != save.path:
                note = f"{other.save.path.name} is {other.reason}. To export that one, give --best."
                plan = replace(plan, selection=plan.selection.noted(note))
            written = write(plan, to, [source], progress)
        split = state.partitioning
        return ExportResult(str(save.folder), source.reason, split.stage, split.world_size, state.step, **written)

    return following_a_job(
        given, lambda: choose_best(given) if best else choose_source(given, tag), lambda choice: [choice.save], attempt
    )
