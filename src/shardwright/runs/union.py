"""Finds one save's files among the sources, and decides which copy of each to take."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardwright.checkpoint import manifest
from shardwright.commands.gather import Copy, open_copy
from shardwright.errors import DamagedError, NotFoundError, ShardwrightError
from shardwright.formats.deepspeed.files import is_shard_name, mixed
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.runs.saves import find_saves, holds_shards, read_latest
from shardwright.runs.selection import choose_save
from shardwright.storage.paths import StoragePath
from shardwright.storage.union import UnionPath, in_parallel
from shardwright.text import abbreviate


@dataclass
class Pieces:
    """`copies` has each file by its path in the output."""

    tag: str
    step: int
    world_size: int
    proven: bool
    copies: dict[str, Copy]
    notes: list[str] = field(default_factory=list)


def find_pieces(sources: Sequence[StoragePath], tag: str | None) -> Pieces:
    folders, roots = _tag_folders(sources, tag)
    record = _one_manifest(folders)
    notes: list[str] = []
    found = dict(_files(UnionPath(folders)))
    if record and not any(_is_described(name, paths, record) for name, paths in found.items()):
        notes.append("The manifest describes an earlier save under the same name, and was left behind.")
        record = None
        del found[manifest.NAME]
    if record:
        _require_listed(found, record, folders[0])
    entries = record.files if record else {}
    chunk = record.chunk if record else manifest.CHUNK
    chosen = in_parallel(lambda name: _best(found[name], entries.get(name), chunk), list(found))
    copies = dict(zip(found, chosen, strict=True))
    try:
        contents = read_contents(
            _Chosen(folders, {name: copy.path for name, copy in copies.items()}), match_by_value=False
        )
        if contents.defects:
            raise contents.defects[0]
    except DamagedError as error:
        if error.code == "shards-missing":
            error.advice = _where_else(sources, folders)
        raise

    step = contents.model.step
    tag, *others = {folder.name for folder in folders}
    if others or not (roots or re.search("step|checkpoint|pytorch_model", tag)):  # shards lying loose
        tag = f"global_step{step}"
    copies = {f"{tag}/{name}": copy for name, copy in copies.items()}
    copies |= _beside(roots, tag, notes)
    if record and (absent := [name for name in record.beside if name not in copies]):
        notes.append(f"A resume may need {abbreviate(absent)}, which no source has.")
    if not record:
        notes.append("Consistent, unproven: with no manifest, shards of two runs at the same step look alike.")
    return Pieces(tag, step, contents.world_size, record is not None, copies, notes)


def _tag_folders(sources: Sequence[StoragePath], tag: str | None) -> tuple[list[StoragePath], list[StoragePath]]:
    """Each source's folder for the save, and those of their parents that hold the framework's files."""
    direct = in_parallel(holds_shards, sources)
    folders = [source for source, is_tag in zip(sources, direct, strict=True) if is_tag]
    roots = [folder.parent for folder in folders]
    if not any((root / "latest").is_file() for root in roots):
        roots = []
    above = [source for source, is_tag in zip(sources, direct, strict=True) if not is_tag and source.iterdir()]
    if tag is not None and any(folder.name != tag for folder in folders):
        raise NotFoundError(f"is not the save {tag!r}", file=folders[0], advice="Name the folder above it.")
    if above:
        save = choose_save(UnionPath(above), folders[0].name if folders else tag).save
        folders += [layer for layer in save.folder.layers if layer.is_dir()]
        roots += [layer for layer in save.root.layers if layer.is_dir()]
    if not folders:
        raise NotFoundError("holds no DeepSpeed checkpoint", file=sources[0], advice="Check the paths.")
    return folders, roots


def _files(folder: UnionPath, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, list[StoragePath]]]:
    for name, entries in folder.copies().items():
        if not name.startswith("."):
            if files := [entry for entry in entries if entry.is_file()]:
                yield prefix + name, files
            elif depth < 4:  # a link that leads back up must end somewhere
                yield from _files(UnionPath(entries), f"{prefix}{name}/", depth + 1)


def _one_manifest(folders: Sequence[StoragePath]) -> manifest.Manifest | None:
    found = [(folder, each) for folder, each in zip(folders, in_parallel(manifest.read, folders), strict=True) if each]
    for folder, each in found:
        if each.id != found[0][1].id:
            first = found[0][1]
            cause = f"is another save than {found[0][0]}: {each.id[:8]} at step {each.step}, not {first.id[:8]}"
            advice = "Name the folders of one save, or choose one that all nodes have with --tag."
            raise DamagedError(f"{cause} at step {first.step}", file=folder, advice=advice, code="shards-mixed")
    return found[0][1] if found else None


def _is_described(name: str, paths: list[StoragePath], record: manifest.Manifest) -> bool:
    listed = is_shard_name(name) and name in record.files
    return listed and not all(manifest.differs(record.files[name], path) for path in paths)


def _require_listed(found: dict[str, list[StoragePath]], record: manifest.Manifest, folder: StoragePath) -> None:
    """Missing shards get a better message from the layout. Shards that the manifest lacks are another save's."""
    for name in [name for name in found if is_shard_name(name) and name not in record.files]:
        del found[name]
    if absent := [name for name in record.files if name not in found and not is_shard_name(name)]:
        advice = "Add the nodes that wrote them as sources."
        raise DamagedError(f"no source has {abbreviate(absent)}", file=folder, advice=advice, code="shards-missing")


