"""A resume from a save that FSDP wrote. The first rank converts it, and the job resumes from that as from any other."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardwright.commands.latest import latest
from shardwright.commands.reshard import reshard
from shardwright.distributed import job as jobs
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.errors import DamagedError
from shardwright.runs.candidates import ResumeRequest
from shardwright.runs.history import trace
from shardwright.runs.owners import QUIET_SECONDS
from shardwright.runs.saves import Save, checkpoints_in, save_at
from shardwright.storage.paths import DeniedError, LocalPath, local
from shardwright.storage.scratch import SCRATCH_MARK

_PREFIX = f"{SCRATCH_MARK}0-converted-"  # Accelerate resumes from the name with the highest first number


def in_deepspeeds_format(attachment: Attachment, request: ResumeRequest) -> ResumeRequest:
    """Collective. The request itself, unless the first rank's disk has an FSDP save where it points."""
    job, channel = jobs.current(), main_channel(attachment)

    def convert() -> Path | None:
        try:
            save = _foreign_save(request) if job.rank == 0 else None
        except (DamagedError, DeniedError):  # the search for DeepSpeed's saves reports it
            return None
        if save is None:
            return None
        beside = local(save.run) if os.access(local(save.run), os.W_OK) else None
        for old in beside.glob(f"{_PREFIX}*") if beside else ():  # a job was killed before its first save
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > QUIET_SECONDS:
                    shutil.rmtree(old)
        scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=beside))
        remove = partial(_remove, scratch, os.getpid())
        atexit.register(remove)
        attachment.on_commit.append(lambda _: remove())
        job.say(f"{save.path} is not DeepSpeed's, so a copy is converted. It is kept until the next save.")
        for note in reshard(local(save.path), scratch / save.tag, to="native", world_size=job.world_size).notes:
            job.say(note)
        return (scratch / save.tag).absolute()

    folder = channel.decide(convert, lambda folders: folders[0], "looking for a save from FSDP")
    if folder is None:
        return request
    if request.root is None:
        return ResumeRequest(folder, weights_only=request.weights_only)
    return replace(request, run=folder.parent, root=folder.name, last=None)


def _remove(scratch: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's worker
        shutil.rmtree(scratch, ignore_errors=True)


def _foreign_save(request: ResumeRequest) -> Save | None:
    path = LocalPath(request.path)
    if path.is_file():
        return Save.of_file(path) if request.named and path.name.endswith(".ckpt") else None
    save = save_at(path) if path.is_dir() and (request.named or request.root is None) else None
    saves = [] if save or request.named else _checkpoints(request)
    if any(each.foreign for each in saves):
        newest = [each for each in trace(saves).line if not each.unstarted][-1:]
        save = save_at(LocalPath(latest(request.run).path)) if newest and newest[0].foreign else None
    return save if save and save.foreign else None


def _checkpoints(request: ResumeRequest) -> list[Save]:
    """Those that the framework would choose among. A bare engine has only tag folders to choose from."""
    names = request.root
    if names is None or isinstance(names, str) or not request.run.is_dir():
        return []
    return [
        save
        for save in checkpoints_in(LocalPath(request.run))
        if names.fullmatch(save.path.name) and not save.path.is_file()
    ]
