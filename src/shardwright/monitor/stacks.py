"""Where a thread stands, in the terms of the user's own code."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import linecache
import os
import re
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_LIBRARIES = (
    "shardwright", "torch", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning",
    "lightning_fabric", "lightning_utilities", "peft", "trl", "tqdm",
)  # fmt: skip
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DUMPED = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Frame = tuple[str, int, str]  # file, line, function


class Position(NamedTuple):
    """`place` and `code` are the innermost line of the user's. `stack` is equal for ranks with equal stacks."""

    place: str = ""
    code: str = ""
    inside: str = ""
    stack: int = 0


def position(thread: int) -> Position:
    frames = []
    frame = _innermost_frame(thread)
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _position(frames)


def _innermost_frame(thread: int) -> FrameType | None:
    """In Python 3.11 before 3.11.9, a garbage collection inside `_current_frames` can deadlock the process."""
    pause = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pause:
            gc.enable()


def dumped_position(dump: str, thread: int) -> Position | None:
    """The same from what faulthandler wrote."""
    for block in re.split(r"^(?=(?:Current t|T)hread 0x)", dump, flags=re.MULTILINE):
        if (head := re.match(r".*?hread (0x[0-9a-f]+)", block)) and int(head[1], 16) == thread:
            return _position([(file, int(line), name) for file, line, name in _DUMPED.findall(block)])
    return None


def in_collective(inside: str) -> bool:
    """By a position's `inside`: whether the thread is in `torch.distributed` or `deepspeed.comm`."""
    return inside.partition("(")[2].startswith(("distributed/", "comm/"))


def _position(frames: list[Frame]) -> Position:
    """`frames` start with the innermost."""
    while len(frames) > 1 and frames[0][0].startswith(_OURS) and frames[1][0].startswith(_OURS):
        del frames[0]  # our own waits poll, which would look like movement
    if not frames:
        return Position()
    file, line, _ = own = min(frames, key=lambda frame: _foreignness(frame[0]))
    innermost = frames[0]
    inside = "" if innermost is own else f"{innermost[2]} ({'/'.join(innermost[0].split(os.sep)[-2:])}:{innermost[1]})"
    stack = zlib.crc32(repr([(os.path.basename(file), line) for file, line, _ in frames]).encode())
    return Position(f"{os.path.basename(file)}:{line}", linecache.getline(file, line).strip()[:100], inside, stack)


@functools.lru_cache(1024)
def _foreignness(file: str) -> int:
    """0 for the user's files, 1 for other packages, which may hold the training script, and 2 for the frameworks."""
    homes = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    if file.startswith(tuple(os.path.dirname(home) + os.sep for home in homes if home)):
        return 2
    if "site-packages" in file or "dist-packages" in file:
        return 1
    generated = file == "<string>" and sys.argv[0] != "-c"  # such as a dataclass's __init__
    return 2 if generated or file.startswith((_STANDARD, "<frozen")) else 0


class FreezeDump:
    """While native code holds the GIL no thread of ours runs, but faulthandler's timer does, and writes every stack."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (open for the life of the process)
        #: Where another process on this machine can read it.
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @contextlib.contextmanager
    def armed(self, seconds: float, *, to_stderr: bool) -> Iterator[None]:
        """For a block that only sleeps: were the timer to fire while Python runs, it would read stacks that change."""
        with _timer:
            faulthandler.dump_traceback_later(seconds, file=2 if to_stderr else self._file)
        try:
            yield
        finally:
            with _timer:
                faulthandler.cancel_dump_traceback_later()
            if self._file.tell():
                self._file.seek(0)
                self._file.truncate()


_timer = threading.Lock()


def _before_fork() -> None:
    """A child that inherits a running timer waits, at its exit, for a thread that it does not have."""
    _timer.acquire()
    faulthandler.cancel_dump_traceback_later()


os.register_at_fork(before=_before_fork, after_in_parent=_timer.release, after_in_child=_timer.release)
