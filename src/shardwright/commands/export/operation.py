"""`export` from start to end."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardwright.checkpoint.conventions import OPTIMIZER_FILE
from shardwright.commands.export.files import FILE_SUFFIXES, OTHER_SUFFIXES, as_sources
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.plan import plan_export
from shardwright.commands.export.selection import Patterns
from shardwright.commands.export.source import ExportSource, open_source
from shardwright.commands.protect import keep_from_model_folder, protect_checkpoints, protect_sources
from shardwright.errors import UsageError
from shardwright.runs.opening import naming_a_whole_save
from shardwright.runs.selection import following_a_job
from shardwright.storage.addresses import Target, locate, target
from shardwright.storage.commit import check_output
from shardwright.tensors import PRECISIONS, Source, parse_precision
from shardwright.text import abbreviate, parse_size, pluralize
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import Folder, write_outputs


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
    `from_pretrained`: for a PEFT run, the adapter's. The options are those of `shardwright export`. `progress` is
    called with the bytes written and the bytes in all.
    """
    output = target(out)
    if foreign := next(filter(output.name.lower().endswith, OTHER_SUFFIXES), None):
        advice = f"Give a name that ends in {', '.join(FILE_SUFFIXES)}, or a plain one for a folder."
        raise UsageError(f"an export cannot be a {foreign} file", file=output, advice=advice)
    options = ExportOptions(
        suffix=next(filter(output.name.lower().endswith, FILE_SUFFIXES), None),
        precision=parse_precision(dtype, "export"),
        max_bytes=parse_size(max_shard_size),
        patterns=Patterns(_patterns(include), _patterns(exclude), strip_prefix),
        tied=tied,
        optimizer=optimizer,
        allow_missing=allow_missing,
        adapter=adapter,
        merge_lora=merge_lora,
        base=None if base is None else os.fspath(base),
        weights=weights,
        allow_nonfinite=allow_nonfinite,
    )
    state_file = output.parent / OPTIMIZER_FILE if optimizer and options.suffix else None
    if state_file and state_file.name == output.name:
        raise UsageError(f"the optimizer state goes to {state_file}", advice="Give the weights another name.")

    def attempt() -> ExportResult:
        opened = open_source(path, tag, also=also, tolerate_defects=allow_missing)
        return _export(opened, options, output, state_file, force, progress)

    return following_a_job(locate(path, also), tag, attempt)


def _export(
    opened: ExportSource,
    options: ExportOptions,
    output: Target,
    state_file: Target | None,
    force: bool,
    progress: Progress | None,
) -> ExportResult:
    save, state = opened.save, opened.state
    with naming_a_whole_save(opened.given, save):
        plan = plan_export(options, opened)
        for each in filter(None, (output, state_file)):
            protect_sources(each, save, plan.sources)
            check_output(each, folder=not options.suffix, force=force)
            protect_checkpoints(each)
        notes = [f"Went on although {damage.summary}."] if (damage := opened.damage) else []
        notes += plan.selection.notes
        outputs: dict[Target, Folder | Source] = {}
        if isinstance(plan.weights, Source):
            outputs[output] = plan.weights
            if plan.optimizer and state_file:
                outputs[state_file] = plan.optimizer
        else:
            files = {**plan.weights, **({OPTIMIZER_FILE: plan.optimizer} if plan.optimizer else {})}
            kept = keep_from_model_folder(output, files)
            notes += [f"Kept {abbreviate(kept)} from the folder that was replaced."] if kept else []
            outputs[output] = Folder.of(files | as_sources(kept))
        selection = plan.selection
        written, unchecked = write_outputs(
            outputs, force=force, partial=selection.partial, progress=progress, mode=opened.mode()
        )

    if overflowed := sorted(set().union(*COMMUNICATOR.get().share(plan.overflowed()))):
        notes.append(f"Values too large for fp16 became infinite in {abbreviate(overflowed)}. bf16 holds them.")
    if unchecked:
        notes.append(f"Data from {pluralize(len(unchecked), 'file')} is unchecked: {abbreviate(unchecked, 1)}.")
    return ExportResult(
        source=str(save.folder),
        chosen=opened.reason,
        stage=state.partitioning.stage,
        world_size=state.partitioning.world_size,
        step=state.step,
        output=str(output),
        kind=plan.kind,
        files=tuple(written),
        dtype=next(name for name, each in PRECISIONS.items() if each == options.precision),
        tensors=plan.tensors,
        parameters=plan.parameters,
        bytes=sum(written.values()),
        missing=tuple(selection.missing),
        unchecked=tuple(unchecked),
        notes=tuple(notes),
    )


def _patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns
