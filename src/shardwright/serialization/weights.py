"""Plain model weights: one file, or a folder of shards under the names that Hugging Face libraries use."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from shardwright.errors import NotFoundError
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import View, as_tensor, as_view, is_tensor
from shardwright.serialization.safetensors import read_safetensors, safetensors_file
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Source, Tensor
from shardwright.transfer.sources import Raw

#: What a folder's weights may be called, the preferred first.
WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


_WEIGHTS = re.compile(
    r"(model|(diffusion_)?pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def is_weights_file(name: str) -> bool:
    """Whether a model folder's weights, a shard of them or their index may have this name."""
    return bool(_WEIGHTS.fullmatch(name))


def weight_files(folder: StoragePath) -> list[StoragePath]:
    """The files that hold a folder's model; none if it has no model."""
    for name in WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return [folder / name]
        if index.is_file():
            with interpreting(index):
                return [
                    folder / shard
                    for shard in sorted(set(parse_json(index.read_bytes(), index)["weight_map"].values()))
                ]
    return []


def read_weights(path: StoragePath) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a torch file with a state dict in it, or a model folder.

    Names that a torch file ties get one Tensor.
    """
    if path.is_dir():
        files = weight_files(path)
        if not files:
            advice = "Name a folder that holds model.safetensors or pytorch_model.bin, whole or in shards."
            raise NotFoundError("holds no model weights", file=path, advice=advice)
        return {name: tensor for file in files for name, tensor in read_weights(file).items()}
    if path.name.lower().endswith(".safetensors"):
        return read_safetensors(path)
    with interpreting(path):
        state = as_dict(open_torch_file(path).value)
        inner = next((key for key in ("state_dict", "module", "model") if is_dict(state.get(key))), None)
        state = state if inner is None else as_dict(state[inner])
        made: dict[View | None, Tensor] = {}
        return {str(n): made.setdefault(as_view(each), as_tensor(each)) for n, each in state.items() if is_tensor(each)}


def sharded_files(tensors: Mapping[str, Tensor], max_bytes: int, stem: str = "model") -> dict[str, Source]:
    """A model folder's safetensors files and their index. Tensors keep their order, and none is split."""
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > max_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    count = len(shards)
    named = {
        f"{stem}{f'-{number:05}-of-{count:05}' if count > 1 else ''}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = {file: safetensors_file(shard) for file, shard in named.items()}
    return files | {f"{stem}.safetensors.index.json": Raw(json.dumps(index, indent=2).encode() + b"\n")}
