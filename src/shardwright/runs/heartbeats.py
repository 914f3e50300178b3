"""A rank's sign of life: one small JSON object, the same in the job's store and in `LOGS/heartbeats/`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from shardwright.storage.documents import JsonFormat

FOLDER = "heartbeats"
FILE = re.compile(r"rank-\d{1,9}\.json")
_MAX_RANKS = 1 << 20


@dataclass(frozen=True)
class Heartbeat:
    """One rank's state at one moment. docs/reference.md describes each field."""

    rank: int
    world_size: int
    time: float
    started: float
    interval: float
    job: str = ""
    host: str = ""
    machine: str = ""
    pid: int = 0
    state: str = "running"  # or finished, failed
    error: str = ""
    phase: str = "starting"  # or training, saving, loading, gathering, idle
    detail: str = ""
    step: int | None = None
    total_steps: int | None = None
    seconds_per_step: float | None = None
    advanced: float = 0.0
    stalled: bool = False
    place: str = ""
    code: str = ""
    inside: str = ""
    report: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < 1e15:
                raise ValueError(f"it has no valid {name}")
        if not self.rank < self.world_size <= _MAX_RANKS:
            raise ValueError("it has no valid rank")


HEARTBEAT = JsonFormat(
    Heartbeat, "a heartbeat", "Delete it; a running job writes it again.", version_key="format_version"
)


def write_heartbeat(logs: Path, beat: Heartbeat) -> None:
    """Replaced in one step, but never synced: after a power cut the right reading is that there is no sign of life."""
    folder = logs / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".rank-{beat.rank}.json"
    scratch.write_bytes(HEARTBEAT.encode(beat))
    os.replace(scratch, folder / f"rank-{beat.rank}.json")


@functools.cache
def this_machine() -> str:
    """Equal for two processes only if a process id means the same to both. Empty where we cannot tell."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def process_state(beat: Heartbeat) -> str | None:
    """The rank's process is "gone", "stopped" or "alive". None if it is on another machine."""
    if not beat.machine or beat.machine != this_machine() or not 0 < beat.pid < 2**31:
        return None
    try:
        os.kill(beat.pid, 0)  # sends nothing. /proc alone would not do: clusters hide other users' processes there
    except ProcessLookupError:
        return "gone"
    except OSError:
        pass
    with contextlib.suppress(OSError):
        letter = Path(f"/proc/{beat.pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        return {b"Z": "gone", b"X": "gone", b"T": "stopped"}.get(letter, "alive")
    return "alive"


def format_duration(seconds: float) -> str:
    """Two units at most, as in "42 s", "3 min 5 s" and "2 d 4 h"."""
    whole = max(0, round(seconds))
    for size, unit, part, smaller in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if whole >= size:
            return f"{whole // size} {unit} {whole % size // part} {smaller}"
    return f"{whole} s"


def format_progress(step: int | None, total_steps: int | None, seconds_per_step: float | None) -> str:
    """As in "step 40/200 (20%), 1.50 s/step, 4 min 0 s left"."""
    if step is None:
        return "no step yet"
    parts = [f"step {step}/{total_steps} ({math.floor(100 * step / total_steps)}%)" if total_steps else f"step {step}"]
    if seconds_per_step:
        parts.append(
            f"{seconds_per_step:.2f} s/step" if seconds_per_step >= 1 else f"{1 / seconds_per_step:.2f} steps/s"
        )
        if total_steps and step < total_steps:
            parts.append(f"{format_duration((total_steps - step) * seconds_per_step)} left")
    return ", ".join(parts)
