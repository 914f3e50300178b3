"""Where an export goes, and the writing of it. `average` ends the same way."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

from shardwright.checkpoint.conventions import OPTIMIZER_FILE
from shardwright.commands.export.files import FILE_SUFFIXES, OTHER_SUFFIXES, as_sources
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.plan import ExportPlan
from shardwright.commands.export.selection import Patterns
from shardwright.commands.export.source import ExportSource
from shardwright.commands.protect import keep_from_model_folder, protect_checkpoints, protect_sources
from shardwright.errors import UsageError
from shardwright.storage.addresses import Target, target
from shardwright.storage.commit import check_output
from shardwright.tensors import PRECISIONS, Source, parse_precision
from shardwright.text import abbreviate, parse_size, pluralize
from shardwright.transfer.communicator import COMMUNICATOR
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import Folder, write_outputs


@dataclass(frozen=True)
class Destination:
    """An output, and what it is to hold. `state_file` is for the optimizer, beside an output that is one file."""

    output: Target
    options: ExportOptions
    state_file: Target | None
    force: bool


def destination(
    out: str | os.PathLike[str],
    *,
    dtype: str,
    max_shard_size: int | str,
    strip_prefix: str | None,
    include: str | Sequence[str],
    exclude: str | Sequence[str],
    base: str | os.PathLike[str] | None,
    force: bool,
    **switches: Any,
) -> Destination:
    """From the user's arguments. `switches` are those that `ExportOptions` takes as they are."""
    output = target(out)
    if foreign := next(filter(output.name.lower().endswith, OTHER_SUFFIXES), None):
        advice = f"Give a name that ends in {', '.join(FILE_SUFFIXES)}, or a plain one for a folder."
        raise UsageError(f"an export cannot be a {foreign} file", file=output, advice=advice)
    options = ExportOptions(
        suffix=next(filter(output.name.lower().endswith, FILE_SUFFIXES), None),
        precision=parse_precision(dtype, "export"),
        max_bytes=parse_size(max_shard_size),
        patterns=Patterns(_patterns(include), _patterns(exclude), strip_prefix),
        base=None if base is None else os.fspath(base),
        **switches,
    )
    state_file = output.parent / OPTIMIZER_FILE if options.optimizer and options.suffix else None
    if state_file and state_file.name == output.name:
        raise UsageError(f"the optimizer state goes to {state_file}", advice="Give the weights another name.")
    return Destination(output, options, state_file, force)


def _patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def write(
    plan: ExportPlan, to: Destination, sources: Sequence[ExportSource], progress: Progress | None
) -> dict[str, Any]:
    """Carry out a plan that reads `sources`. Returns the fields of a result that describe the output."""
    output, selection = to.output, plan.selection
    for each in filter(None, (output, to.state_file)):
        for source in sources:
            protect_sources(each, source.save, [*source.files, *plan.sources])
        check_output(each, folder=not to.options.suffix, force=to.force)
        protect_checkpoints(each)
    notes = [f"Went on although {source.damage.summary}." for source in sources if source.damage]
    notes += selection.notes
    outputs: dict[Target, Folder | Source] = {}
    if isinstance(plan.weights, Source):
        outputs[output] = plan.weights
        if plan.optimizer and to.state_file:
            outputs[to.state_file] = plan.optimizer
    else:
        files = {**plan.weights, **({OPTIMIZER_FILE: plan.optimizer} if plan.optimizer else {})}
        kept = keep_from_model_folder(output, files)
        notes += [f"Kept {abbreviate(kept)} from the folder that was replaced."] if kept else []
        outputs[output] = Folder.of(files | as_sources(kept))
    mode = reduce(and_, (source.mode() for source in sources))
    written, unchecked = write_outputs(outputs, force=to.force, partial=selection.partial, progress=progress, mode=mode)

    if overflowed := sorted(set().union(*COMMUNICATOR.get().share(plan.overflowed()))):
        notes.append(f"Values too large for fp16 became infinite in {abbreviate(overflowed)}. bf16 holds them.")
    if unchecked:
        notes.append(f"Data from {pluralize(len(unchecked), 'file')} is unchecked: {abbreviate(unchecked, 1)}.")
    return {
        "output": str(output),
        "kind": plan.kind,
        "files": tuple(written),
        "dtype": next(name for name, each in PRECISIONS.items() if each == to.options.precision),
        "tensors": plan.tensors,
        "parameters": plan.parameters,
        "bytes": sum(written.values()),
        "missing": tuple(selection.missing),
        "unchecked": tuple(unchecked),
        "notes": tuple(notes),
    }
