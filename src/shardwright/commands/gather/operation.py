"""`gather` from start to end."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardwright.commands.gather.plan import GatherPlan, plan_gather
from shardwright.commands.protect import mark_output, protect_checkpoint_folder, protect_sources
from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.launch.hostfile import read_hostfile, slurm_hosts
from shardwright.runs.saves import Save
from shardwright.storage import disk
from shardwright.storage.addresses import locate, target
from shardwright.storage.commit import check_output
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.renames import staged_locally
from shardwright.storage.shell import host_named
from shardwright.storage.sinks import Sink, writing
from shardwright.storage.ssh import SshPath
from shardwright.storage.staging import Staging
from shardwright.storage.union import in_parallel
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.executor import WINDOW, CopyItem, Progress, run
from shardwright.transfer.outputs import Folder, write_outputs
from shardwright.transfer.sources import Stored, checked_file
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
    step: int | None
    world_size: int | None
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
    """Copy the pieces of one save into `out`, which becomes the folder that has `latest`, or an FSDP save's own.

    A source is a folder, `host:path` or a URL. With `hostfile` or `slurm`, each local path is looked for on every host
    instead. After a failure, the same call takes up the files that had arrived.
    """
    output = target(out)
    check_output(output, folder=True, force=force)
    given = list(map(locate, [sources] if isinstance(sources, str | os.PathLike) else sources))
    paths, notes = _reach(given, _hosts(hostfile, slurm))
    plan = plan_gather(paths, tag)
    copies, added = {name: files[0] for name, files in plan.copies.items()}, dict(plan.added)
    for folder in plan.folders:
        # One of the hosts may be this one.
        protect_sources(output, Save.at(folder, plan.report.save.format), [*paths, *given])
    protect_checkpoint_folder(output, "gather", {name: Stored.whole(file) for name, file in copies.items()} | added)

    reused, spares = 0, {name: iter(files[1:]) for name, files in plan.copies.items()}
    while True:
        try:
            if isinstance(output, Path):
                reused = _fetch(copies, plan, output, force, progress)
            else:
                files = {name: checked_file(file, plan.records[name]) for name, file in copies.items()}
                write_outputs({output: Folder.of(files | added)}, force=force, progress=progress)
            break
        except DamagedError as error:
            name = next((name for name, file in copies.items() if str(file) == error.file), "")
            if not name or (spare := next(spares[name], None)) is None:
                raise
            notes.append(f"Took {spare}, because {error.summary}.")
            copies[name] = spare
            # Without a manifest, each node's model file has checksums of its own.
            plan = replace(plan, records={**plan.records, name: plan.records_of(name, spare)})

    if unchecked := [name for name in plan.shards if not plan.records[name]]:
        notes.append(
            f"{pluralize(len(unchecked), 'shard')} have no checksums, and are unchecked: {abbreviate(unchecked, 1)}."
        )
    return GatherResult(
        output=str(output),
        tag=plan.tag,
        step=plan.report.step,
        world_size=plan.report.world_size,
        sources=tuple(map(str, plan.folders)),
        files=len(copies) + len(added),
        bytes=sum(file.size() for file in copies.values()) + sum(each.size for each in added.values()),
        reused_bytes=reused,
        proven=plan.report.manifest is not None,
        notes=(*notes, *plan.notes),
    )


def _hosts(hostfile: str | os.PathLike[str] | None, slurm: bool) -> list[str]:
    hosts = [host.name for host in read_hostfile(hostfile)] if hostfile else []
    nodes = slurm_hosts() if slurm else []
    if slurm and not nodes:
        raise UsageError("this is not a SLURM allocation", advice="Run it inside the job, or name the hosts.")
    return list(dict.fromkeys(hosts + nodes))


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


def _fetch(
    copies: Mapping[str, StoragePath], plan: GatherPlan, output: Path, force: bool, progress: Progress | None
) -> int:
    """Returns the bytes that did not have to be fetched again."""
    size = sum(file.size() for file in copies.values())
    with staged_locally(output, folder=True, size=size, force=force, resumable=True) as staging:
        wanted = dict(copies)
        with writing(output):
            for path in [path for path in staging.path.rglob("*") if not path.is_dir()]:
                name = path.relative_to(staging.path).as_posix()
                if name in wanted and _is_whole(LocalPath(path), wanted[name], plan.records[name]):
                    del wanted[name]
                else:
                    disk.remove(path)
            for folder, _, _ in os.walk(staging.path, topdown=False):
                if not os.listdir(folder) and Path(folder) != staging.path:
                    disk.remove(Path(folder))
        left = sum(file.size() for file in wanted.values())
        try:
            run(
                _items(wanted, plan, staging),
                total=left + sum(each.size for each in plan.added.values()),
                progress=progress,
                window=4 * WINDOW,
                lanes=8,
            )
        except ShardwrightError as error:
            if not isinstance(error, DamagedError):
                error.advice += " The files that arrived are kept for the next attempt."
            raise
        mark_output(staging.reopen(), "gather")
        return size - left


def _items(wanted: Mapping[str, StoragePath], plan: GatherPlan, staging: Staging) -> Iterator[CopyItem]:
    """Each source's first file, then each one's second, so that all hosts send at once."""
    turns: dict[StoragePath, int] = {}
    order = {}
    for name, file in wanted.items():
        folder = file.parent
        order[name] = turns[folder] = turns.get(folder, 0) + 1
    most = plan.report.save.run_mode()
    for name in sorted(wanted, key=order.__getitem__):
        mode = most & wanted[name].mode(name.count("/") + 1)
        yield CopyItem(checked_file(wanted[name], plan.records[name]), staging.sink(name, mode))
    yield from (CopyItem(source, staging.sink(name)) for name, source in plan.added.items())


def _is_whole(kept: LocalPath, source: StoragePath, records: Sequence[Record]) -> bool:
    """Whether a file from an earlier attempt is the source's: its records by their checksums, the rest by its bytes."""
    if not records or kept.size() != source.size():
        return False
    ends = [0, *sorted(end for record in records for end in (record.start, record.start + record.size)), source.size()]
    between = [(start, stop - start) for start, stop in zip(ends[::2], ends[1::2], strict=True) if stop > start]
    try:
        run([CopyItem(checked_file(kept, records), Sink())])
    except DamagedError:
        return False
    if any(kept.read(*gap) != source.read(*gap) for gap in between):
        return False
    disk.sync_file(kept.path)
    return True
