"""`gather` from start to end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.checkpoint import manifest
from shardwright.commands.protect import protect_runs, protect_sources, protect_strangers
from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.formats.deepspeed.files import is_shard_name
from shardwright.launch.hostfile import read_hostfile, slurm_hosts
from shardwright.runs.saves import Save
from shardwright.runs.union import find_pieces
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.storage import disk
from shardwright.storage.addresses import locate, target
from shardwright.storage.commit import check_output, staged_locally
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.shell import host_named
from shardwright.storage.sinks import Sink, writing
from shardwright.storage.ssh import SshPath
from shardwright.storage.staging import Staging
from shardwright.storage.union import in_parallel
from shardwright.tensors import Source
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.executor import WINDOW, CopyItem, Progress, run
from shardwright.transfer.outputs import Folder, write_outputs
from shardwright.transfer.sources import Chain, Raw, Slice, Stored
from shardwright.transfer.verifier import Record


@dataclass(frozen=True)
class GatherResult:
    """What was written.

    Attributes:
        sources: The folders that gave files.
        reused_bytes: Of `bytes`, those that an interrupted attempt had fetched already.
        proven: A manifest shows that all pieces are from one save.
    """

    output: str
    tag: str
    step: int
    world_size: int
    sources: tuple[str, ...]
    files: int
    bytes: int
    reused_bytes: int
    proven: bool
    notes: tuple[str, ...]


def gather(
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    tag: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    slurm: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> GatherResult:
    """Copy the pieces of one save into `out`, which becomes the folder that has `latest`.

    A source is a folder, `host:path` or a URL. With `hostfile` or `slurm`, each local path is looked for on every host
    instead. After a failure, the same call takes up the files that had arrived.
    """
    output = target(out)
    check_output(output, folder=True, force=force)
    given = list(map(locate, [sources] if isinstance(sources, str | os.PathLike) else sources))
    paths, notes = _reach(given, _hosts(hostfile, slurm))
    pieces = find_pieces(paths, tag)
    copies, latest = pieces.copies, Raw(pieces.tag.encode("utf-8", "surrogateescape"))
    folders = {str(copy.path.parent): copy.path.parent for copy in copies.values() if is_shard_name(copy.path.name)}
    for folder in folders.values():
        protect_sources(output, Save.at(folder), [*paths, *given])  # one of the hosts may be this one
    protect_runs(output)
    protect_strangers(output, copies, checkpoint=True)

    reused = 0
    while True:
        try:
            if isinstance(output, Path):
                reused = _fetch(copies, latest, output, force, progress)
            else:
                files = {name: copy.source() for name, copy in copies.items()} | {"latest": latest}
                write_outputs({output: Folder.of(files)}, force=force, progress=progress)
            break
        except DamagedError as error:
            name = next((name for name, copy in copies.items() if str(copy.path) == error.file and copy.spares), None)
            if name is None:
                raise
            spare, *spare.spares = copies[name].spares
            notes.append(f"Took {spare.path}, because {error.summary}.")
            copies[name] = spare

    if unchecked := [name for name, copy in copies.items() if is_shard_name(copy.path.name) and not copy.records]:
        notes.append(
            f"{pluralize(len(unchecked), 'shard')} have no checksums, and are unchecked: {abbreviate(unchecked, 1)}."
        )
    return GatherResult(
        output=str(output),
        tag=pieces.tag,
        step=pieces.step,
        world_size=pieces.world_size,
        sources=tuple(folders),
        files=len(copies) + 1,
        bytes=sum(copy.size for copy in copies.values()) + latest.size,
        reused_bytes=reused,
        proven=pieces.proven,
        notes=(*notes, *pieces.notes),
    )


def _hosts(hostfile: str | os.PathLike[str] | None, slurm: bool) -> list[str]:
    hosts = [host.name for host in read_hostfile(hostfile)] if hostfile else []
    if slurm and not slurm_hosts():
        raise UsageError("this is not a SLURM allocation", advice="Run it inside the job, or name the hosts.")
    return list(dict.fromkeys(hosts + (slurm_hosts() if slurm else [])))


def _reach(given: list[StoragePath], names: list[str]) -> tuple[list[StoragePath], list[str]]:
    """The sources that exist. One of many hosts may be a newcomer that holds nothing."""
    if not given:
        raise UsageError("there is no source", advice="Name the folders that hold the pieces, then the output.")
    hosts = list(map(host_named, names))
    named = [path for path in given if not (hosts and isinstance(path, LocalPath))]
    spread: list[StoragePath] = [
        SshPath(host, os.path.abspath(path.path)) for path in given if isinstance(path, LocalPath) for host in hosts
    ]
    paths = [*spread, *named]
    found = in_parallel(lambda path: path if path.is_dir() else path.parent if path.is_file() else None, paths)
    absent = [path for path, folder in zip(paths, found, strict=True) if folder is None]
    for path in absent:
        if path in named or len(absent) == len(paths):
            raise path.not_found()
    return list(filter(None, found)), [f"Nothing is at {abbreviate(absent)}."] if absent else []


def _fetch(copies: Mapping[str, Copy], latest: Source, output: Path, force: bool, progress: Progress | None) -> int:
    """Returns the bytes that did not have to be fetched again."""
    size = sum(copy.size for copy in copies.values())
    with staged_locally(output, folder=True, size=size, force=force, resumable=True) as staging:
        wanted = dict(copies)
        with writing(output):
            for path in [path for path in staging.path.rglob("*") if not path.is_dir()]:
                name = path.relative_to(staging.path).as_posix()
                if name in wanted and _is_whole(LocalPath(path), wanted[name]):
                    del wanted[name]
                else:
                    disk.remove(path)
            for folder, _, _ in os.walk(staging.path, topdown=False):
                if not os.listdir(folder) and Path(folder) != staging.path:
                    disk.remove(Path(folder))
        left = sum(copy.size for copy in wanted.values())
        try:
            run(_plan(wanted, latest, staging), total=left + latest.size, progress=progress, window=4 * WINDOW, lanes=8)
        except ShardwrightError as error:
            if not isinstance(error, DamagedError):
                error.advice += " The files that arrived are kept for the next attempt."
            raise
        return size - left


def _plan(wanted: Mapping[str, Copy], latest: Source, staging: Staging) -> Iterator[CopyItem]:
    """Each source's first file, then each one's second, so that all hosts send at once."""
    turns: dict[str, int] = {}
    order = {}
    for name, copy in wanted.items():
        folder = str(copy.path.parent)
        order[name] = turns[folder] = turns.get(folder, 0) + 1
    for name in sorted(wanted, key=order.__getitem__):
        yield CopyItem(wanted[name].source(), staging.sink(name))
    yield CopyItem(latest, staging.sink("latest"))


def _is_whole(kept: LocalPath, copy: Copy) -> bool:
    """Whether a file from an earlier attempt is the source's: its records by their checksums, the rest by its bytes."""
    if not copy.records or kept.size() != copy.size:
        return False
    ends = [0, *(end for record in copy.records for end in (record.start, record.start + record.size)), copy.size]
    between = [(start, stop - start) for start, stop in zip(ends[::2], ends[1::2], strict=True) if stop > start]
    try:
        run([CopyItem(copy.source(kept), Sink())])
    except DamagedError:
        return False
    if any(kept.read(*gap) != copy.path.read(*gap) for gap in between):
        return False
    disk.sync_file(kept.path)
    return True


