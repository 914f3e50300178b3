"""Each disk takes a copy of the files on the disks before it, into the same folders."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path

from shardwright.errors import OutputError
from shardwright.runs import manifest
from shardwright.storage.commit import staged, staged_locally
from shardwright.storage.places import LocalPlace
from shardwright.storage.sinks import writing
from shardwright.text import counted
from shardwright.training import phases
from shardwright.training.attachment import Committed
from shardwright.training.channel import Channel
from shardwright.training.cluster.link import Link, linked, pull
from shardwright.training.cluster.pieces import UNUSED
from shardwright.training.cluster.proof import as_saved
from shardwright.training.cluster.stores import kept_folder
from shardwright.training.job import Job
from shardwright.transfer.executor import Move


def replicate(job: Job, channel: Channel, save: Committed, replicas: int) -> None:
    """Collective."""
    disks, started = save.disks.groups, time.monotonic()
    if len(disks) == 1:
        job.say(f"All ranks see one {save.root}, so there is no other disk for a replica.", logging.WARNING)
        return
    tag = save.folder.relative_to(save.root).as_posix()
    files = {f"{tag}/{name}": entry for name, entry in save.manifest.files.items()}
    files |= {name: entry for name, entry in save.manifest.beside.items() if not UNUSED.fullmatch(name)}
    disk_of = {rank: number for number, ranks in enumerate(disks) for rank in ranks}
    here = disk_of[job.rank]
    wanted = [name for name, entry in files.items() if 0 < (here - disk_of[entry.rank]) % len(disks) < replicas]
    wanted.sort(key=lambda name: (-files[name].size, name))
    mine = wanted[disks[here].index(job.rank) :: len(disks[here])]
    what = f"copying {save.path} to other nodes"

    def fetch(link: Link) -> None:
        for name, entry in ((name, files[name]) for name in mine):
            if not manifest.mismatch(entry, LocalPlace(save.root / name)):  # small files are on every disk already
                continue
            source = as_saved(link.place(entry.rank, name, entry.size, checksummed=True), entry, save.manifest.chunk)
            whole = staged(save.root / name, folder=False, size=entry.size, force=True)
            with whole as staging, phases.phase(what, background=True) as phase:
                pull([Move(source, staging.sink())], phase.progress)

    offered = {name: LocalPlace(save.root / name) for name, entry in files.items() if entry.rank == job.rank}
    with linked(job, channel, offered) as link:
        channel.together(lambda: fetch(link), what)
    names = [*files, f"{tag}/{manifest.NAME}"]
    if problem := next(filter(None, channel.run(lambda: _keep(save, names) if save.disks.keeper else "", what)), ""):
        risk = "A save that is replaced or rotated away is gone before the next one has its replicas."
        job.say(f"{problem}. {risk}", logging.WARNING)
    copies = counted(min(replicas, len(disks)), "disk")
    job.say(f"Each file of {save.path} is on {copies}, {time.monotonic() - started:.2f} s after the save.")


def _keep(save: Committed, names: list[str]) -> str:
    """Hard links take no space until the save is deleted, and then cover the time until the next has its replicas."""
    nested = save.path != save.folder
    try:
        kept = kept_folder(save.root.parent if nested else save.root, nested)
        with staged_locally(kept, folder=True, force=True) as staging, writing(kept):
            for name in names:
                if (save.root / name).is_file():
                    link = Path(staging.path, save.root.name if nested else "", name)
                    link.parent.mkdir(parents=True, exist_ok=True)
                    os.link(save.root / name, link)
    except OutputError as error:
        return error.summary
    return ""
