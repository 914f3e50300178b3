"""The bytes of each kind of output."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.checkpoint.names import LIGHTNING_KEY
from shardwright.checkpoint.state import ZeroState
from shardwright.commands.export.selection import Selection
from shardwright.errors import UnsupportedError
from shardwright.huggingface.diffusion import WEIGHTS_STEM, is_diffusers
from shardwright.huggingface.files import companion_files
from shardwright.huggingface.names import for_from_pretrained, retied
from shardwright.serialization.inert import Call, Global, Storage, ordered_dict, parts_of
from shardwright.serialization.pickled_tensors import pickled_tensor
from shardwright.serialization.safetensors import safetensors_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.serialization.weights import sharded_files
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, DType, Source, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.casts import cast
from shardwright.transfer.sources import Raw, Stored

FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
#: Whoever types one of these expects a file, and would get a folder.
OTHER_SUFFIXES = (".gguf", ".onnx", ".h5", ".npz", ".pkl", ".msgpack", ".safetensor", ".zip", ".tar", ".gz", ".tgz")


def drop_ties(selection: Selection, tied: str | None, config: Mapping[str, Any] | None) -> None:
    """By default only what transformers will tie again is dropped, and only from a folder with its config."""
    dropped = retied(selection.tied, config) if config and tied != "copy" else set()
    by_owner: dict[str, list[str]] = {}
    for name in sorted(selection.tensors, key=lambda name: (name in dropped, name in selection.tied)):
        by_owner.setdefault(selection.tied.get(name, name), []).append(name)
    for _kept, *others in by_owner.values():
        for name in others:
            if tied == "drop" or name in dropped:
                del selection.tensors[name]


def folder_files(
    selection: Selection, config: dict[str, Any] | None, around: Sequence[StoragePath], dtype: DType, max_bytes: int
) -> dict[str, Source]:
    """`around` are the folders in which to look for the config and the tokenizer."""
    _leave_out_extras(selection, list(selection.extras))
    if config:
        selection.tensors = for_from_pretrained(selection.tensors, config)
    files = sharded_files(selection.tensors, max_bytes, WEIGHTS_STEM if is_diffusers(config) else "model")
    return files | as_sources(companion_files(around, dtype, config))


def as_sources(files: Mapping[str, bytes | StoragePath]) -> dict[str, Source]:
    return {name: Raw(each) if isinstance(each, bytes) else Stored.whole(each) for name, each in files.items()}


def single_file(selection: Selection, contents: ZeroState, suffix: str) -> Source:
    if suffix == ".safetensors":
        _leave_out_extras(selection, list(selection.extras))
        return safetensors_file(selection.tensors)
    pickled: dict[Tensor, Call] = {}  # tied names get one storage, as torch.save gives them
    state: dict[str, Any] = {n: pickled.setdefault(t, pickled_tensor(t)) for n, t in selection.tensors.items()}
    if suffix != ".ckpt":
        _leave_out_extras(selection, [name for name, value in selection.extras.items() if not _is_plain(value)])
        return torch_file(ordered_dict(state | selection.extras))
    if LIGHTNING_KEY not in contents.model.state:
        selection.notes.append("Lightning did not write this checkpoint: the .ckpt has the weights under state_dict.")
    return torch_file(contents.model.client_state | {"state_dict": ordered_dict(state | selection.extras)})


def optimizer_file(selection: Selection, contents: ZeroState, folder: StoragePath, allow_missing: bool) -> Source:
    """State is never narrowed: second moments are too small for 16 bits. Step counts go into the metadata."""
    trained = contents.optimizer
    tensors = {f"{key}/{name}": cast(t, FP32) for name, state in selection.state.items() for key, t in state.items()}
    if trained.state_problem and not allow_missing:
        advice = "Export without --optimizer, or add --allow-missing for the part that can be named."
        cause = f"its optimizer state cannot be exported: {trained.state_problem}"
        raise UnsupportedError(cause, file=folder, advice=advice)
    if trained.state_problem:
        selection.notes.append(f"The optimizer state is incomplete: {trained.state_problem}.")
    elif not tensors:
        selection.notes.append("The optimizer has no state for these weights: it keeps none, or has not stepped yet.")
    steps = [group.step for group in trained.groups]
    return safetensors_file(tensors, {"shardwright_format": "1", "steps": json.dumps(steps)})


def _leave_out_extras(selection: Selection, names: list[str]) -> None:
    if names:
        selection.notes.append(f"Left out {abbreviate(names)}: not tensors. A .ckpt file can hold them.")
        selection.extras = {name: value for name, value in selection.extras.items() if name not in names}


def _is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` is sure to take it."""
    seen, left = set(), [value]
    while left:
        part = left.pop()
        if isinstance(part, Global) and part.module not in ("collections", "torch", "torch._utils", "_codecs"):
            return False
        if not isinstance(part, Storage) and id(part) not in seen:
            seen.add(id(part))
            left += parts_of(part)
    return True
