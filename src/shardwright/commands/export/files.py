"""The bytes of each kind of output."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any

from shardwright.checkpoint.conventions import LIGHTNING_KEY
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.commands.export.selection import Selection
from shardwright.errors import UnsupportedError
from shardwright.serialization.inert import Call, Global, all_parts, ordered_dict
from shardwright.serialization.pickled_tensors import pickled_tensor
from shardwright.serialization.safetensors import safetensors_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.sources import Raw, Stored, restricted

FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
#: Whoever types one of these expects a file, and would get a folder.
OTHER_SUFFIXES = (".gguf", ".onnx", ".h5", ".npz", ".pkl", ".msgpack", ".safetensor", ".zip", ".tar", ".gz", ".tgz")


def as_sources(files: Mapping[str, bytes | StoragePath], around: Sequence[StoragePath] = ()) -> dict[str, Source]:
    """Bytes were made from a file of the same name in one of the folders `around`."""
    return {
        name: rewritten(each, [folder / name for folder in around if not folder.is_file()])
        if isinstance(each, bytes)
        else restricted(Stored.whole(each), each.mode())
        for name, each in files.items()
    }


def rewritten(data: bytes, origins: Iterable[StoragePath]) -> Source:
    """A file that is no more readable than those that it may have been made from."""
    return restricted(Raw(data), reduce(and_, (file.mode() for file in origins if file.is_file()), 0o666))


def single_file(selection: Selection, header: Header, suffix: str) -> tuple[Selection, Source]:
    """The file, and the part of the selection that its kind can hold."""
    if suffix == ".safetensors":
        return selection.without_extras(selection.extras), safetensors_file(selection.tensors)
    pickled: dict[Tensor, Call] = {}  # tied names get one storage, as torch.save gives them
    state: dict[str, Any] = {n: pickled.setdefault(t, pickled_tensor(t)) for n, t in selection.tensors.items()}
    if suffix != ".ckpt":
        selection = selection.without_extras([name for name, value in selection.extras.items() if not _is_plain(value)])
        return selection, torch_file(ordered_dict(state | selection.extras))
    if LIGHTNING_KEY not in header.client_state:
        selection = selection.noted(
            "Lightning did not write this checkpoint: the .ckpt has the weights under state_dict."
        )
    return selection, torch_file({**header.client_state, "state_dict": ordered_dict(state | selection.extras)})


def optimizer_file(selection: Selection, contents: CheckpointState, allow_missing: bool) -> tuple[Selection, Source]:
    """State is never narrowed: second moments are too small for 16 bits. Step counts go into the metadata."""
    trained = contents.optimizer
    tensors = {f"{key}/{name}": cast(t, FP32) for name, state in selection.state.items() for key, t in state.items()}
    if trained.state_problem and not allow_missing:
        advice = "Export without --optimizer, or add --allow-missing for the part that can be named."
        cause = f"its optimizer state cannot be exported: {trained.state_problem}"
        raise UnsupportedError(cause, file=contents.folder, advice=advice)
    if trained.state_problem:
        selection = selection.noted(f"The optimizer state is incomplete: {trained.state_problem}.")
    elif not tensors:
        selection = selection.noted(
            "The optimizer has no state for these weights: it keeps none, or has not stepped yet."
        )
    steps = [group.step for group in trained.groups]
    return selection, safetensors_file(tensors, {"shardwright_format": "1", "steps": json.dumps(steps)})


def _is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` is sure to take it."""
    allowed = ("collections", "torch", "torch._utils", "_codecs")
    return all(part.module in allowed for part in all_parts(value) if isinstance(part, Global))
