"""From what the user asked for to the bytes of each output file. No tensor is read here, but for samples."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.checkpoint import conventions
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.commands.export import peft
from shardwright.commands.export.files import as_sources, optimizer_file, single_file
from shardwright.commands.export.selection import Patterns, Selection, account_for_missing, select, with_base
from shardwright.errors import UsageError
from shardwright.huggingface.adapters import is_peft_run
from shardwright.huggingface.diffusion import component
from shardwright.huggingface.files import companion_files, read_config, tokenizer_files
from shardwright.huggingface.folder import plan_model_folder, without_aliases
from shardwright.huggingface.hub import find_model
from shardwright.huggingface.wrappers import wrapper_prefix
from shardwright.runs.saves import Save
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.tensors import DType, Source
from shardwright.transfer.casts import Cast


@dataclass(frozen=True)
class ExportOptions:
    """`export`'s options. `suffix` is None for a folder."""

    suffix: str | None
    precision: DType
    max_bytes: int
    patterns: Patterns
    tied: str | None
    optimizer: bool
    allow_missing: bool
    adapter: bool
    merge_lora: bool
    base: str | None

    def __post_init__(self) -> None:
        if self.tied not in (None, "copy", "drop"):
            raise UsageError(f"{self.tied!r} is not a way to treat tied weights", advice="Choose copy or drop.")
        if self.adapter and self.merge_lora:
            raise UsageError("--adapter and --merge-lora exclude each other", advice="Export twice for both.")
        if self.adapter and self.suffix:
            advice = f"Give a name that does not end in {self.suffix}."
            raise UsageError("an adapter is a folder, with its config beside its weights", advice=advice)


@dataclass(frozen=True)
class ExportPlan:
    """One export of one save, of which nothing has been written.

    Attributes:
        kind: "model", "adapter" or "merged".
        weights: One file, or a folder's files.
        optimizer: The optimizer's file, if it was asked for.
        selection: What they hold, and the notes for the user.
        tensors: How many there are in the files, where experts may be split or fused.
        sources: What is read besides the checkpoint.
    """

    kind: str
    weights: Source | Mapping[str, Source]
    optimizer: Source | None
    selection: Selection
    tensors: int
    sources: Sequence[StoragePath]

    @property
    def parameters(self) -> int:
        """Elements in the output, with tied ones counted once."""
        return sum(tensor.numel for tensor in set(self.selection.tensors.values()))

    def overflowed(self) -> list[str]:
        """Once written: the tensors in which fp16 made a number infinite."""
        sources = {name: tensor.source for name, tensor in self.selection.tensors.items()}
        return [name for name, source in sources.items() if isinstance(source, Cast) and source.overflowed]


def plan_export(options: ExportOptions, save: Save, state: CheckpointState) -> ExportPlan:
    selection = select(state, options.patterns.prefix)
    selection = selection.noted(
        *(f"Went on although {defect.summary}." for defect in state.defects), *state.optimizer.notes
    )
    given = None if options.base is None else LocalPath(find_model(options.base))
    base = given and component(given, selection.tensors)
    around = [*_folders_around(save), *([base] if base else [])]
    by_default = not options.suffix and is_peft_run(selection.tensors, around)
    kind = "merged" if options.merge_lora else "adapter" if options.adapter or by_default else "model"

    weights: Source | Mapping[str, Source]
    if kind == "adapter":
        selection, layout = peft.select_adapters(selection, state, options.patterns.prefix, around)
        selection = _narrowed(selection, options, save).converted(options.precision)
        on_disk = options.base and os.path.exists(os.path.expanduser(options.base))
        selection, files = peft.adapter_files(
            selection, layout, os.path.abspath(str(base)) if on_disk else options.base
        )
        weights, count = files | as_sources(tokenizer_files(around)), len(selection.tensors)
    else:
        selection, config = _whole_model(selection, options, state, base, around)
        selection = _narrowed(selection, options, save).converted(options.precision)
        selection, weights, count = _model_files(selection, options, state.header, config, around)

    optimizer = None
    if options.optimizer:
        selection, optimizer = optimizer_file(selection, state, options.allow_missing)
    return ExportPlan(
        kind, weights, optimizer, selection, count, [given, base, *weight_files(base)] if given and base else []
    )


def _whole_model(
    selection: Selection,
    options: ExportOptions,
    state: CheckpointState,
    base: StoragePath | None,
    around: Sequence[StoragePath],
) -> tuple[Selection, dict[str, Any] | None]:
    """With what the base model adds, and any adapter merged in. The config is None for a single file."""
    config = read_config(around) if options.merge_lora or not options.suffix else None
    if options.merge_lora:
        selection, changes = peft.merge_lora(selection, state, around, base, config)
        return selection, None if options.suffix or not config else _changed(config, changes)
    if base:
        selection = with_base(selection, state, base, lambda n: not options.allow_missing and options.patterns.wants(n))
    return selection, config


def _narrowed(selection: Selection, options: ExportOptions, save: Save) -> Selection:
    return account_for_missing(options.patterns.apply(selection), save.folder, options.allow_missing)


def _model_files(
    selection: Selection,
    options: ExportOptions,
    header: Header,
    config: dict[str, Any] | None,
    around: Sequence[StoragePath],
) -> tuple[Selection, Source | Mapping[str, Source], int]:
    """What is left of the selection, its file or files, and the number of tensors in them."""
    if (
        not options.patterns.prefix
        and options.suffix != ".ckpt"
        and (prefix := wrapper_prefix(selection.tensors, config))
    ):
        selection = selection.noted(
            f"The model seems to sit inside a wrapper. To get it alone, add --strip-prefix {prefix}"
        )
    if options.suffix:
        kept = without_aliases(selection.tensors, selection.tied, None, options.tied)
        return *single_file(replace(selection, tensors=kept), header, options.suffix), len(kept)
    if not config:
        selection = selection.noted("No config.json was found. For from_pretrained, add --base MODEL.")
    folder = plan_model_folder(selection.tensors, selection.tied, config, options.max_bytes, options.tied)
    files = {**folder.files, **as_sources(companion_files(around, options.precision, config))}
    return selection.without_extras(selection.extras), files, len(folder.tensors)


def _folders_around(save: Save) -> list[StoragePath]:
    """Where a run keeps its config and tokenizer: beside `latest`, or in the folder that holds its checkpoints."""
    numbered = conventions.is_checkpoint_folder(save.root.name)
    return [save.folder, save.root, *([save.root.parent] if numbered else [])]


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model repeats its language model's settings."""
    text = config.get("text_config")
    return config | changes | ({"text_config": text | changes} if isinstance(text, dict) else {})
