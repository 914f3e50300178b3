"""Give a written model its place, in a folder of its own or beside what a folder already holds."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from shardwright.storage import commit, disk

#: What loaders look for first. With none of these in it, a folder holds no model.
_ENTRY = re.compile(r"(model|diffusion_pytorch_model|adapter_model)\.safetensors(\.index\.json)?")
_SHARD = re.compile(r"(model|diffusion_pytorch_model)-\d{5}-of-\d{5}\.safetensors|wrapper\.safetensors")
_MARK = f"{commit.SCRATCH_MARK}model-"


def staging_name(out: Path, token: str) -> str:
    return f".{out.name[:40]}{_MARK}{token}"


def publish(staging: Path, out: Path, written: Iterable[str]) -> None:
    """`written` are files from other machines, which a network filesystem may not list yet. They are synced already.

    Several files cannot be replaced in one step. So the old model's entry file goes first and the new one's comes
    last: a crash in between leaves a folder that fails to load, and never one that loads a mixture.
    """
    own = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()} - set(written)
    for name in own:
        disk.sync_file(staging / name)
    for folder, _, _ in os.walk(staging, topdown=False):
        disk.sync_folder(Path(folder))
    if staging.parent != out and not (out.is_dir() and any(out.iterdir())):
        commit.publish(staging, out)
        disk.sync_folder(out.parent.parent)
    else:
        _merge(staging, out, sorted({*own, *written}))
    with contextlib.suppress(OSError):  # what interrupted attempts left
        for home in {out, staging.parent}:
            for entry in home.iterdir():
                if entry.name.startswith(staging_name(out, "")):
                    disk.remove(entry)


def _merge(staging: Path, out: Path, names: list[str]) -> None:
    stale = [entry.name for entry in out.iterdir() if _ENTRY.fullmatch(entry.name) or _SHARD.fullmatch(entry.name)]
    if any(name.startswith("adapter_") for name in names):  # the base model may lie beside its adapter
        stale = [name for name in stale if name.startswith("adapter_")]
    elif "adapter_model.safetensors" in stale and (out / "adapter_config.json").exists():
        stale.append("adapter_config.json")  # it would send from_pretrained looking for the adapter
    old = sorted({*stale, *(name for name in names if os.path.lexists(out / name))})
    aside = staging / "replaced"
    steps = [
        [(out / name, aside / name) for name in old if _is_entry(name)],
        [(out / name, aside / name) for name in old if not _is_entry(name)]
        + [(staging / name, out / name) for name in names if not _is_entry(name)],
        [(staging / name, out / name) for name in names if _is_entry(name)],
    ]
    with contextlib.ExitStack() as undo:
        for renames in steps:
            for source, target in renames:
                target.parent.mkdir(parents=True, exist_ok=True)
                disk.rename(source, target)
                undo.callback(disk.rename, target, source)
            for folder in {out, *(target.parent for _, target in renames)}:
                disk.sync_folder(folder)
        undo.pop_all()


def discard(staging: Path) -> None:
    """Unless it holds files of the model before, which could not be put back."""
    with contextlib.suppress(OSError):
        if not any(path.is_file() for path in (staging / "replaced").rglob("*")):
            disk.remove(staging)


def _is_entry(name: str) -> bool:
    return bool(_ENTRY.fullmatch(name.rpartition("/")[2]))
