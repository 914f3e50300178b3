"""From what the user asked for to the bytes of each output file. No tensor is read here, but for samples."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from shardwright.checkpoint.state import ZeroState
from shardwright.commands.export import files as formats
from shardwright.commands.export import peft
from shardwright.commands.export.selection import Patterns, account_for_missing, add_base, select
from shardwright.errors import UsageError
from shardwright.huggingface.adapters import is_peft_run
from shardwright.huggingface.diffusion import component
from shardwright.huggingface.files import read_config
from shardwright.huggingface.hub import find_model
from shardwright.huggingface.names import wrapper_prefix
from shardwright.runs.saves import Save
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.tensors import DType, Source, Tensor
from shardwright.transfer.casts import Cast, cast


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


class ExportPlan:
    """One export of one save.

    Attributes:
        kind: "model", "adapter" or "merged".
        parameters: Elements in the output, with tied ones counted once. Known after `make`.
    """

    def __init__(self, request: ExportOptions, save: Save, contents: ZeroState) -> None:
        self._request, self._save, self._contents = request, save, contents
        self.selection = select(contents, request.patterns.prefix)
        self.selection.notes += [f"Went on although {defect.summary}." for defect in contents.defects]
        self.selection.notes += contents.optimizer.notes
        self._given: StoragePath | None = None if request.base is None else LocalPath(find_model(request.base))
        self._base = self._given and component(self._given, self.selection.tensors)
        self._around = [*_folders_around(save), *([self._base] if self._base else [])]
        by_default = not request.suffix and is_peft_run(self.selection.tensors, self._around)
        self.kind = "merged" if request.merge_lora else "adapter" if request.adapter or by_default else "model"
        self.parameters = 0
        self._converted: dict[str, Tensor] = {}

    def base_places(self) -> list[StoragePath]:
        """What is read besides the checkpoint."""
        return [self._given, self._base, *weight_files(self._base)] if self._given and self._base else []

    def make(self) -> tuple[Source | dict[str, Source], Source | None]:
        """The weights, as one file or as a folder's files, and the optimizer's file if it was asked for."""
        request, selection = self._request, self.selection
        weights = self._adapter() if self.kind == "adapter" else self._model()
        if not request.optimizer:
            return weights, None
        return weights, formats.optimizer_file(selection, self._contents, self._save.folder, request.allow_missing)

    def overflowed(self) -> list[str]:
        """Once written: the tensors in which fp16 made a number infinite."""
        sources = {name: tensor.source for name, tensor in self._converted.items()}
        return [name for name, source in sources.items() if isinstance(source, Cast) and source.overflowed]

    def _adapter(self) -> dict[str, Source]:
        base = self._request.base
        adapter = peft.AdapterExport(self.selection, self._contents, self._request.patterns.prefix, self._around)
        self._narrow()
        self._convert()
        return adapter.files(
            os.path.abspath(str(self._base)) if base and os.path.exists(os.path.expanduser(base)) else base
        )

    def _model(self) -> Source | dict[str, Source]:
        request, selection = self._request, self.selection
        config = read_config(self._around) if request.merge_lora or not request.suffix else None
        if request.merge_lora:
            changes = peft.merge_lora(selection, self._contents, self._around, self._base, config)
            config = None if request.suffix or not config else _changed(config, changes)
        elif self._base:
            add_base(
                selection, self._contents, self._base, lambda n: not request.allow_missing and request.patterns.wants(n)
            )
        self._narrow()
        if (
            not request.patterns.prefix
            and request.suffix != ".ckpt"
            and (prefix := wrapper_prefix(selection.tensors, config))
        ):
            selection.notes.append(
                f"The model seems to sit inside a wrapper. To get it alone, add --strip-prefix {prefix}"
            )
        formats.drop_ties(selection, request.tied, config)
        self._convert()
        if request.suffix:
            return formats.single_file(selection, self._contents, request.suffix)
        if not config:
            selection.notes.append("No config.json was found. For from_pretrained, add --base MODEL.")
        return formats.folder_files(selection, config, self._around, request.precision, request.max_bytes)

    def _narrow(self) -> None:
        self._request.patterns.apply(self.selection)
        account_for_missing(self.selection, self._save.folder, self._request.allow_missing)
        self.parameters = sum(tensor.numel for tensor in set(self.selection.tensors.values()))

    def _convert(self) -> None:
        """Tied names stay one tensor."""
        converted = {tensor: cast(tensor, self._request.precision) for tensor in self.selection.tensors.values()}
        self.selection.tensors = self._converted = {name: converted[t] for name, t in self.selection.tensors.items()}


def _folders_around(save: Save) -> list[StoragePath]:
    """Where a run keeps its config and tokenizer: beside `latest`, or in the folder that holds its checkpoints."""
    numbered = save.root.name.startswith(("checkpoint-", "checkpoint_")) or save.root.name.endswith(".ckpt")
    return [save.folder, save.root, *([save.root.parent] if numbered else [])]


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model repeats its language model's settings."""
    text = config.get("text_config")
    return config | changes | ({"text_config": text | changes} if isinstance(text, dict) else {})
