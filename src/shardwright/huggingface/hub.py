"""Find a model on this machine: a folder, or a snapshot in the Hugging Face cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

from shardwright.errors import NotFoundError

_PART = r"\w[\w.-]*"
_MODEL_ID = re.compile(rf"(?P<repo>{_PART}(?:/{_PART})?)(?:@(?P<revision>{_PART}(?:/{_PART})*))?")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")


def find_model(base: str) -> Path:
    """The folder that `base` names: a path, a model id, or `id@revision`. Never downloads."""
    path = Path(os.path.expanduser(base))
    if base and os.path.isdir(path):
        # People also point at a cache entry, which holds one folder for each revision.
        return _snapshot(path, "main") if (path / "snapshots").is_dir() else path
    if os.path.isfile(path):
        raise NotFoundError(
            "is a file, not a model's folder", file=base, advice="Give --base the folder that holds it."
        )
    model = _MODEL_ID.fullmatch(base)
    if model is None:
        raise NotFoundError(f"{base!r} is neither a folder nor a model id", advice="Check what --base names.")
    cache = cache_folder()
    entry = cache / f"models--{model['repo'].replace('/', '--')}"
    if not os.path.isdir(entry):
        raise NotFoundError(
            f"{base} is neither a folder nor in the Hugging Face cache at {cache}",
            advice=f"Check the name, or fetch the model with `hf download {model['repo']}`.",
        )
    return _snapshot(entry, model["revision"] or "main")


def cache_folder() -> Path:
    """Where huggingface_hub keeps models, by the same variables in the same order."""
    for variable, below in (
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ):
        if value := os.environ.get(variable):
            return Path(os.path.expandvars(os.path.expanduser(value)), below)
    return Path(os.path.expanduser("~/.cache/huggingface/hub"))


def _snapshot(entry: Path, revision: str) -> Path:
    snapshots = sorted(path for path in entry.glob("snapshots/*") if path.is_dir())
    ref = entry / "refs" / revision
    if ref.is_file():
        commit = ref.read_text(encoding="utf-8-sig", errors="replace").strip()
        found = [path for path in snapshots if path.name == commit]
    elif _COMMIT.fullmatch(revision):
        found = [path for path in snapshots if path.name.startswith(revision)]
    else:
        found = []
    if len(found) == 1:
        return found[0]
    held = ", ".join(path.name for path in snapshots) or "none"
    raise NotFoundError(
        f"does not hold revision {revision}; it holds: {held}",
        file=entry,
        advice="Name one as MODEL@COMMIT, or fetch it with `hf download`.",
    )
