"""From what the user asked for to the bytes of each output file. No tensor is read here, but for samples."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardwright.commands.export.files import as_sources, optimizer_file, single_file
from shardwright.commands.export.model import finished, hinted, model_config, model_folder, whole_model
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.selection import Selection, select
from shardwright.commands.export.source import ExportSource
from shardwright.commands.export.weights import model_state, notes_on
from shardwright.errors import UnsupportedError
from shardwright.huggingface import folder
from shardwright.huggingface.adapters import is_peft_run
from shardwright.huggingface.diffusion import component
from shardwright.huggingface.files import tokenizer_files
from shardwright.huggingface.hub import find_model
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.tensors import Source, Tensor
from shardwright.transfer.casts import Cast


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
        around: The folders in which the config and the tokenizer were looked for.
    """

    kind: str
    weights: Source | Mapping[str, Source]
    optimizer: Source | None
    selection: Selection
    named: Mapping[str, Tensor]
    sources: Sequence[StoragePath]
    around: Sequence[StoragePath]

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
    selection = selection.noted(*notes_on(state))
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
        from shardwright.commands.export import peft  # any other export starts sooner without it

        on_disk = options.base and os.path.exists(os.path.expanduser(options.base))
        start, final = (
            os.path.abspath(str(base)) if on_disk else options.base,
            partial(finished, options=options, source=source),
        )
        if adapter_file:
            selection, files, named = peft.copied_adapters(selection, source, start, final)
        else:
            selection, layout = peft.select_adapters(selection, source, options.patterns.prefix, base)
            selection, files, named = peft.adapter_files(final(selection), layout, start)
        weights = files | as_sources(tokenizer_files(around), around)
    elif options.suffix:
        config = model_config(source, around) if options.merge_lora else None
        selection = replace(selection, nameless_missing=False) if adapter_file and not options.merge_lora else selection
        selection = finished(whole_model(selection, options, source, base, config)[0], options, source)
        selection = replace(selection, tensors=selection.tensors | selection.outside, outside={})
        if options.suffix != ".ckpt":
            selection = hinted(selection, options)
        named = folder.without_aliases(selection.tensors, selection.tied, {}, options.tied)
        selection, weights = single_file(replace(selection, tensors=dict(named)), state.header, options.suffix)
    else:
        selection, weights, named = model_folder(selection, options, source, base, like)

    optimizer = None
    if options.optimizer:
        selection, optimizer = optimizer_file(selection, state, options.allow_missing)
    read = [*source.files, *([given, base, *weight_files(base)] if given and base else [])]
    return ExportPlan(kind, weights, optimizer, selection, named, read, around)
