"""The config of the model in a save, which decides where DeepSpeed splits it."""

from __future__ import annotations

import os
from typing import Any

from shardwright.errors import NotFoundError
from shardwright.huggingface.files import read_config
from shardwright.huggingface.record import FORMAT, TOPIC
from shardwright.runs.opening import Opened
from shardwright.storage.addresses import locate
from shardwright.storage.documents import parse_json


def find_model_config(opened: Opened, given: str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """The one that is `given`, as a file or its folder. Else what the job recorded, or else one beside the save."""
    if given is not None:
        path = locate(given)
        file = path / "config.json" if path.is_dir() else path
        config = parse_json(file.read_bytes(), file) if file.is_file() else None
        if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
            advice = "Give --model-config the config.json that transformers wrote, or its folder."
            raise NotFoundError("is not a model's config", file=file, advice=advice)
        return config
    save = opened.save
    fields = save.manifest.recorded.get(TOPIC) if save.manifest else None
    recorded = None if fields is None else FORMAT.convert(fields, save.folder).config
    return recorded or read_config([save.folder, save.root, *opened.state.companions])
