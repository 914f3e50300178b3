"""Sends each save on to other nodes and to the mirror, while training goes on."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from shardwright.checkpoint import conventions, manifest
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.manifest import ORIGIN_NAME, Manifest
from shardwright.cluster.link import Link, linked, pull
from shardwright.cluster.stores import encode_origin, kept_folder, second_name
from shardwright.distributed import job as jobs
from shardwright.distributed import phases
from shardwright.distributed.attachment import Attachment, Committed
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.errors import DamagedError, OutputError, ShardwrightError
from shardwright.storage.addresses import Target, locate, target
from shardwright.storage.commit import staged
from shardwright.storage.paths import LocalPath
from shardwright.storage.renames import staged_locally
from shardwright.storage.sinks import writing
from shardwright.tensors import Source
from shardwright.text import pluralize
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Raw, Stored


class Replicator:
    """Makes the replicas and the upload of each save in a thread.

    One save at a time: the next waits for `wait`, so no file is replaced or deleted while it is being sent."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._done = threading.Event()
        self._done.set()
        self._error: BaseException | None = None

    @classmethod
    def install(cls, attachment: Attachment) -> None:
        if not any(isinstance(callback, cls) for callback in attachment.on_commit):
            copies = cls(attachment)
            attachment.on_commit.append(copies)
            attachment.on_wait.append(copies.wait)

    def __call__(self, save: Committed) -> None:
        job, options = jobs.current(), self._attachment.options
        if options.replicas == 1 and not options.mirror:
            return
        self._done.wait()
        channel = job.channel("copies", options.timeout)
        tasks: list[Callable[[], None]] = []
        if options.replicas > 1:
            tasks.append(lambda: replicate(job, channel, save, options.replicas))
        if mirror := options.mirror:
            tasks.append(lambda: upload(job, channel, save, mirror))

        def work() -> None:
            try:
                for task in tasks:
                    try:
                        task()
                    except Exception as error:
                        if isinstance(error, ShardwrightError):
                            error.advice = f"{save.path} itself is whole, but not its copy. {error.advice}"
                        self._error = self._error or error
                        jobs.log.error("Copying %s failed: %s", save.path, error)
            finally:
                self._done.set()

        self._done.clear()
        threading.Thread(target=work, name="shardwright-copies").start()

    def wait(self) -> None:
        self._done.wait()
        error, self._error = self._error, None
        if error:
            raise error


def replicate(job: Job, channel: Channel, save: Committed, replicas: int) -> None:
    """Collective."""
    disks, started = save.disks.groups, time.monotonic()
    if len(disks) == 1:
        job.say(f"All ranks see one {save.root}, so there is no other disk for a replica.", logging.WARNING)
        return
    tag = save.folder.relative_to(save.root).as_posix()
    what = f"copying {save.path} to other nodes"
    content = channel.together(lambda: _whole_manifest(save), what)
    files = {f"{tag}/{name}": entry for name, entry in content.files.items()}
    files |= {name: entry for name, entry in content.beside.items() if not conventions.is_unused(name)}
    disk_of = {rank: number for number, ranks in enumerate(disks) for rank in ranks}
    here = disk_of[job.rank]
    wanted = [name for name, entry in files.items() if 0 < (here - disk_of[entry.rank]) % len(disks) < replicas]
    wanted.sort(key=lambda name: (-files[name].size, name))
    mine = wanted[disks[here].index(job.rank) :: len(disks[here])]

    offered = {name: LocalPath(save.root / name) for name, entry in files.items() if entry.rank == job.rank}
    modes = _modes(channel, save, sorted(files), offered, what)

    def fetch(link: Link) -> None:
        for name, entry in ((name, files[name]) for name in mine):
            if not manifest.mismatch(entry, LocalPath(save.root / name)):  # small files are on every disk already
                continue
            source = content.source(entry, link.place(entry.rank, name, entry.size, checksummed=True))
            whole = staged(save.root / name, folder=False, size=entry.size, force=True)
            with whole as staging, phases.phase(what, background=True) as phase:
                pull([CopyItem(source, staging.sink(mode=modes[name]))], phase.progress)

    with linked(job, channel, offered) as link:
        channel.together(lambda: fetch(link), what)
    names = [*files, f"{tag}/{manifest.NAME}"]
    if problem := channel.decide(lambda: _keep(save, names) if save.disks.is_leader else "", lambda p: max(p), what):
        risk = "A save that is replaced or rotated away is gone before the next one has its replicas."
        job.say(f"{problem}. {risk}", logging.WARNING)
    copies = pluralize(min(replicas, len(disks)), "disk")
    job.say(f"Each file of {save.path} is on {copies}, {time.monotonic() - started:.2f} s after the save.")


