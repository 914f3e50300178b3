"""What `--force` may replace: a model folder, or an earlier output of the same command.

Never a source, a save that a job wrote, or a file of the user's own. Where that cannot be told, it is refused.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import LATEST, TRAINER_ARGUMENTS, TRAINER_STATE
from shardwright.checkpoint.format import Depth
from shardwright.checkpoint.manifest import NAME as MANIFEST_NAME
from shardwright.checkpoint.manifest import OWN_FILES, TAIL
from shardwright.errors import OutputError
from shardwright.huggingface.files import is_companion
from shardwright.runs.saves import Save, find_saves, format_of, save_in_file
from shardwright.serialization.weights import is_weights_file
from shardwright.storage.addresses import Target, locate
from shardwright.storage.paths import DeniedError, LocalPath, StoragePath
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.walking import walk
from shardwright.tensors import Source
from shardwright.text import abbreviate
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Slice, Stored

# What systems leave lying around.
_LITTER = re.compile(r"\.DS_Store|__pycache__|\.(nfs|fuse_hidden)[0-9a-f]+")
# Besides weights, what belongs to one model and to no other.
_OF_THE_MODEL = re.compile(r"(adapter_)?config\.json|(optimizer|other_trained|wrapper)\.safetensors")
#: The extended attribute of a folder that says which command wrote it. A copy of the folder does not have it.
_MARK = "user.shardwright.output"
_BLOCK = 8 << 20
_ELSEWHERE = "Name a new folder. It may be inside this one."


def protect_sources(output: Target, save: Save, others: Iterable[StoragePath] = ()) -> None:
    """`others` are further files or folders that the command reads."""
    advice = "Choose another name for the output."
    if formats.detect([output.name]):
        raise OutputError("has the name of a shard", file=output, advice=advice)
    if isinstance(output, Path) and not os.path.exists(output):
        return
    replaced = PurePosixPath(str(output))
    if isinstance(output, Path):  # a link to a file is replaced itself
        replaced = PurePosixPath(os.path.realpath(output) if output.is_dir() else _own_path(output))
    read = [save.folder, *save.shards(), *others]
    read += [
        entry for entry in save.root.iterdir() if conventions.is_loaded(entry.name) or entry.name == TRAINER_ARGUMENTS
    ]
    for source in read:
        if any(PurePosixPath(path).is_relative_to(replaced) for path in _spellings(source)):
            raise OutputError(f"would replace {source}, which is a source", file=output, advice=advice)


def protect_checkpoints(output: Target) -> None:
    """For an output that is no checkpoint itself: it may neither hold one, nor replace a file of one."""
    path = locate(output)
    if path.is_dir() and (save := next(find_saves(path), None)) and save.folder.iterdir():
        raise OutputError(f"holds the checkpoint {save.folder}", file=output, advice=_ELSEWHERE)
    if (save := save_in_file(path)) and _has_an_optimizer(save):
        raise OutputError("is a checkpoint that a job saved", file=output, advice="Choose another name.")
    if path.is_file() and (
        _is_a_save(path.parent) or (conventions.is_auxiliary(path.name) and (path.parent / TRAINER_STATE).is_file())
    ):
        raise OutputError(
            "is a file of a checkpoint, which may be its only copy", file=output, advice="Choose another name."
        )


def _has_an_optimizer(save: Save) -> bool:
    """An export may have the same suffix, and never has one."""
    state = save.format.validate(save.folder, Depth.TENSORS, match_by_value=False).state
    return bool(state and state.optimizer.groups)


def _is_a_save(folder: StoragePath) -> bool:
    with contextlib.suppress(DeniedError):
        own = (save.path == folder for save in find_saves(folder, levels=1))
        return (
            format_of(folder) is not None
            or ((folder / TRAINER_STATE).is_file() and conventions.is_checkpoint_folder(folder.name))
            or any(own)
        )
    return False


def keep_from_model_folder(output: Target, names: Collection[str]) -> dict[str, StoragePath]:
    """The files that a new model folder of these `names` must take over from the one that it replaces.

    Those are a tokenizer, a chat template and the like, which someone may have added. Any other file is a refusal.
    """
    left = {name: file for name, file in _files(locate(output)).items() if name not in names}
    folders = {posixpath.dirname(name) for name in names} | {""}
    left = {
        name: file
        for name, file in left.items()
        if posixpath.dirname(name) not in folders or not _is_the_models(file.name)
    }
    _refuse(
        output, [name for name in left if not is_companion(name) and not name.startswith("additional_chat_templates/")]
    )
    return left


def _is_the_models(name: str) -> bool:
    return is_weights_file(name) or bool(_OF_THE_MODEL.fullmatch(name))


def protect_checkpoint_folder(output: Target, maker: str, new: Mapping[str, Source]) -> None:
    """For an output that is a checkpoint, with the files `new`. `maker` is the command's name."""
    path = locate(output)
    files = _files(path)
    if not files or _read_mark(path) == _mark(path, maker):
        return
    saves = list(find_saves(path))
    if not saves and not format_of(path):
        _refuse(
            output, [name for name in files if not _is_the_models(name) and not (name in new and is_companion(name))]
        )
        return
    listed = {LATEST}
    for save in saves:
        if save.root == path and save.manifest and save.manifest.made_by == maker and save.tag in save.manifest.tags:
            listed |= {f"{save.tag}/{MANIFEST_NAME}", *save.manifest.entries(save.tag)}
    # What is about to be written again, byte for byte, is not lost.
    others = [name for name in files if name not in listed and not (name in new and _is_same(files[name], new[name]))]
    if shards := [name for name in others if formats.detect([posixpath.basename(name)])]:
        _refuse(output, [name for name in others if name not in new and not _of_any_save(name)])
        cause = (
            f"holds the checkpoint {(path / shards[0]).parent}, which is not known to be an earlier output of {maker}"
        )
        raise OutputError(
            cause, file=output, advice="Name a new folder. If you no longer need this one, delete it first."
        )
    _refuse(output, others)


