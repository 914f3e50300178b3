"""`gather` from start to end."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.layouts.files import is_shard_name
from shardwright.operations.gather.copies import Copy
from shardwright.operations.gather.pieces import find_pieces
from shardwright.operations.protect import protect_runs, protect_sources, protect_strangers
from shardwright.runs.hostfile import read_hostfile, slurm_hosts
from shardwright.runs.saves import Save
from shardwright.storage import disk
from shardwright.storage.addresses import locate, target
from shardwright.storage.commit import check_output, staged_locally
from shardwright.storage.overlay import in_parallel
from shardwright.storage.places import LocalPlace, Place
from shardwright.storage.shell import host_named
from shardwright.storage.sinks import Sink, writing
from shardwright.storage.ssh import SshPlace
from shardwright.storage.staging import Staging
from shardwright.tensors import Source
from shardwright.text import counted, some
from shardwright.transfer.executor import WINDOW, Move, Progress, run
from shardwright.transfer.outputs import Folder, write_outputs
from shardwright.transfer.sources import Raw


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
    places, notes = _reach(given, _hosts(hostfile, slurm))
    pieces = find_pieces(places, tag)
    copies, latest = pieces.copies, Raw(pieces.tag.encode("utf-8", "surrogateescape"))
    folders = {str(copy.place.parent): copy.place.parent for copy in copies.values() if is_shard_name(copy.place.name)}
    for folder in folders.values():
        protect_sources(output, Save.at(folder), [*places, *given])  # one of the hosts may be this one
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
            name = next((name for name, copy in copies.items() if str(copy.place) == error.file and copy.spares), None)
            if name is None:
                raise
            spare, *spare.spares = copies[name].spares
            notes.append(f"Took {spare.place}, because {error.summary}.")
            copies[name] = spare

    if unchecked := [name for name, copy in copies.items() if is_shard_name(copy.place.name) and not copy.records]:
        notes.append(f"{counted(len(unchecked), 'shard')} have no checksums, and are unchecked: {some(unchecked, 1)}.")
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


def _reach(given: list[Place], names: list[str]) -> tuple[list[Place], list[str]]:
    """The sources that exist. One of many hosts may be a newcomer that holds nothing."""
    if not given:
        raise UsageError("there is no source", advice="Name the folders that hold the pieces, then the output.")
    hosts = list(map(host_named, names))
    named = [place for place in given if not (hosts and isinstance(place, LocalPlace))]
    spread: list[Place] = [
        SshPlace(host, os.path.abspath(place.path))
        for place in given
        if isinstance(place, LocalPlace)
        for host in hosts
    ]
    places = [*spread, *named]
    found = in_parallel(lambda place: place if place.is_dir() else place.parent if place.is_file() else None, places)
    absent = [place for place, folder in zip(places, found, strict=True) if folder is None]
    for place in absent:
        if place in named or len(absent) == len(places):
            raise place.not_found()
    return list(filter(None, found)), [f"Nothing is at {some(absent)}."] if absent else []


def _fetch(copies: Mapping[str, Copy], latest: Source, output: Path, force: bool, progress: Progress | None) -> int:
    """Returns the bytes that did not have to be fetched again."""
    size = sum(copy.size for copy in copies.values())
    with staged_locally(output, folder=True, size=size, force=force, resumable=True) as staging:
        wanted = dict(copies)
        with writing(output):
            for path in [path for path in staging.path.rglob("*") if not path.is_dir()]:
                name = path.relative_to(staging.path).as_posix()
                if name in wanted and _is_whole(LocalPlace(path), wanted[name]):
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


def _plan(wanted: Mapping[str, Copy], latest: Source, staging: Staging) -> Iterator[Move]:
    """Each source's first file, then each one's second, so that all hosts send at once."""
    turns: dict[str, int] = {}
    order = {}
    for name, copy in wanted.items():
        folder = str(copy.place.parent)
        order[name] = turns[folder] = turns.get(folder, 0) + 1
    for name in sorted(wanted, key=order.__getitem__):
        yield Move(wanted[name].source(), staging.sink(name))
    yield Move(latest, staging.sink("latest"))


def _is_whole(kept: LocalPlace, copy: Copy) -> bool:
    """Whether a file from an earlier attempt is the source's: its records by their checksums, the rest by its bytes."""
    if not copy.records or kept.size() != copy.size:
        return False
    ends = [0, *(end for record in copy.records for end in (record.start, record.start + record.size)), copy.size]
    between = [(start, stop - start) for start, stop in zip(ends[::2], ends[1::2], strict=True) if stop > start]
    try:
        run([Move(copy.source(kept), Sink())])
    except DamagedError:
        return False
    if any(kept.read(*gap) != copy.place.read(*gap) for gap in between):
        return False
    disk.sync_file(kept.path)
    return True
