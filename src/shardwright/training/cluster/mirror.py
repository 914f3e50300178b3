"""Uploads a save: each rank its own files, and then rank 0 the manifest, without which a resume does not see it."""

from __future__ import annotations

import time

from shardwright.runs import manifest
from shardwright.storage.addresses import Target, locate, target
from shardwright.storage.commit import staged
from shardwright.storage.places import LocalPlace
from shardwright.tensors import Source
from shardwright.training import phases
from shardwright.training.attachment import Committed
from shardwright.training.channel import Channel
from shardwright.training.cluster.proof import as_saved
from shardwright.training.cluster.stores import ORIGIN, encode_origin, second_name
from shardwright.training.job import Job
from shardwright.transfer.executor import Move, run
from shardwright.transfer.sources import Raw, Stored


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

    def send(output: Target, source: Source) -> None:
        whole = staged(output, folder=False, size=source.size, force=True)
        with whole as staging, phases.phase(what, background=True) as phase:
            run([Move(source, staging.sink())], progress=phase.progress)

    def send_mine() -> None:
        for file, entry in content.files.items():
            if entry.rank == job.rank:
                send(folder / file, as_saved(LocalPlace(save.folder / file), entry, content.chunk))
        for file, entry in content.beside.items() if nested else ():
            if entry.rank == job.rank and (save.root / file).is_file():  # scripts edit and delete these
                send(root / file, Stored.whole(LocalPlace(save.root / file)))

    def finish() -> None:
        send(folder / ORIGIN, Raw(encode_origin(save.root.parent if nested else save.root)))
        send(folder / manifest.NAME, Raw(content.encode()))
        send(root / "latest", Raw((tag if nested else name).encode()))

    channel.together(send_mine, what)
    channel.together(lambda: finish() if job.rank == 0 else None, what)
    job.say(f"Uploaded {save.path} to {locate(mirror) / name} in {time.monotonic() - started:.2f} s.")
