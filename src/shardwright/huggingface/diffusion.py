"""diffusers: one model of a pipeline, such as its UNet."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from shardwright.errors import NotFoundError
from shardwright.huggingface.names import plain_name
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate

WEIGHTS_STEM = "diffusion_pytorch_model"
_DENOISERS = ("unet", "transformer")


def is_diffusers(config: Mapping[str, Any] | None) -> bool:
    return config is not None and isinstance(config.get("_class_name"), str) and "_diffusers_version" in config


def component(base: StoragePath, names: Collection[str]) -> StoragePath:
    """The folder of the model that has these tensor names, if `base` is a whole pipeline. Otherwise `base`."""
    if not (base / "model_index.json").is_file() or (base / "config.json").is_file():
        return base
    parts = {entry.name: entry for entry in base.iterdir() if (entry / "config.json").is_file()}
    names = {plain_name(name) for name in names}
    endings = {name.split(".", cut)[-1] for name in names for cut in range(4)}  # a wrapper may stand before them
    fitting, unread = [], []
    for name, folder in parts.items():
        if weight_files(folder):
            held = read_weights(folder).keys()
            fitting += [name] if 2 * len(held & endings) > min(len(held), len(names)) else []
        else:
            unread.append(name)
    fitting = fitting or [name for name in unread if name in _DENOISERS and any(map(_conditioned_on_time, names))]
    if len(fitting) != 1:
        cause = "is a pipeline, and its files do not show which of its models was trained"
        raise NotFoundError(cause, file=base, advice=f"Give --base one of its folders: {abbreviate(parts, 8)}.")
    return parts[fitting[0]]


def _conditioned_on_time(name: str) -> bool:
    return "time_" in name or "timestep" in name