@dataclass(eq=False)
class Copy:
    """One source's copy of a file.

    Attributes:
        records: The stretches that have checksums, in order.
        spares: Other sources' copies with the same checksums.
    """

    path: StoragePath
    size: int
    records: list[Record]
    spares: list[Copy] = field(default_factory=list)

    @property
    def identity(self) -> object:
        return self.size, [record[1:4] for record in self.records]

    def source(self, path: StoragePath | None = None) -> Source:
        """The file's bytes; or those of a supposed copy at `path`, held to this one's checksums."""
        path = path or self.path
        whole = Stored(Record(path, 0, self.size, None, ""))
        parts: list[Source] = []
        position = 0
        for record in self.records:
            parts += [Slice(whole, position, record.start - position), Stored(record._replace(file=path))]
            position = record.start + record.size
        return Chain([*parts, Slice(whole, position, self.size - position)])


def open_copy(path: StoragePath, entry: manifest.FileEntry | None, chunk: int) -> Copy:
    """The manifest's checksums cover every byte. Without one, a shard's own cover all but its zip headers."""
    size = path.size()
    records: Iterable[Record] = ()
    if entry:
        if error := manifest.mismatch(entry, path):
            raise error
        starts = enumerate(range(0, size, chunk))
        records = (Record(path, at, min(chunk, size - at), entry.crc(n), f"chunk {n}") for n, at in starts)
    elif is_shard_name(path.name):
        records = (record for record in open_torch_file(path).records() if record.crc is not None)
    ordered = sorted((record for record in records if record.size), key=lambda record: record.start)
    if any(one.start + one.size > two.start for one, two in zip(ordered, ordered[1:], strict=False)):  # noqa: RUF007
        raise DamagedError("its records overlap", file=path, code="file-corrupt")
    return Copy(path, size, ordered)