def _copy_mode(save: Committed, file: Path) -> int:
    """The permissions that a copy of a save's file may have: what it and its folders, up to the run's, allow."""
    return LocalPath(file).mode(len(file.relative_to(save.root).parts) + (save.path != save.folder))


def _modes(channel: Channel, save: Committed, names: list[str], own: Iterable[str], what: str) -> dict[str, int]:
    """Collective. The permissions for a replica of each file, from the rank that wrote it."""

    def in_order(posted: list[dict[str, int]]) -> list[int]:
        found = {name: mode for each in posted for name, mode in each.items()}
        return [found[name] for name in names]

    modes = channel.decide(lambda: {name: _copy_mode(save, save.root / name) for name in own}, in_order, what)
    return dict(zip(names, modes, strict=True))


def _whole_manifest(save: Committed) -> Manifest:
    """From this rank's own disk, which spares the job's store a copy for each rank."""
    found = save.manifest if save.disks.is_leader else manifest.read(LocalPath(save.folder))
    if found is None or found.id != save.manifest.id:
        raise DamagedError("was moved or replaced before it could be copied", file=save.folder, code="file-changed")
    return found


def _keep(save: Committed, names: list[str]) -> str:
    """Hard links take no space until the save is deleted, and then cover the time until the next has its replicas."""
    nested = save.path != save.folder
    try:
        kept = kept_folder(save.root.parent if nested else save.root, nested)
        with writing(kept):  # a link has its file's permissions, but not those of the folders around that
            mode = _copy_mode(save, save.folder / manifest.NAME)
            kept.mkdir(exist_ok=True)
            if closed := kept.stat().st_mode & (0o070 * (not mode & 0o040) | 0o007 * (not mode & 0o004)):
                kept.chmod(kept.stat().st_mode & ~closed)
        with staged_locally(kept, folder=True, force=True) as staging, writing(kept):
            for name in names:
                if (save.root / name).is_file():
                    link = Path(staging.path, save.root.name if nested else "", name)
                    link.parent.mkdir(parents=True, exist_ok=True)
                    os.link(save.root / name, link)
    except OutputError as error:
        return error.summary
    return ""


def upload(job: Job, channel: Channel, save: Committed, mirror: str) -> None:
    """Collective. Nothing in the mirror is ever replaced or deleted, but for `latest`."""
    what, started, content = f"uploading {save.path}", time.monotonic(), save.manifest
    nested, tag = save.path != save.folder, save.folder.relative_to(save.root).as_posix()

    def choose_name() -> str:
        name = save.root.name if nested else tag
        return second_name(name, content) if (locate(mirror) / name).is_dir() else name

    name = channel.decide(lambda: choose_name() if job.rank == 0 else "", lambda names: names[0], what)
    root = target(mirror) / name if nested else target(mirror)
    folder = root / (tag if nested else name)

    def send(output: Target, source: Source, like: Path | None = None) -> None:
        whole = staged(output, folder=False, size=source.size, force=True)
        with whole as staging, phases.phase(what, background=True) as phase:
            sink = staging.sink(mode=_copy_mode(save, like)) if like else staging.sink()
            run([CopyItem(source, sink)], progress=phase.progress)

    def send_mine() -> None:
        for file, entry in content.files.items():
            if entry.rank == job.rank:
                send(folder / file, content.source(entry, LocalPath(save.folder / file)), save.folder / file)
        for file, entry in content.beside.items() if nested else ():
            if entry.rank == job.rank and (save.root / file).is_file():  # scripts edit and delete these
                send(root / file, Stored.whole(LocalPath(save.root / file)), save.root / file)

    def finish() -> None:
        send(folder / ORIGIN_NAME, Raw(encode_origin(save.root.parent if nested else save.root)))
        send(folder / manifest.NAME, Raw(content.encode()), save.folder / manifest.NAME)
        send(root / LATEST, Raw((tag if nested else name).encode()))

    channel.together(send_mine, what)
    channel.together(lambda: finish() if job.rank == 0 else None, what)
    job.say(f"Uploaded {save.path} to {locate(mirror) / name} in {time.monotonic() - started:.2f} s.")
