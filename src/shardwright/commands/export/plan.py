"""From what the user asked for to the bytes of each output file. No tensor is read here, but for samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardwright.commands.export import peft
from shardwright.commands.export.files import as_sources, optimizer_file, single_file
from shardwright.commands.export.selection import Patterns, Selection, account_for_missing, select, with_base
from shardwright.commands.export.source import ExportSource
from shardwright.commands.export.weights import model_state
from shardwright.errors import ShardwrightError, UnsupportedError, UsageError
from shardwright.huggingface import folder
from shardwright.huggingface.adapters import is_peft_run, wrapper_of
from shardwright.huggingface.architectures import architecture_of
from shardwright.huggingface.diffusion import component
from shardwright.huggingface.files import companion_files, read_config, tokenizer_files
from shardwright.huggingface.hub import find_model
from shardwright.huggingface.record import Loader, ModelRecord
from shardwright.huggingface.wrappers import VALUE_HEAD, likely_prefix, wrapper_prefix
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.tensors import FP32, DType, Source, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.casts import Cast

_GENERATION = "generation_config.json"


@dataclass(frozen=True)
class ExportOptions:
    """`export`'s options. `suffix` is None for a folder."""

    suffix: str | None = None
    precision: DType = FP32
    max_bytes: int = 2**62
    patterns: Patterns = field(default_factory=lambda: Patterns((), (), None))
    tied: str | None = None
    optimizer: bool = False
    allow_missing: bool = False
    adapter: bool = False
    merge_lora: bool = False
    base: str | None = None
    weights: str | None = None
    allow_nonfinite: bool = False

    def __post_init__(self) -> None:
        if self.weights not in (None, "masters", "working"):
            raise UsageError(f"{self.weights!r} is not a version of the weights", advice="Choose masters or working.")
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
        named: The tensors as the files have them, where experts may be split or fused.
        sources: What is read besides the checkpoint.
    """

    kind: str
    weights: Source | Mapping[str, Source]
    optimizer: Source | None
    selection: Selection
    named: Mapping[str, Tensor]
    sources: Sequence[StoragePath]

    @property
    def tensors(self) -> int:
        return len(self.named)

    @property
    def parameters(self) -> int:
        """Elements in the output, with tied ones counted once."""
        return sum(tensor.numel for tensor in {*self.selection.tensors.values(), *self.selection.outside.values()})

    def overflowed(self) -> list[str]:
        """Once written: the tensors in which fp16 made a number infinite."""
        sources = {name: tensor.source for name, tensor in self.selection.tensors.items()}
        return [name for name, source in sources.items() if isinstance(source, Cast) and source.overflowed]


def plan_export(options: ExportOptions, source: ExportSource, like: StoragePath | None = None) -> ExportPlan:
    """`like` is a folder of the same model, whose spelling and config count if the source has none of its own."""
    source = replace(source, state=model_state(source.state, source.record, options.weights))
    state, record = source.state, source.record
    if state.weights.foreign and not options.suffix:
        cause = f"has {state.weights.foreign}'s own names and layouts, which from_pretrained does not know"
        raise UnsupportedError(cause, file=state.folder, advice="Export to one file, such as model.safetensors.")
    selection = replace(select(state, options.patterns.prefix), outside=dict(source.outside))
    selection.trained.update(source.outside)
    selection = selection.noted(
        *(f"Went on although {defect.summary}." for defect in state.defects), *state.optimizer.notes
    )
    given = None if options.base is None else LocalPath(find_model(options.base))
    base = given and component(given, selection.tensors)
    source = replace(source, around=[*source.around, *([like] if like else [])])
    around = [*source.around, *([base] if base else [])]
    adapter_file = source.published and state.weights.frozen_saved is False
    by_default = not options.suffix and (
        adapter_file or (record and record.adapters) or is_peft_run(selection.tensors, around)
    )
    kind = "merged" if options.merge_lora else "adapter" if options.adapter or by_default else "model"

    weights: Source | Mapping[str, Source]
    named: Mapping[str, Tensor]
    if kind == "adapter":
        on_disk = options.base and os.path.exists(os.path.expanduser(options.base))
        start, final = (
            os.path.abspath(str(base)) if on_disk else options.base,
            partial(_final, options=options, source=source),
        )
        if adapter_file:
            selection, files, named = peft.copied_adapters(selection, source, start, final)
        else:
            selection, layout = peft.select_adapters(selection, source, options.patterns.prefix, base)
            selection, files, named = peft.adapter_files(final(selection), layout, start)
        weights = files | as_sources(tokenizer_files(around))
    elif options.suffix:
        config = _config(source, around) if options.merge_lora else None
        selection = replace(selection, nameless_missing=False) if adapter_file and not options.merge_lora else selection
        selection = _final(_whole_model(selection, options, source, base, config)[0], options, source)
        selection = replace(selection, tensors=selection.tensors | selection.outside, outside={})
        if options.suffix != ".ckpt":
            selection = _hinted(selection, options)
        named = folder.without_aliases(selection.tensors, selection.tied, {}, options.tied)
        selection, weights = single_file(replace(selection, tensors=dict(named)), state.header, options.suffix)
    else:
        selection, weights, named = _model_folder(selection, options, source, base, like)

    optimizer = None
    if options.optimizer:
        selection, optimizer = optimizer_file(selection, state, options.allow_missing)
    read = [*source.files, *([given, base, *weight_files(base)] if given and base else [])]
    return ExportPlan(kind, weights, optimizer, selection, named, read)


def _config(source: ExportSource, around: Sequence[StoragePath]) -> dict[str, Any] | None:
    return (source.record and source.record.config) or read_config(around)


def _whole_model(
    selection: Selection,
    options: ExportOptions,
    source: ExportSource,
    base: StoragePath | None,
    config: dict[str, Any] | None,
) -> tuple[Selection, dict[str, Any] | None]:
    """With what the base model adds, and any adapter merged in, which may change the config."""
    if options.merge_lora:
        return peft.merge_lora(selection, source, base, config)
    if base:
        wants = options.patterns.wants
        selection = with_base(selection, source.state, base, lambda name: not options.allow_missing and wants(name))
    return selection, config


def _final(selection: Selection, options: ExportOptions, source: ExportSource) -> Selection:
    where = source.state.folder
    selection = account_for_missing(options.patterns.apply(selection), where, options.allow_missing)
    return selection.converted(options.precision, options.allow_nonfinite, where)


def _hinted(selection: Selection, options: ExportOptions) -> Selection:
    prefix = likely_prefix(selection.tensors) if options.patterns.prefix is None else None
    note = f"The model seems to sit inside a wrapper. To get it alone, add --strip-prefix {prefix}"
    return selection.noted(note) if prefix else selection


def _model_folder(
    selection: Selection,
    options: ExportOptions,
    source: ExportSource,
    base: StoragePath | None,
    like: StoragePath | None,
) -> tuple[Selection, dict[str, Source], dict[str, Tensor]]:
    """What is left of the selection, the folder's files, and the tensors in them."""
    patterns, around = options.patterns, [*source.around, *([base] if base else [])]
    source = replace(source, record=_record_for(source, patterns.prefix))
    record, config = source.record, _config(source, around)
    recorded = source.own_name(record.prefix) if record and record.config else None
    published = None if record and record.loader else _published_names(source, base or like)

    def found_prefix(selection: Selection) -> str:
        return wrapper_prefix(selection.tensors, config, selection.trained, published or ()) if config else ""

    if patterns.prefix is None:
        known = wrapper_of(selection.tensors) if options.merge_lora else recorded
        prefix = found_prefix(selection) if known is None else known
        selection, options = (
            selection.inner(prefix),
            replace(options, patterns=replace(patterns, prefix=prefix or None)),
        )
    selection, config = _whole_model(selection, options, source, base, config)
    if patterns.prefix is None and recorded is None:  # what shows the model may only now have come from the base
        built_in = architecture_of(config) is not None
        selection = selection.inner(found_prefix(selection), lambda name: built_in and VALUE_HEAD.match(name))
    selection = _final(selection, options, source)
    by_choice = options.allow_missing or patterns.include or patterns.exclude or patterns.prefix == ""
    if not config:
        selection = _hinted(selection, options).noted(
            "No config.json was found. For from_pretrained, add --base MODEL."
        )
    elif recorded is None and not by_choice:
        silent = source.state.weights.frozen_saved is None
        folder.refuse_incomplete(selection.tensors, config, source.state.folder, silent=silent)

    loader = _loader(selection, options, source, config, published)
    planned = folder.plan_model_folder(
        selection.tensors, selection.tied, config, loader, options.max_bytes,
        trained=selection.trained, how_tied=options.tied,
    )  # fmt: skip
    if selection.outside:
        outside = abbreviate(selection.outside)
        selection = selection.noted(f"{folder.WRAPPER_FILE} holds what lies outside the model: {outside}.")
    texts = (
        {**record.code, **{name: text for name, text in record.files.items() if name == _GENERATION}} if record else {}
    )
    companions = as_sources(
        companion_files(around, options.precision, config) | {n: t.encode() for n, t in texts.items()}
    )
    files = {**planned.files, **folder.wrapper_file(selection.outside), **companions}
    return selection.without_extras(selection.extras), files, {**selection.outside, **planned.tensors}