def _best(paths: list[StoragePath], entry: manifest.FileEntry | None, chunk: int) -> Copy:
    """A damaged copy gives way to a whole one. Two whole ones that differ are two saves."""
    whole, errors = [], []
    for path in paths:
        try:
            whole.append(open_copy(path, entry, chunk))
        except ShardwrightError as error:
            if not isinstance(error, DamagedError):
                raise
            errors.append(error)
    if not whole:
        raise errors[0]
    first = whole[0]
    for other in whole[1:]:
        if other.identity != first.identity and is_shard_name(first.path.name):
            if not first.path.name.startswith("mp_rank"):
                cause = f"differs from {first.path}, so they are from different saves"
                advice = "Leave out the source that has the wrong one."
                raise DamagedError(cause, file=other.path, advice=advice, code="shards-mixed")
            steps = ModelFile(other.path).step, ModelFile(first.path).step  # each node may write one of its own
            if steps[0] != steps[1]:
                raise mixed(other.path, "step", *steps, first.path)
    first.spares = [other for other in whole[1:] if other.identity == first.identity]
    return first


def _beside(roots: Sequence[StoragePath], tag: str, notes: list[str]) -> dict[str, Copy]:
    """The framework's files. Folders come along only from a folder that holds just this save."""
    copies = {}
    for name, entries in UnionPath(roots).copies().items() if roots else ():
        if name.startswith((".", "latest")) or name == tag:
            continue
        if files := [entry for entry in entries if entry.is_file()]:
            copies[name] = open_copy(files[0], None, 0)
        elif re.fullmatch(r"checkpoint[-_]\d+", roots[0].name) or name.startswith("pytorch_model_"):
            copies |= {path: _best(paths, None, 0) for path, paths in _files(UnionPath(entries), f"{name}/")}
    if others := {latest for latest in in_parallel(read_latest, roots) if latest not in (None, tag)}:
        notes.append(f"Gathered {tag}, although `latest` on some source names {abbreviate(others)}.")
    return copies


def _where_else(sources: Sequence[StoragePath], folders: Sequence[StoragePath]) -> str:
    taken = set(map(str, folders))
    others = [save.folder for source in sources for save in find_saves(source) if str(save.folder) not in taken]
    advice = "Add the nodes that hold them as sources."
    return (
        f"{advice} The sources have other saves too, which --tag can choose: {abbreviate(others)}."
        if others
        else advice
    )


class _Chosen(UnionPath):
    """The tag folder as the output will have it."""

    def __init__(self, folders: Sequence[StoragePath], files: dict[str, StoragePath]) -> None:
        super().__init__(folders)
        self._files = files

    def __truediv__(self, name: str) -> StoragePath:
        return self._files.get(name) or super().__truediv__(name)

    def iterdir(self) -> list[StoragePath]:
        entries = super().iterdir()
        return [self._files.get(each.name, each) for each in entries if each.name in self._files or each.is_dir()]
