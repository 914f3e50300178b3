"""A rank's sign of life: one small JSON object, the same in the job's store and in `LOGS/heartbeats/`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.errors import DamagedError
from shardwright.storage.documents import require_version
from shardwright.storage.paths import StoragePath

#: Rises only if a field goes or changes its meaning. Readers ignore fields that they do not know.
FORMAT_VERSION = 1
FOLDER = "heartbeats"
FILE = re.compile(r"rank-\d{1,9}\.json")
_MAX_BYTES = 1 << 20
_MAX_RANKS = 1 << 20
_TYPES: dict[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "str": (str,), "bool": (bool,)}


@dataclass(frozen=True)
class Heartbeat:
    """docs/hangs-and-logs.md describes each field."""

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

    def fields(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}


def parse_heartbeat(fields: Any, file: object = None) -> Heartbeat:
    advice = "Delete it; a running job writes it again."
    if not isinstance(fields, dict) or type(fields.get("format_version")) is not int:
        raise DamagedError("is not a heartbeat", file=file, advice=advice, code="file-corrupt")
    require_version(fields["format_version"], FORMAT_VERSION, file)
    known = {}
    for field in dataclasses.fields(Heartbeat):
        value = known[field.name] = fields.get(field.name, field.default)
        kind, _, optional = str(field.type).partition(" | ")
        fits = type(value) in _TYPES[kind] and (isinstance(value, str) or 0 <= value < 1e15)
        if not fits and not (optional and value is None):
            raise DamagedError(f"has no valid {field.name}", file=file, advice=advice, code="file-corrupt")
    beat = Heartbeat(**known)
    if not beat.rank < beat.world_size <= _MAX_RANKS:
        raise DamagedError("has no valid rank", file=file, advice=advice, code="file-corrupt")
    return beat


def read_heartbeat(place: StoragePath) -> Heartbeat:
    try:
        fields = json.loads(place.read_bytes(_MAX_BYTES))
    except (ValueError, RecursionError):
        fields = None
    return parse_heartbeat(fields, place)


def write_heartbeat(logs: Path, beat: Heartbeat) -> None:
    """Replaced in one step, but never synced: after a power cut the right reading is that there is no sign of life."""
    folder = logs / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".rank-{beat.rank}.json"
    scratch.write_text(json.dumps(beat.fields(), allow_nan=False))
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