def _record_for(source: ExportSource, prefix: str | None) -> ModelRecord | None:
    """A record describes one model, and `--strip-prefix` may ask for another."""
    record = source.record
    if record and prefix is not None and prefix.rstrip(".") != source.own_name(record.prefix).rstrip("."):
        return replace(record, files={}, code={}, loader=None)
    return record


def _loader(
    selection: Selection,
    options: ExportOptions,
    source: ExportSource,
    config: dict[str, Any] | None,
    published: Sequence[str] | None,
) -> Loader:
    if source.published and not options.merge_lora:
        return Loader()
    recorded = source.record.loader if source.record else None
    if recorded is None:
        return folder.stock_loader(config, selection.tensors, published)
    untied = options.merge_lora and config and config.get("tie_word_embeddings") is False
    return replace(recorded, ties=folder.stock_loader(config, selection.tensors).ties) if untied else recorded


def _published_names(source: ExportSource, given: StoragePath | None) -> list[str] | None:
    """The names in the folder that the model was loaded from, as far as any file shows them.

    Without `--base`, a model that Trainer wrote with `save_pretrained` beside the shards has the same spelling.
    """
    for place in [given] if given and weight_files(given) else source.around[:2]:
        with contextlib.suppress(*(() if place is given else (ShardwrightError,))):
            files = weight_files(place)
            if files and not files[0].name.startswith("adapter_") and (names := list(read_weights(place))):
                live = source.state.weights.tensors
                return names if place is given or any(name not in live for name in names) else None
    return None
