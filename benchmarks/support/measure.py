"""Times whole processes, until their output is on the disk."""

import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.live.cpu import ENVIRONMENT

# A child's peak memory starts at its parent's, so each command is started by a bare interpreter of about 8 MiB.
_STARTER = """
import os, sys, time
start = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, usage.ru_utime)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Settings:
    work: Path
    repeats: int
    stages: Sequence[int]


@dataclass(frozen=True)
class Contender:
    command: Sequence[str | Path]
    reads: Path | None = None  # put in, or dropped from, the page cache beforehand
    writes: Path | None = None  # synced inside the timing, and removed afterwards
    cold: bool = False


@dataclass(frozen=True)
class Figure:
    times: Sequence[float]
    peak_mib: float  # of the largest single process
    user_seconds: float = 0  # of processor time outside the kernel; only for a single run

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def compare(contenders: Mapping[str, Contender], repeats: int) -> dict[str, Figure]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[Figure]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name, contender in contenders.items():
            samples[name].append(measure(contender))
            remove(contender.writes)
            print(f"{repeat + 1}/{repeats} {name}: {samples[name][-1].seconds:.2f} s", file=sys.stderr)
    return {
        name: Figure([figure.seconds for figure in figures], max(figure.peak_mib for figure in figures))
        for name, figures in samples.items()
    }


def measure(contender: Contender) -> Figure:
    """Run it once, and leave its output in place."""
    remove(contender.writes)
    os.sync()
    for file in files(contender.reads):
        _evict(file) if contender.cold else _read(file)
    command = [str(word) for word in contender.command]
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _STARTER, *command],
        env=os.environ | {"DS_ACCELERATOR": ENVIRONMENT["DS_ACCELERATOR"]},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    seconds, peak_kib, user_seconds = map(float, done.stdout.split())
    start = time.perf_counter()
    if contender.writes and contender.writes.exists():  # `verify` writes nothing
        for path in [*contender.writes.rglob("*"), contender.writes, contender.writes.parent]:
            _sync(path)
    return Figure([seconds + time.perf_counter() - start], peak_kib / 1024, user_seconds)


def cat(source: Path) -> list[str | Path]:
    return ["sh", "-c", 'exec cat "$@" > /dev/null', "sh", *files(source)]


def cp(source: Path, out: Path) -> list[str | Path]:
    """A real copy, also on a filesystem that could share the blocks."""
    return ["cp", "-r", "--reflink=never", source, out]


def files(path: Path | None) -> list[Path]:
    return [found for found in [path, *path.rglob("*")] if found.is_file()] if path else []


def identical(one: Path, other: Path) -> None:
    """Raise unless the two folders hold the same weights."""
    names = {path.name for folder in (one, other) for path in folder.glob("*.safetensors")}
    if not names or filecmp.cmpfiles(one, other, names, shallow=False)[0] != list(names):
        raise RuntimeError(f"{one} and {other} differ")


def remove(path: Path | None) -> None:
    if path and path.is_dir():
        shutil.rmtree(path)
    elif path:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(path: Path) -> None:
    buffer = bytearray(4 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
