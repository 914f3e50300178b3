"""What a job is doing, from its heartbeat files alone."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.errors import DamagedError, NotFoundError, ShardwrightError
from shardwright.runs.heartbeats import FILE, FOLDER, HEARTBEAT, Heartbeat, process_state
from shardwright.storage.addresses import locate
from shardwright.storage.paths import StoragePath
from shardwright.text import named_ranks

#: A rank that has missed this many beats is silent.
MISSED_BEATS = 6
_START_UP_SECONDS = 600


@dataclass(frozen=True)
class RankStatus:
    """One rank.

    Attributes:
        state: running, stuck, silent (no sign of life), dead (its process is gone), failed or finished.
        phase: starting, training, saving, loading, gathering or idle; `detail` says more.
        last_seen: Seconds since its last sign of life.
        place: `file.py:line` in the user's own code.
    """

    rank: int
    host: str
    pid: int
    state: str
    phase: str
    detail: str
    step: int | None
    seconds_per_step: float | None
    last_seen: float
    place: str
    error: str


@dataclass(frozen=True)
class StatusResult:
    """The newest job that wrote to `logs`.

    Attributes:
        state: starting, training, saving, loading, stuck, dead or finished.
        reason: Why it counts as stuck or dead.
        unseen: Ranks with no readable heartbeat here.
        report: The lines of the job's own hang report, while it stands.
    """

    logs: str
    state: str
    reason: str
    world_size: int
    step: int | None
    total_steps: int | None
    seconds_per_step: float | None
    ranks: tuple[RankStatus, ...]
    unseen: tuple[int, ...]
    report: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.state not in ("stuck", "dead")


def status(logs: str | os.PathLike[str]) -> StatusResult:
    """Read the folder that a job was given as `log_dir`. Needs no connection to the job."""
    folder = _heartbeat_folder(locate(logs))
    found, problems = _read_all(folder)
    beats = _newest_job(found)
    now = time.time()
    ranks = tuple(_rank(beat, now) for beat in beats)
    state, reason = _verdict(ranks, beats)
    first = beats[0]
    unseen = tuple(sorted(set(range(first.world_size)) - {beat.rank for beat in beats}))
    notes = [problem.summary for problem in problems[:3]]
    if unseen:
        why = "not started yet, or on a node that cannot see this folder"
        notes.append(f"No heartbeat from {named_ranks(unseen)}: {why}.")
    if any(beat.time > now + MISSED_BEATS * beat.interval for beat in beats):
        notes.append("Some heartbeats are dated in the future: the clocks differ, so a dead rank shows late.")
    reported = max(beats, key=lambda beat: (bool(beat.report), beat.time))
    return StatusResult(
        logs=str(folder.parent),
        state=state,
        reason=reason,
        world_size=first.world_size,
        step=first.step,
        total_steps=first.total_steps,
        seconds_per_step=first.seconds_per_step,
        ranks=ranks,
        unseen=unseen,
        report=tuple(reported.report.splitlines()) if state in ("stuck", "dead") else (),
        notes=tuple(notes),
    )


def _heartbeat_folder(given: StoragePath) -> StoragePath:
    """People also name a file in the log folder, or the run folder above it."""
    folder = given.parent if given.is_file() else given
    for candidate in (folder / FOLDER, folder, folder / "logs" / FOLDER):
        if candidate.is_dir() and any(FILE.fullmatch(entry.name) for entry in candidate.iterdir()):
            return candidate
    advice = "Name the folder that the job was given as log_dir. The files appear once it calls shardwright.attach."
    raise NotFoundError("holds no heartbeats" if folder.is_dir() else "does not exist", file=given, advice=advice)


def _read_all(folder: StoragePath) -> tuple[list[Heartbeat], list[ShardwrightError]]:
    beats, problems = [], []
    for name in [entry.name for entry in folder.iterdir() if FILE.fullmatch(entry.name)]:
        try:
            try:
                beats.append(_read(folder / name))
            except ShardwrightError:  # the rank may have replaced it just now
                beats.append(_read(folder / name))
        except ShardwrightError as problem:
            problems.append(problem)
    if not beats:
        raise problems[0] if problems else DamagedError("has been emptied", file=folder, advice="Try again.")
    return beats, problems


def _read(file: StoragePath) -> Heartbeat:
    return HEARTBEAT.decode(file.read_bytes(1 << 20), file)


def _newest_job(beats: list[Heartbeat]) -> list[Heartbeat]:
    """An earlier job in the same folder leaves the files of ranks that this one lacks, or has not started yet."""
    newest = max(beats, key=lambda beat: beat.started)

    def belongs(beat: Heartbeat) -> bool:
        if beat.job and newest.job:
            return beat.job == newest.job
        if beat.job:  # no rank learns its job's name before all have started
            return beat.time >= newest.started
        return beat.time >= newest.started - _START_UP_SECONDS

    by_rank = {beat.rank: beat for beat in beats if beat.world_size == newest.world_size and belongs(beat)}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _rank(beat: Heartbeat, now: float) -> RankStatus:
    age = max(0.0, now - beat.time)
    if beat.state != "running":
        state = beat.state
    elif process_state(beat) == "gone":
        state = "dead"
    elif age > MISSED_BEATS * beat.interval:
        state = "silent"
    else:
        state = "stuck" if beat.stalled else "running"
    return RankStatus(
        rank=beat.rank,
        host=beat.host,
        pid=beat.pid,
        state=state,
        phase=beat.phase,
        detail=beat.detail,
        step=beat.step,
        seconds_per_step=beat.seconds_per_step,
        last_seen=round(age, 1),
        place=beat.place,
        error=beat.error,
    )


def _verdict(ranks: Sequence[RankStatus], beats: Sequence[Heartbeat]) -> tuple[str, str]:
    def those(*states: str) -> list[int]:
        return [rank.rank for rank in ranks if rank.state in states]

    if dead := those("dead"):
        return "dead", f"{named_ranks(dead)} ended without a word: killed, or crashed in native code"
    if those("failed"):
        first = min((beat for beat in beats if beat.state == "failed"), key=lambda beat: beat.time)
        return "dead", f"rank {first.rank} failed: {first.error}"
    alive = those("running", "stuck")
    if silent := those("silent"):
        return "stuck" if alive else "dead", f"no sign of life from {named_ranks(silent)}"
    if not alive:
        return "finished", ""
    if any(beat.report and beat.rank in alive for beat in beats) or not those("running"):
        return "stuck", "its ranks are alive, but it does not advance"
    phases = {rank.phase for rank in ranks if rank.rank in alive}
    if phases & {"saving", "gathering"}:
        return "saving", ""
    return next((phase for phase in ("loading", "starting") if phase in phases), "training"), ""
