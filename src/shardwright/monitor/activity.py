"""What this rank is doing. Other threads sample it, so a training step pays for nothing."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from shardwright.backends.deepspeed.facts import trains
from shardwright.distributed import phases
from shardwright.distributed.attachment import Attachment, Options
from shardwright.distributed.job import log, started
from shardwright.monitor import stacks, targets
from shardwright.runs.heartbeats import Heartbeat, format_duration, this_machine
from shardwright.text import format_size

#: How much longer a rank may go without a step when it shows other signs of work.
BUSY_PATIENCE = 10


class CollectiveCall(NamedTuple):
    """A collective call. `number` counts such calls on this rank, so that ranks can tell whether they mean the same."""

    name: str
    number: int
    since: float

    @property
    def key(self) -> str:
        """Under which the store counts the ranks that have arrived."""
        return f"gate/{self.number}/{self.name}"


class Sample(NamedTuple):
    """`overdue` is the seconds since this rank came to count as stalled, and so negative while all is well."""

    beat: Heartbeat
    stack: int
    moving: bool
    overdue: float


class Activity:
    """What this process is doing, sampled into heartbeats. `report` is the hang report that stands, if any."""

    def __init__(self, options: Options, rank: int, world_size: int) -> None:
        self.options, self.rank, self.world_size = options, rank, world_size
        self.job = self.error = self.report = ""
        self.state = "running"
        self.idle = False
        self.thread = threading.get_ident()
        self.waiting: CollectiveCall | None = None
        self._followed: tuple[weakref.ref[Any], weakref.ref[Attachment]] | None = None
        self._calls: list[tuple[str, float]] = []
        self._events, self._stumbled = 0, False
        self._lock = threading.Lock()
        self._host, self._started = socket.gethostname(), time.time()
        self._mark: object = None
        self._motion: object = None
        self._advanced = self._moved = time.monotonic()
        self._advanced_time = self._started
        self._steps: deque[tuple[float, int]] = deque(maxlen=60)

    @property
    def tick(self) -> float:
        return min(1.0, max(0.05, self.options.hang_report / 10))

    @property
    def interval(self) -> float:
        return 5 * self.tick

    def follow(self, engine: Any, attachment: Attachment) -> None:
        """A reference or reward model's engine makes no steps, so it does not displace one that does."""
        if trains(engine) or self._followed is None:
            self._followed = weakref.ref(engine), weakref.ref(attachment)
            self.thread, self.idle = threading.get_ident(), not trains(engine)
            self.restart_rate()
        self.sample()

    def restart_rate(self) -> None:
        with self._lock:
            self._steps.clear()

    @contextlib.contextmanager
    def doing(self, phase: str) -> Iterator[None]:
        self._calls.append((phase, time.monotonic()))
        self.note_advance()
        try:
            yield
        finally:
            self._calls.pop()
            self.note_advance()
            if phase == "loading":
                self.restart_rate()

    def note_advance(self) -> None:
        self._events += 1

    def stumbled(self, error: Exception) -> None:
        """Watching must never end a job, nor end itself: the gates depend on it. So it says so once, and goes on."""
        if not self._stumbled:
            self._stumbled = True
            log.warning("WARNING: hang reports and progress may be incomplete on rank %d: %r", self.rank, error)

    def sample(self) -> Sample:
        with self._lock:
            now = time.monotonic()
            engine, attachment = (self._followed[0](), self._followed[1]()) if self._followed else (None, None)
            total_steps = targets.total_steps(engine, attachment) if attachment else None
            step = None if engine is None else max(0, int(engine.global_steps))
            if step is not None and (not self._steps or self._steps[-1][1] != step):
                self._steps.append((now, step))
            work, calls, waiting = phases.current(), list(self._calls), self.waiting
            held = [(entry.text, entry.done) for entry in work if calls or not entry.background]
            mark = (step, getattr(engine, "micro_steps", 0), self._events, held)
            if mark != self._mark:
                self._mark, self._advanced, self._moved, self._advanced_time = mark, now, now, time.time()
                self.report = ""
            where = stacks.position(self.thread) if self.state == "running" else stacks.Position()
            if (motion := (where.stack, _collectives())) != self._motion:
                self._motion, self._moved = motion, now
            over = self._followed and (engine is None or step == (total_steps or -1) or not started())
            otherwise = "idle" if self.idle or over else "training" if self._followed else "starting"
            phase, detail = _phase(work, calls, otherwise, now)
            overdue = self._overdue(now, waiting, phase, where)
            beat = Heartbeat(
                rank=self.rank,
                world_size=self.world_size,
                time=time.time(),
                started=self._started,
                interval=self.interval,
                job=self.job,
                host=self._host,
                machine=this_machine(),
                pid=os.getpid(),
                state=self.state,
                error=self.error,
                phase=phase,
                detail=f"(waiting for the other ranks at {waiting.name})" if waiting else detail,
                step=step if step is not None or not self._steps else self._steps[-1][1],
                total_steps=total_steps,
                seconds_per_step=self._rate(),
                advanced=self._advanced_time,
                stalled=overdue >= 0,
                place=where.place,
                code=where.code,
                inside=where.inside,
                report=self.report,
            )
            return Sample(beat, where.stack, now - self._moved < self.options.hang_report / 4, overdue)

    def _rate(self) -> float | None:
        """The first entry is not the end of a step, so it does not count."""
        if len(self._steps) < 3:
            return None
        (start, first), (end, last) = self._steps[1], self._steps[-1]
        return (end - start) / (last - first) if last > first else None

    def _overdue(self, now: float, waiting: CollectiveCall | None, phase: str, where: stacks.Position) -> float:
        patience = self.options.hang_report
        if waiting:
            return now - waiting.since - patience
        if phase in ("starting", "idle") and not stacks.in_collective(where.inside):
            return -patience  # data is being prepared or a model uploaded, which has no pace that we know
        gaps = [later[0] - earlier[0] for earlier, later in pairwise(self._steps)]
        patience = max(patience, 5 * statistics.median(gaps)) if gaps else 3 * patience
        if phase in ("saving", "loading", "gathering"):
            return now - self._advanced - BUSY_PATIENCE * self.options.hang_report
        return max(now - self._moved - patience, now - self._advanced - BUSY_PATIENCE * patience)


def _phase(work: list[phases.Phase], calls: list[tuple[str, float]], otherwise: str, now: float) -> tuple[str, str]:
    detail = f"({_describe(work[-1], now)})" if work else ""
    if calls:
        return calls[0][0], detail or f"(for {format_duration(now - calls[0][1])})"
    if held := [entry for entry in work if not entry.background]:
        return "loading" if held[0].loading else "saving", detail
    return otherwise, detail


def _describe(entry: phases.Phase, now: float) -> str:
    done = f", {format_size(entry.done)} of {format_size(entry.total)}" if entry.total else ""
    where = " in the background" if entry.background else ""
    return f"{entry.text}{where}{done}, {format_duration(now - entry.started)}"


def _collectives() -> Any:
    """Rises during an evaluation, which makes no step."""
    try:
        return sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group()
    except (KeyError, AttributeError, RuntimeError):
        return None
