"""A folder that holds a model and no shards: an export, or a Trainer's checkpoint under `save_only_model`."""

from __future__ import annotations

from shardwright.checkpoint.conventions import TRAINER_STATE, is_checkpoint_folder
from shardwright.errors import DamagedError, MissingWeightsError, NotFoundError
from shardwright.runs.saves import list_saves
from shardwright.runs.selection import choose_save
from shardwright.serialization.torch_reader import interpreting
from shardwright.serialization.weights import WEIGHT_FILES, read_weights, weight_files
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.text import abbreviate


def model_folder(path: StoragePath, tag: str | None) -> StoragePath | None:
    """The one that a user's path means. None if it means a save with shards, or nothing."""
    if tag is not None or not path.is_dir():
        return None
    try:
        save = choose_save(path).save
    except NotFoundError:
        if list_saves(path):
            return None
        if weight_files(path):
            return path
        numbered = {entry.name: entry for entry in path.iterdir() if is_checkpoint_folder(entry.name)}
        whole = [name for name, entry in numbered.items() if is_finished(entry)]
        return numbered[max(whole, key=lambda name: (len(name), name))] if whole else None
    except DamagedError:
        return None
    return save.root if save.unstarted and is_finished(save.root) else None


def is_finished(checkpoint: StoragePath) -> bool:
    """Trainer writes the model first and its state last."""
    return checkpoint.is_dir() and (checkpoint / TRAINER_STATE).is_file() and bool(weight_files(checkpoint))


def read_model(folder: StoragePath) -> dict[str, Tensor]:
    """Its tensors. It is an error if the index names others, or if they are only ZeRO-3's placeholders."""
    tensors, files = read_weights(folder), weight_files(folder)
    index = next((file for name in WEIGHT_FILES if (file := folder / f"{name}.index.json").is_file()), None)
    if index and files[0].name not in WEIGHT_FILES:
        with interpreting(index):
            absent = [name for name in parse_json(index.read_bytes(), index)["weight_map"] if name not in tensors]
        if absent:
            raise DamagedError(f"lists {abbreviate(absent)}, which no file holds", file=index, code="file-corrupt")
    hollow = [name for name, tensor in tensors.items() if tensor.shape == (0,) and name.endswith(("weight", "bias"))]
    if hollow or not tensors:
        cause = f"has ZeRO-3's empty placeholders for {abbreviate(hollow)}" if hollow else "holds no tensors"
        advice = "The weights were not gathered for it. Export a checkpoint that has its shards."
        raise MissingWeightsError(cause, file=files[0] if files else folder, advice=advice)
    return tensors