def _of_any_save(name: str) -> bool:
    base = posixpath.basename(name)
    return (
        conventions.is_auxiliary(name)
        or base in OWN_FILES
        or any(each.role_of(base) for each in formats.FORMATS.values())
    )


def _is_same(file: StoragePath, source: Source) -> bool:
    """DeepSpeed's shards have the checksums of all the rest in their last bytes. Other files are compared in full."""
    start = max(source.size - TAIL, 0) if formats.is_shard(file.name) else 0
    blocks = ((at, min(_BLOCK, source.size - at)) for at in range(start, source.size, _BLOCK))
    return (
        file.size() == source.size
        and isinstance(source, Stored)
        and all(file.read(*block) == read(Slice(source, *block)) for block in blocks)
    )


def mark_output(staged: StoragePath, maker: str) -> None:
    """Note on a finished folder that `maker` wrote all of it, where the filesystem has a place for such a note."""
    if isinstance(staged, LocalPath):
        with contextlib.suppress(OSError, AttributeError):  # macOS has no setxattr
            os.setxattr(staged.path, _MARK, _mark(staged, maker))


def _read_mark(folder: StoragePath) -> bytes | None:
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(folder.path, _MARK) if isinstance(folder, LocalPath) else None
    return None


def _mark(folder: StoragePath, maker: str) -> bytes:
    """It holds only until a file is added, changed or removed."""
    files = {name: file.path.lstat() for name, file in _files(folder).items() if isinstance(file, LocalPath)}
    listing = sorted((name, status.st_size, status.st_mtime_ns) for name, status in files.items())
    return f"1 {maker} {hashlib.sha256(ascii(listing).encode()).hexdigest()}".encode()


def _files(folder: StoragePath) -> dict[str, StoragePath]:
    """All that replacing a folder would delete, by relative path. A link counts as a file."""

    def inside(entry: StoragePath) -> list[StoragePath] | None:
        if _LITTER.fullmatch(entry.name):
            return []
        if entry.is_dir() and not (isinstance(entry, LocalPath) and entry.path.is_symlink()):
            return entry.iterdir()
        return [] if SCRATCH_MARK in entry.name else None

    return dict(walk(folder.iterdir() if folder.is_dir() else (), inside))


def _refuse(output: Target, strangers: Collection[str]) -> None:
    if strangers:
        cause = f"holds {abbreviate(strangers)}, which replacing the folder would delete"
        raise OutputError(cause, file=output, advice=_ELSEWHERE)


def _spellings(path: StoragePath) -> Iterator[str]:
    for layer in path.layers:
        if isinstance(layer, LocalPath):
            yield from (os.path.realpath(layer.path), _own_path(layer.path))
        else:
            yield str(layer)


def _own_path(path: Path) -> str:
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))
