"""The names that verl gives a save's files."""

from __future__ import annotations

import re
from typing import Any

from shardwright.checkpoint.conventions import VERL_MODELS
from shardwright.errors import DamagedError
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath

SHARD = re.compile(r"(?P<kind>model|optim|extra_state)_world_size_(?P<size>[1-9]\d{0,5})_rank_(?P<rank>\d{1,6})\.pt")
CONFIG, DATA, COMPANIONS = "fsdp_config.json", "data.pt", "huggingface"


def shard_name(kind: str, world_size: int, rank: int) -> str:
    return f"{kind}_world_size_{world_size}_rank_{rank}.pt"


def model_folders(folder: StoragePath) -> list[StoragePath]:
    """The first is the one that a step's folder stands for."""
    return [folder / name for name in VERL_MODELS if (folder / name).is_dir()] or [folder]


def read_config(folder: StoragePath) -> dict[str, Any]:
    file = folder / CONFIG
    config = parse_json(file.read_bytes(), file) if file.is_file() else {}
    return config if isinstance(config, dict) else {}


def list_shards(folder: StoragePath) -> dict[str, list[StoragePath]]:
    """For the model, and each other kind of which a file is there: the files that all ranks must have written."""
    found = [match for entry in folder.iterdir() if (match := SHARD.fullmatch(entry.name))]
    sizes = {int(match["size"]) for match in found}
    if not sizes:
        advice = "The save stopped before its first shard, or they are on other nodes. Use an earlier checkpoint."
        raise DamagedError("holds no shards", file=folder, advice=advice, code="shards-missing")
    size = min(sizes) if len(sizes) == 1 else read_config(folder).get("world_size")
    if type(size) is not int or size not in sizes:
        cause = f"holds the files of jobs of {' and '.join(map(str, sorted(sizes)))} ranks"
        raise DamagedError(cause, file=folder, advice="Move the older job's away.", code="shards-mixed")
    kinds = {"model", *(match["kind"] for match in found if int(match["size"]) == size)}
    return {kind: [folder / shard_name(kind, size, rank) for rank in range(size)] for kind in sorted(kinds)}
