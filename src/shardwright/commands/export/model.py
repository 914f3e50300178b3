"""The steps from a save's tensors to a whole model, and to its folder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright.commands.export.files import as_sources
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.selection import Selection, account_for_missing, with_base
from shardwright.commands.export.source import ExportSource
from shardwright.errors import ShardwrightError
from shardwright.huggingface import folder
from shardwright.huggingface.adapters import wrapper_of
from shardwright.huggingface.architectures import architecture_of
from shardwright.huggingface.files import companion_files, read_config
from shardwright.huggingface.moe_loading import restored_loader
from shardwright.huggingface.record import Loader, ModelRecord
from shardwright.huggingface.structure import names_its_class, refuse_other_structure, with_task_head
from shardwright.huggingface.wrappers import VALUE_HEAD, likely_prefix, wrapper_prefix
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source, Tensor
from shardwright.text import abbreviate

_GENERATION = "generation_config.json"


def model_config(source: ExportSource, around: Sequence[StoragePath]) -> dict[str, Any] | None:
    return (source.record and source.record.config) or read_config(around)


def whole_model(
    selection: Selection,
    options: ExportOptions,
    source: ExportSource,
    base: StoragePath | None,
    config: dict[str, Any] | None,
) -> tuple[Selection, dict[str, Any] | None]:
    """With what the base model adds, and any adapter merged in, which may change the config."""
    if options.merge_lora:
        from shardwright.commands.export import peft  # any other export starts sooner without it

        return peft.merge_lora(selection, source, base, config)
    if base:
        wants = options.patterns.wants
        selection = with_base(selection, source.state, base, lambda name: not options.allow_missing and wants(name))
    return selection, config


def finished(selection: Selection, options: ExportOptions, source: ExportSource) -> Selection:
    where = source.state.folder
    selection = account_for_missing(options.patterns.apply(selection), where, options.allow_missing)
    return selection.converted(options.precision, options.allow_nonfinite, where)


def hinted(selection: Selection, options: ExportOptions) -> Selection:
    prefix = likely_prefix(selection.tensors) if options.patterns.prefix is None else None
    note = f"The model seems to sit inside a wrapper. To get it alone, add --strip-prefix {prefix}"
    return selection.noted(note) if prefix else selection


def model_folder(
    selection: Selection,
    options: ExportOptions,
    source: ExportSource,
    base: StoragePath | None,
    like: StoragePath | None,
) -> tuple[Selection, dict[str, Source], dict[str, Tensor]]:
    """What is left of the selection, the folder's files, and the tensors in them."""
    patterns, around = options.patterns, [*source.around, *([base] if base else [])]
    source = replace(source, record=_record_for(source, patterns.prefix))
    record, config = source.record, model_config(source, around)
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
    selection, config = whole_model(selection, options, source, base, config)
    if patterns.prefix is None and recorded is None:  # what shows the model may only now have come from the base
        built_in = architecture_of(config) is not None
        selection = selection.inner(found_prefix(selection), lambda name: built_in and VALUE_HEAD.match(name))
    selection = finished(selection, options, source)
    by_choice = options.allow_missing or patterns.include or patterns.exclude or patterns.prefix == ""
    if not config:
        selection = hinted(selection, options).noted("No config.json was found. For from_pretrained, add --base MODEL.")
    elif not by_choice and (recorded is None or names_its_class(config)):
        silent = source.state.weights.frozen_saved is None
        folder.refuse_incomplete(selection.tensors, config, source.state.folder, silent=silent)
        refuse_other_structure(selection.tensors, config)
    if config and recorded is None:
        config = with_task_head(config, selection.tensors)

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
        companion_files(around, options.precision, config) | {n: t.encode() for n, t in texts.items()}, around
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
        return restored_loader(source.state.weights.restored, config, selection.tensors, published)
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
