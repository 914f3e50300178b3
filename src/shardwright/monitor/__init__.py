"""Never a silent job: hang reports, logs, progress lines, heartbeats and the start-up line."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from shardwright.backends.deepspeed.facts import GATHER_METHOD, trains
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, Options
from shardwright.distributed.wrapping import wrap
from shardwright.monitor import startup
from shardwright.monitor.process import Process

__all__ = ["collective", "guard", "install", "start"]

#: Each launcher's variables for the rank and the world size. torchrun may run under the others, so it comes first.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
#: The collective calls: method, name in reports, phase.
_ENGINE_CALLS = (
    ("save_checkpoint", "save_checkpoint", "saving"),
    ("load_checkpoint", "load_checkpoint", "loading"),
    (GATHER_METHOD, "the ZeRO-3 gather (get_state_dict, save_16bit_model)", "gathering"),
)
#: These start with a barrier or broadcast of their own, ahead of the engine's call.
_FRAMEWORK_CALLS = {
    "accelerate": (("save_state", "save_state", "saving"), ("load_state", "load_state", "loading")),
    "lightning": (("save_checkpoint", "Trainer.save_checkpoint", "saving"),),
}
_TRAINING_CALLS = {"trainer": "train", "lightning": "fit"}

_process: Process | None = None


def start(options: Options) -> None:
    """Begin the logs and heartbeats, if this process's rank is known yet. May be called again.

    It is not known where Lightning is about to start the other ranks itself, and they would inherit this one's log.
    """
    global _process
    process = _current()
    if process is None and (place := _rank_and_world_size()):
        process = _process = Process(options, *place)
    if process:
        process.configure(options)


def install(engine: Any, attachment: Attachment) -> None:
    """Watch an engine. Every rank calls this."""
    start(attachment.options)
    assert _process is not None
    current = job.current()
    _process.join(current)
    _process.activity.follow(engine, attachment)
    for method, name, phase in _ENGINE_CALLS:
        _gated(engine, method, name, phase)
    with collective("shardwright.attach", "starting"):
        if trains(engine):
            startup.announce(engine, attachment, current)


def guard(attachment: Attachment) -> None:
    """Watch the framework's own calls, outside all other wrappers."""
    for method, name, phase in _FRAMEWORK_CALLS.get(attachment.framework.key, ()):
        _gated(attachment.target, method, name, phase)

    def training(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if process := _current():
            process.activity.idle = False
        try:
            return inner(*args, **kwargs)
        finally:
            if process := _current():
                process.activity.idle = True

    if attachment.framework.key in _TRAINING_CALLS:
        wrap(attachment.target, _TRAINING_CALLS[attachment.framework.key], training)


@contextlib.contextmanager
def collective(name: str, phase: str) -> Iterator[None]:
    """Enter the block once every rank has come to the call `name`. In a job that is not watched, at once."""
    process = _current()
    if process is None or threading.get_ident() != process.activity.thread:
        yield
        return
    with process.activity.doing(phase):
        if process.gate and job.started():
            process.gate.meet(name)
        yield


def _gated(owner: Any, method: str, name: str, phase: str) -> None:
    def around(inner: Any, *args: Any, **kwargs: Any) -> Any:
        with collective(name, phase):
            return inner(*args, **kwargs)

    wrap(owner, method, around)


def _current() -> Process | None:
    """A forked child inherits the object, but none of its threads."""
    return _process if _process and _process.pid == os.getpid() else None


def _rank_and_world_size() -> tuple[int, int] | None:
    if job.started():
        return job.current().rank, job.current().world_size
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) and (names[0] == "RANK" or int(size) > 1):
            return int(rank), int(size)
    return None
