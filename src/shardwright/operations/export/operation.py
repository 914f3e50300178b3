"""`export` from start to end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardwright.checkpoint.opening import naming_a_whole_save, open_save
from shardwright.containers.weights import weight_files
from shardwright.errors import UsageError
from shardwright.operations.export import formats
from shardwright.operations.export.selection import Selection, account_for_missing, add_base, apply_patterns, select
from shardwright.operations.protect import protect_checkpoints, protect_sources
from shardwright.pretrained.files import read_config
from shardwright.pretrained.hub import find_model
from shardwright.pretrained.names import wrapper_prefix
from shardwright.runs.saves import Save
from shardwright.storage.addresses import Target, target
from shardwright.storage.commit import check_output
from shardwright.storage.places import LocalPlace, Place
from shardwright.tensors import PRECISIONS, DType, Source, Tensor
from shardwright.text import counted, parse_size, some
from shardwright.transfer.casts import Cast, cast
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import Folder, write_outputs
from shardwright.transfer.team import TEAM


@dataclass(frozen=True)
class ExportResult:
    """What was written.

    Attributes:
        source: The tag folder that was read, and `chosen` says why that one.
        files: Every file written.
        parameters: Elements in the exported weights, with tied ones counted once.
        missing: Names that were left out under `allow_missing`.
        unchecked: Source files that gave bytes which no checksum could vouch for.
        notes: What the user should know: things left out, taken from elsewhere, or worth another flag.
    """

    source: str
    chosen: str
    stage: int
    world_size: int
    step: int
    output: str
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
    base: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> ExportResult:
    """Write the weights of the checkpoint at `path` to `out`, whole or not at all.

    `out` is one file if it ends in .safetensors, .bin, .pt, .pth or .ckpt, and otherwise a folder for
    `from_pretrained`. The options are those of `shardwright export`. `progress` is called with the bytes
    written and the bytes in all.
    """
    precision, most_bytes = _precision(dtype), parse_size(max_shard_size)
    if tied not in (None, "copy", "drop"):
        raise UsageError(f"{tied!r} is not a way to treat tied weights", advice="Choose copy or drop.")
    output = target(out)
    suffix = next(filter(output.name.lower().endswith, formats.FILE_SUFFIXES), None)
    state_file = output.parent / formats.OPTIMIZER_FILE if optimizer and suffix else None
    if state_file and state_file.name == output.name:
        raise UsageError(f"the optimizer state goes to {state_file}", advice="Give the weights another name.")

    opened = open_save(path, tag, also=also, tolerate_defects=allow_missing)
    save, contents = opened.save, opened.contents
    bases: list[Place] = [] if base is None else [LocalPlace(find_model(os.fspath(base)))]
    for each_output in filter(None, (output, state_file)):
        protect_sources(each_output, save, [*bases, *(file for each in bases for file in weight_files(each))])
        protect_checkpoints(each_output)
        check_output(each_output, folder=not suffix, force=force)

    with naming_a_whole_save(opened.given, save):
        selection = select(contents, strip_prefix)
        selection.notes += [f"Went on although {defect.summary}." for defect in contents.defects]
        selection.notes += contents.trained.notes
        for each in bases:
            add_base(selection, contents, each)
        apply_patterns(selection, _patterns(include), _patterns(exclude), strip_prefix)
        account_for_missing(selection, save.folder, allow_missing)
        parameters = sum(tensor.numel for tensor in set(selection.tensors.values()))
        around = [*_folders_around(save), *bases]
        config = None if suffix else read_config(around)
        if not strip_prefix and suffix != ".ckpt":
            _suggest_prefix(selection, config)
        formats.drop_ties(selection, tied, config)
        converted = _convert(selection, precision)

        outputs: dict[Target, Folder | Source] = {}
        state = formats.optimizer_file(selection, contents, save.folder, allow_missing) if optimizer else None
        if suffix:
            outputs[output] = formats.single_file(selection, contents, suffix)
            if state and state_file:
                outputs[state_file] = state
        else:
            files = formats.folder_files(selection, config, around, precision, most_bytes)
            outputs[output] = Folder.of(files | ({formats.OPTIMIZER_FILE: state} if state else {}))
            if not config:
                selection.notes.append("No config.json was found. For from_pretrained, add --base MODEL.")
        written, unchecked = write_outputs(outputs, force=force, partial=selection.partial, progress=progress)

    mine = [name for name, tensor in converted.items() if isinstance(tensor.source, Cast) and tensor.source.overflowed]
    if overflowed := sorted(set().union(*TEAM.get().share(mine))):
        selection.notes.append(f"Values too large for fp16 became infinite in {some(overflowed)}. bf16 holds them.")
    if unchecked:
        selection.notes.append(f"Data from {counted(len(unchecked), 'file')} is unchecked: {some(unchecked, 1)}.")
    return ExportResult(
        source=str(save.folder),
        chosen=opened.reason,
        stage=contents.stage,
        world_size=contents.world_size,
        step=contents.model.step,
        output=str(output),
        files=tuple(written),
        dtype=next(name for name, each in PRECISIONS.items() if each == precision),
        tensors=len(selection.tensors),
        parameters=parameters,
        bytes=sum(written.values()),
        missing=tuple(selection.missing),
        unchecked=tuple(unchecked),
        notes=tuple(selection.notes),
    )


def _precision(dtype: object) -> DType:
    """Also takes torch's names, and its dtypes themselves."""
    for name, precision in PRECISIONS.items():
        if str(dtype).lower().removeprefix("torch.") in (name, precision.name):
            return precision
    raise UsageError(f"{dtype!r} is not a type to export in", advice="Choose fp32, bf16 or fp16.")


def _patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _folders_around(save: Save) -> list[Place]:
    """Where a run keeps its config and tokenizer: beside `latest`, or in the folder that holds its checkpoints."""
    numbered = save.root.name.startswith(("checkpoint-", "checkpoint_")) or save.root.name.endswith(".ckpt")
    return [save.folder, save.root, *([save.root.parent] if numbered else [])]


def _suggest_prefix(selection: Selection, config: Mapping[str, Any] | None) -> None:
    if prefix := wrapper_prefix(selection.tensors, config):
        selection.notes.append(f"The model seems to sit inside a wrapper. To get it alone, add --strip-prefix {prefix}")


def _convert(selection: Selection, precision: DType) -> dict[str, Tensor]:
    converted = {tensor: cast(tensor, precision) for tensor in selection.tensors.values()}  # ties stay one tensor
    selection.tensors = {name: converted[tensor] for name, tensor in selection.tensors.items()}
    return selection.tensors
