"""Give a written model its place, in a folder of its own or beside what a folder already holds."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from shardwright.storage import disk, renames
from shardwright.storage.scratch import SCRATCH_MARK, relative_files, scratch_name

_WEIGHTS = re.compile(r"((diffusion_pytorch_|adapter_)?model(-\d{5}-of-\d{5})?|wrapper)\.safetensors(\.index\.json)?")
_MARK = f"{SCRATCH_MARK}model-"


def staging_name(out: Path, token: str) -> str:
    return f".{out.name[:40]}{_MARK}{token}"


def publish(staging: Path, out: Path, written: Iterable[str]) -> None:
    """Commit a staged model as a folder of its own, or into one whose other files stay.

    `written` are files from other machines, which a network filesystem may not list yet. They are synced already.
    """
    own = set(relative_files(staging)) - set(written)
    for name in own:
        disk.sync_file(staging / name)
    renames.sync_tree(staging)
    alone = staging.parent != out and not (out.is_dir() and any(out.iterdir()))
    if alone and disk.renames_folders(scratch_name(out), scratch_name(out)):
        renames.publish(staging, out)
        disk.sync_folder(out.parent.parent)
    else:
        renames.make_folders(out)
        names = sorted({*own, *written})
        renames.merge(staging, out, names, _stale(out, names), staging / "replaced")
    with contextlib.suppress(OSError):  # what interrupted attempts left
        for home in {out, staging.parent}:
            for entry in home.iterdir():
                if entry.name.startswith(staging_name(out, "")):
                    disk.remove(entry)


def _stale(out: Path, names: list[str]) -> list[str]:
    """The files of the model that `out` holds, which must go although no new one replaces them."""
    stale = [entry.name for entry in out.iterdir() if _WEIGHTS.fullmatch(entry.name)]
    if any(name.startswith("adapter_") for name in names):  # the base model may lie beside its adapter
        return [name for name in stale if name.startswith("adapter_")]
    if "adapter_model.safetensors" in stale and (out / "adapter_config.json").exists():
        stale.append("adapter_config.json")  # it would send from_pretrained looking for the adapter
    return stale


def discard(staging: Path) -> None:
    """Unless it holds files of the model before, which could not be put back."""
    with contextlib.suppress(OSError):
        if not any(path.is_file() for path in (staging / "replaced").rglob("*")):
            disk.remove(staging)
